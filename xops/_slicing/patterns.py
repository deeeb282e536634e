"""Copies a strided pattern of flat memory: the kernel of `as_strided`.

A slice of a transposed or offset tensor is such a pattern too, so that tensor is not copied first.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, Shaped

from interop._extend import (
    ALIGNMENT,
    Array,
    Buffer,
    Call,
    Route,
    Shape,
    Spec,
    Tuning,
    address_of,
    array_at,
    extent,
    may_overlap,
    remembered,
)
from xops._checks import refuse_oversize
from xops._kernels import exactly, take_often
from xops._slicing.bounds import offsets

REMEDY = "Ask for less, or for a view with copy=False."

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

Part = tuple[int, Shape, Sequence[int]]
"""The offset of the first element, the shape and the strides, all in elements."""


class Pattern(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    overlaps: bool


def copy_pattern(x: jax.Array, low: Int[jax.Array, ""], pattern: Pattern) -> tuple[jax.Array]:
    """A pattern over the row-major elements of `x`. `low` is the lowest that it reaches."""
    shape, strides, overlaps = pattern
    if 0 in shape:
        return (jnp.zeros(shape, x.dtype),)
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    order = sorted(moving, key=lambda axis: -abs(strides[axis]))
    steps = [(shape[axis], abs(strides[axis])) for axis in order]

    def move(x: jax.Array, low: jax.Array) -> jax.Array:
        x = (_overlapping if overlaps else _nested)(x.reshape(-1), low, steps)
        x = x.transpose([order.index(axis) for axis in moving])
        x = lax.rev(x, [i for i, axis in enumerate(moving) if strides[axis] < 0])
        return lax.broadcast_in_dim(x, shape, moving)

    return (exactly(move, (x,), low),)


def _reach(steps: Sequence[tuple[int, int]]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _nested(
    flat: Shaped[jax.Array, " n"], low: jax.Array, steps: Sequence[tuple[int, int]]
) -> jax.Array:
    """A pattern in which each stride clears all smaller ones, as slices and reshapes alone."""
    x = lax.dynamic_slice(flat, (low,), (_reach(steps),), allow_negative_indices=False)
    for i, (size, stride) in enumerate(steps):
        x = jnp.pad(x, [(0, 0)] * i + [(0, size * stride - x.shape[-1])])
        x = x.reshape(*x.shape[:-1], size, stride)[..., : _reach(steps[i + 1 :])]
    return x[..., 0]


def _overlapping(
    flat: Shaped[jax.Array, " n"], low: jax.Array, steps: Sequence[tuple[int, int]]
) -> jax.Array:
    sizes = [size for size, _ in steps]
    index = low + sum(
        lax.broadcasted_iota(low.dtype, sizes, i) * stride for i, (_, stride) in enumerate(steps)
    )
    return take_often(flat, index)


def is_row_major(x: np.ndarray | Buffer) -> bool:
    return x.strides is None if isinstance(x, Buffer) else x.flags.c_contiguous


def pattern(shape: Shape, strides: Sequence[int]) -> Pattern:
    steps = tuple([stride * (n > 1) for n, stride in zip(shape, strides, strict=True)])
    moving = [(n, step) for n, step in zip(shape, steps, strict=True) if step]
    return Pattern(tuple(shape), steps, may_overlap(*zip(*moving)) if moving else False)  # noqa: B905


def _plan(signature: Any, *args: Any) -> tuple[int, Call] | None:
    """The bytes by which the flat memory starts before the tensor, and a call on its `Spec`.

    None if the part is empty, or if its elements are not aligned to their own size.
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
    arrays = (Spec((count,), _UNSIGNED.get(size, dtype)), offsets(lowest, 2 * count))
    return address - start, Call(
        copy_pattern, arrays, (found,), [(part_shape, dtype)], tuning=tuning
    )


def copy_part(route: Route, part_of: Callable[..., Part], x: Array, *args: Any) -> Call | None:
    """A compact copy of `part_of(spec, strides, *args)`, or None to leave it to the op's kernel.

    That kernel needs row-major data, which on the host XLA would copy whole unless it is aligned.
    """
    if route is Route.TRACE or (type(x) is Buffer and x.strides is None):
        return None
    address = x.address if type(x) is Buffer else address_of(x)
    found = remembered(_plan, (part_of, x.shape, x.strides, x.dtype, address % ALIGNMENT), *args)
    if found is None:
        return None
    lead, call = found
    flat, low = call.arrays
    refuse_oversize(call.static[0].shape, x.dtype.itemsize, x, REMEDY)
    if type(x) is Buffer:
        return call._replace(arrays=(x.view(address - lead, flat.shape, flat.dtype), low))
    return call._replace(arrays=(array_at(address - lead, flat.shape, flat.dtype, x), low))
