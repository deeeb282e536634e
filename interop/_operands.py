"""How a call's arrays reach a device's program: few imports, and one transfer from the host."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from interop import _dlpack, _private_jax, _runtime
from interop._cache import bounded
from interop._compile import MOST_PROGRAMS, Program, nbytes
from interop._memory import ALIGNMENT, CUDA_ALIGNMENT, KNOWN, aligned_copy, unsupported_dtype
from interop._op import Buffer, Kernel
from interop._windows import dense

_PACKED = -1
_WORDS = frozenset(map(np.dtype, ("i4", "u4", "f4", "i8", "u8", "f8")))
# A larger host array travels alone, so that it is not copied again to unpack it.
_MOST_PACKED = 256 << 10
_MOST_KEPT = 256

Signature = tuple[tuple[tuple[int, ...], np.dtype, int] | None, ...]
"""Each array's shape and dtype, and how it comes: 0 as it is, `_PACKED` among the host's words,
or else inside this many flat elements, after a lead that is among those words."""


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """A JAX device, and the ways into and out of it."""

    device: Any
    dlpack: tuple[int, int]
    alignment: int
    stream: int | None
    adopt: Callable[[Any], jax.Array]
    export: Callable[[jax.Array, int | None], Any]


@functools.cache
def place_of(device: Any) -> Place:
    """For a JAX device, or for the name of another framework's."""
    if device == "cpu":
        _runtime.start()
        device = _private_jax.dlpack_cpu()
    elif isinstance(device, str):
        device = _runtime.gpu_named(device)
    on_gpu = device.platform != "cpu"
    dlpack = (_dlpack.CUDA if on_gpu else _dlpack.CPU, device.local_hardware_id)
    alignment = CUDA_ALIGNMENT if on_gpu else ALIGNMENT
    return Place(device, dlpack, alignment, *_private_jax.dlpack_calls(device, dlpack))


def lay_out(arrays: Sequence[Any], place: Place) -> tuple[Signature, list[Any]]:
    """The program's signature and operands. Each transfer costs 45 us on an H100, so they join."""
    signature: list[Any] = []
    operands: list[Any] = []
    words = b""
    for array in arrays:
        if array is None:
            signature += [None]
            continue
        shape, dtype, storage = array.shape, array.dtype, 0
        if type(array) is Buffer:
            if array.strides is not None or array.address % dtype.itemsize:
                array = dense(array)
            lead = array.address % place.alignment
            if 0 in shape:
                array = np.empty(shape, dtype)
            elif lead:
                # The few bytes that this adds at each end share a line with the tensor's own.
                size = lead + math.prod(shape) * dtype.itemsize
                storage = (size + -size % place.alignment) // dtype.itemsize
                array = Buffer(
                    array.adapter, array.tensor, array.address - lead, (storage,), dtype, 1
                )
                words += np.uint32(lead // dtype.itemsize).tobytes()
            operands += [array]
        elif dtype in _WORDS and 0 < array.nbytes <= _MOST_PACKED:
            storage = _PACKED
            words += array.tobytes()
        else:
            # A copy: the transfer may read it after the call has returned.
            operands += [aligned_copy(array)]
        signature += [(shape, dtype, storage)]
    if words[_MOST_KEPT:]:
        operands += [np.frombuffer(words, np.uint32)]
    elif words:
        operands += [_kept_on_device(words, place)]
    return tuple(signature), operands


@bounded(1024)
def _kept_on_device(words: bytes, place: Place) -> jax.Array:
    sharding = jax.sharding.make_single_device_sharding(place.device)
    return _private_jax.put(np.frombuffer(words, np.uint32), sharding, True)


def _restore(signature: Signature, operands: Sequence[Any]) -> list[Any]:
    """Undoes `lay_out`, inside the program."""
    given, taken = iter(operands), 0

    def unpack(shape: Sequence[int], dtype: np.dtype) -> jax.Array:
        nonlocal taken
        start, taken = taken, taken + math.prod(shape) * dtype.itemsize // 4
        pairs = (2,) * (dtype.itemsize == 8)
        return lax.bitcast_convert_type(operands[-1][start:taken].reshape((*shape, *pairs)), dtype)

    def restore(shape: Sequence[int], dtype: np.dtype, storage: int) -> jax.Array:
        if storage <= 0:
            return unpack(shape, dtype) if storage else next(given)
        lead = unpack((), np.dtype(np.uint32))
        return lax.dynamic_slice(next(given), (lead,), (math.prod(shape),)).reshape(shape)

    return [entry and restore(*entry) for entry in signature]


def _operand_specs(signature: Signature) -> list[jax.ShapeDtypeStruct]:
    specs, words = [], 0
    for shape, dtype, storage in filter(None, signature):
        if storage == _PACKED:
            words += math.prod(shape) * dtype.itemsize // 4
        else:
            specs.append(jax.ShapeDtypeStruct((storage,) if storage else shape, dtype))
            words += storage > 0
    return specs + [jax.ShapeDtypeStruct((words,), np.uint32)] * bool(words)


class DeviceProgram(Program):
    """Takes the operands of `lay_out`, and then, unless it is `for_jax`, its results' memory."""

    def __init__(
        self,
        kernel: Kernel,
        static: tuple[Hashable, ...],
        signature: Signature,
        x64: bool,
        place: Place,
        deterministic: bool,
        has_status: bool,
        narrowed: tuple[int, ...],
        for_jax: bool,
    ) -> None:
        def fn(*operands: Any) -> tuple[Any, ...]:
            outputs = kernel(*_restore(signature, operands), *static)
            return tuple(y.astype(np.int32) if i in narrowed else y for i, y in enumerate(outputs))

        super().__init__(fn, _operand_specs(signature), x64)
        results = self.outputs[: len(self.outputs) - has_status]
        for result in results:
            if result.dtype not in KNOWN:
                raise unsupported_dtype(result.dtype)
        self.results = [(result.shape, result.dtype) for result in results]
        self.nbytes = list(map(nbytes, results))
        self.donated = [result for result in results if result.size and not for_jax]
        # What still adds with atomics, such as the gradient of overlapping strides, then does not.
        self.options = {"xla_gpu_deterministic_ops": True} if deterministic else {}
        self.compile(place.device, self.donated, self.options)


program = bounded(MOST_PROGRAMS)(DeviceProgram)
