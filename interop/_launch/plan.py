"""How a call's arrays become a program's arguments: device memory in place, and one host block."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from interop._memory import ALIGNMENT, round_up
from interop._op import Buffer, Shape

HOST = -1
"""The source of an operand that lies in a plan's host values."""

_PACKED = -1
_PACKED_TYPES = frozenset(map(np.dtype, ("i4", "u4", "f4", "i8", "u8", "f8")))
# A larger host array is an argument of its own, so that no kernel copies it to unpack it.
_MOST_PACKED = 256 << 10

Signature = tuple[tuple[Shape, np.dtype, int] | None, ...]
"""Each array's shape, dtype and storage. The storage is 0 for an argument of its own, `_PACKED`
for a part of the last argument, or else the length of an aligned vector that holds the array."""


class Operand(NamedTuple):
    """An argument of the program: the memory at `offset` in the call's buffer `source`."""

    source: int
    offset: int
    shape: Shape
    dtype: np.dtype


class Result(NamedTuple):
    shape: Shape
    dtype: np.dtype
    room: int | None
    """If the program returns a bucket that begins with the result, the elements of that bucket."""


@dataclasses.dataclass(slots=True)
class Plan:
    """All that a launch needs but the buffers, so that calls of one kind can share it."""

    program_key: tuple[Hashable, ...]
    operands: Sequence[Operand]
    host_values: bytes
    results: list[Result]
    check: Callable[[np.ndarray], None] | None
    feeds: Sequence[tuple[int, int]]
    """Which results later stages take, each with the position that it gets among the buffers."""


def lay_out(
    arrays: Sequence[Any], buffers: list[Buffer], alignment: int
) -> tuple[Signature, list[Operand], bytes]:
    """A program's signature, operands and host values. Copies that it makes join `buffers`."""
    signature: list[Any] = []
    operands: list[Operand] = []
    host_values, packed = bytearray(), bytearray()

    def add_host_array(array: np.ndarray) -> None:
        operands.append(Operand(HOST, len(host_values), array.shape, array.dtype))
        host_values.extend(array.tobytes().ljust(round_up(array.nbytes, ALIGNMENT), b"\0"))

    for array in arrays:
        if array is None:
            signature.append(None)
            continue
        shape, dtype, storage = array.shape, array.dtype, 0
        if 0 in shape:
            add_host_array(np.empty(shape, dtype))
        elif type(array) is Buffer:
            if array.strides is not None or array.address % dtype.itemsize:
                array = array.row_major_copy()
            lead = array.address % alignment
            if not lead and array.step % alignment:
                # Aligned only by chance, this view shares the program of those that are not.
                lead = alignment
            if lead:
                # XLA takes only aligned memory, so it gets the cache lines around the array.
                size = round_up(lead + math.prod(shape) * dtype.itemsize, alignment)
                storage = size // dtype.itemsize
                packed.extend(np.uint32(lead // dtype.itemsize).tobytes())
            source = _source_of(array, buffers)
            offset = array.address - lead - buffers[source].address
            operands.append(Operand(source, offset, (storage,) if lead else shape, dtype))
        elif dtype in _PACKED_TYPES and array.nbytes <= _MOST_PACKED:
            # XLA's runtime spends 45 us on each transfer to an H100, so small arrays share one.
            storage = _PACKED
            packed.extend(array.tobytes())
        else:
            add_host_array(array)
        signature.append((shape, dtype, storage))
    if packed:
        add_host_array(np.frombuffer(packed, np.uint32))
    return tuple(signature), operands, bytes(host_values)


def _source_of(view: Buffer, buffers: list[Buffer]) -> int:
    whole = view if view.base is None else view.base
    if whole not in buffers:
        buffers.append(whole)
    return buffers.index(whole)


def restore(signature: Signature, operands: Sequence[Any]) -> list[Any]:
    """Undoes `lay_out`, inside the program."""
    remaining, taken = iter(operands), 0

    def unpack(shape: Sequence[int], dtype: np.dtype) -> jax.Array:
        nonlocal taken
        start, taken = taken, taken + math.prod(shape) * dtype.itemsize // 4
        pairs = (2,) * (dtype.itemsize == 8)
        return lax.bitcast_convert_type(operands[-1][start:taken].reshape((*shape, *pairs)), dtype)

    def array(shape: Sequence[int], dtype: np.dtype, storage: int) -> jax.Array:
        if storage <= 0:
            return unpack(shape, dtype) if storage else next(remaining)
        lead = unpack((), np.dtype(np.uint32))
        return lax.dynamic_slice(next(remaining), (lead,), (math.prod(shape),)).reshape(shape)

    return [entry and array(*entry) for entry in signature]


def operand_specs(signature: Signature) -> list[jax.ShapeDtypeStruct]:
    specs, packed_length = [], 0
    for shape, dtype, storage in filter(None, signature):
        if storage == _PACKED:
            packed_length += math.prod(shape) * dtype.itemsize // 4
        else:
            specs.append(jax.ShapeDtypeStruct((storage,) if storage else shape, dtype))
            packed_length += storage > 0
    return specs + [jax.ShapeDtypeStruct((packed_length,), np.uint32)] * bool(packed_length)
