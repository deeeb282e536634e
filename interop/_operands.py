"""A device's program, and how a call's arrays reach it: few imports, and one transfer."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from interop import _private_jax
from interop._cache import bounded
from interop._compile import Options, Program, nbytes
from interop._memory import KNOWN, aligned_copy, unsupported_dtype
from interop._op import Buffer, Kernel
from interop._places import Place
from interop._programs import cached
from interop._windows import row_major_copy

_PACKED = -1
_WORDS = frozenset(map(np.dtype, ("i4", "u4", "f4", "i8", "u8", "f8")))
# A larger host array travels alone, so that it is not copied again to unpack it.
_MOST_PACKED = 256 << 10
# Up to this many bytes of them, such as sizes and options, stay on the device for the next call.
_MOST_KEPT = 256

# Inside a CUDA graph, a branch or a loop does not make the host wait. On an H100, back-to-back
# calls of a top-k sampler with three branches took 129 us against 371.
CUDA_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CUBLAS,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 2,
}

Signature = tuple[tuple[tuple[int, ...], np.dtype, int] | None, ...]
"""Each array's shape and dtype, and how it comes: 0 as it is, `_PACKED` among the host's words,
or else inside an aligned vector of this many elements, at an offset that is among those words."""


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
                array = row_major_copy(array)
            lead = array.address % place.alignment
            if not lead and array.step % place.alignment:
                # Aligned by chance, it would take a second program.
                lead = place.alignment
            if 0 in shape:
                array = np.empty(shape, dtype)
            elif lead:
                # XLA takes only aligned memory. The bytes added lie in the tensor's cache lines.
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
        as_graph: bool,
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
        self.options: Options = {"xla_gpu_deterministic_ops": True} if deterministic else {}
        graph = [self.options | CUDA_GRAPH] if as_graph else []
        self.choices = [*graph, self.options]
        self.compile(place.device, self.donated, self.choices)


program = cached(DeviceProgram)
