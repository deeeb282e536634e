"""Slices of host memory. Any layout is a pattern over flat memory, so no input is copied first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from interop._extend import (
    ALIGNMENT,
    Program,
    Spec,
    Tuning,
    address_of,
    array_at,
    constant,
    extent,
    program_for,
    remembered,
)
from xops._checks import as_array, refuse_oversize
from xops._slicing import kernels
from xops._slicing.bounds import offsets

REMEDY = "Ask for less, or for a view with copy=False."

_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

Part = Callable[..., np.ndarray]
"""`part(x, *args)`: the view of `x` that is to be copied."""


class _Plan(NamedTuple):
    program: Program
    memory: Spec
    lead: int
    """The bytes from the start of `memory` to the tensor's first element."""
    low: Any
    """The lowest word of the part, as a `constant`."""


def _plan(x: np.ndarray, layout: Any, *args: Any) -> _Plan | None:
    """None if the part is empty, or if its elements straddle the words of flat memory."""
    part_of, shape, strides, dtype = layout[0], x.shape, x.strides, x.dtype
    address, size = address_of(x), dtype.itemsize
    part = part_of(as_array("x", x), *args)
    refuse_oversize(part.shape, size, x, REMEDY)
    if not part.size or any(n % size for n in (address, *strides)):
        return None
    low, high = extent(shape, strides)
    # XLA shares only aligned memory. The few bytes that this adds at each end are never read.
    start = (address + low) & -ALIGNMENT
    count = ((address + high + size - start + ALIGNMENT - 1) & -ALIGNMENT) // size
    memory = Spec((count,), _WORDS.get(size, dtype))
    lowest = address_of(part) + extent(part.shape, part.strides)[0]
    first = offsets((lowest - start) // size, 2 * count)
    steps = tuple(s // size * (n > 1) for n, s in zip(part.shape, part.strides, strict=True))
    # Memory comes by the cache line, however little of one is wanted.
    gap = min([abs(step) * size for step in steps if step], default=size)
    tuning = Tuning(reads=part.size * min(gap, ALIGNMENT))
    program = program_for(kernels.strided, (memory, first), (part.shape, steps), tuning=tuning)
    return _Plan(program, memory, address - start, constant(first))


def copy_part(part_of: Part, x: Any, *args: Any) -> list[np.ndarray] | None:
    """A compact copy of `part_of(x, *args)`, or None where the general kernel must make it."""
    if type(x) is not np.ndarray:
        x = as_array("x", x)
    address, dtype = address_of(x), x.dtype
    plan = remembered(_plan, x, (part_of, x.shape, x.strides, dtype, address % ALIGNMENT), *args)
    if plan is None:
        return None
    program, memory, lead, low = plan
    return program((array_at(address - lead, memory.shape, memory.dtype, x), low), None, dtype)
