"""Copies from a tensor's memory. Any layout is a pattern there, so none is copied first."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from interop._extend import (
    ALIGNMENT,
    Array,
    Buffer,
    Call,
    Shape,
    Spec,
    Tuning,
    extent,
    may_overlap,
    memory_at,
    placement,
    remembered,
)
from xops._checks import refuse_oversize
from xops._slicing import kernels
from xops._slicing.bounds import offsets

REMEDY = "Ask for less, or for a view with copy=False."

_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

Part = tuple[int, Shape, Sequence[int]]
"""The offset of the first element, the shape and the strides, all in elements."""


def pattern(shape: Shape, strides: Sequence[int]) -> kernels.Pattern:
    steps = tuple([stride * (n > 1) for n, stride in zip(shape, strides, strict=True)])
    moving = [(n, step) for n, step in zip(shape, steps, strict=True) if step]
    return kernels.Pattern(tuple(shape), steps, may_overlap(*zip(*moving)) if moving else False)  # noqa: B905


def plan(signature: Any, *args: Any) -> tuple[int, Call] | None:
    """The bytes by which the flat memory starts before the tensor, and a call on its `Spec`.

    None if the part is empty, or if its elements straddle the words of that memory.
    """
    part_of, shape, strides, dtype, address = signature
    size = dtype.itemsize
    if any(n % size for n in (address, *strides)):
        return None
    offset, part_shape, steps = part_of(Spec(shape, dtype), [s // size for s in strides], *args)
    if 0 in part_shape:
        return None
    low, high = extent(shape, strides)
    # XLA shares only aligned memory. The few bytes that this adds at each end are never read.
    start = (address + low) & -ALIGNMENT
    count = ((address + high + size - start + ALIGNMENT - 1) & -ALIGNMENT) // size
    lowest = (address - start) // size + offset + extent(part_shape, steps)[0]
    found = pattern(part_shape, steps)
    # Memory comes by the cache line, however little of one is wanted.
    gap = min([abs(step) * size for step in found.strides if step], default=size)
    tuning = Tuning(reads=math.prod(part_shape) * min(gap, ALIGNMENT))
    arrays = (Spec((count,), _WORDS.get(size, dtype)), offsets(lowest, 2 * count))
    return address - start, Call(
        kernels.strided, arrays, (found,), [(part_shape, dtype)], tuning=tuning
    )


def copy_part(part_of: Callable[..., Part], x: Array, *args: Any) -> Call | None:
    """A compact copy of `part_of(spec, strides, *args)`, or None to leave it to the exact plan."""
    # A row-major tensor on a device takes the kernels that know its axes.
    if type(x) is Buffer and x.strides is None:
        return None
    address, strides = placement(x)
    found = remembered(plan, (part_of, x.shape, strides, x.dtype, address % ALIGNMENT), *args)
    if found is None:
        return None
    lead, call = found
    memory, low = call.arrays
    refuse_oversize(call.static[0].shape, x.dtype.itemsize, x, REMEDY)
    return call._replace(arrays=(memory_at(x, address - lead, memory.shape[0], memory.dtype), low))
