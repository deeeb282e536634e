"""Copies of slices and of strided patterns. Where they start is an argument, not a constant."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, Shaped

from xops._kernels import exactly, index_dtype, is_narrow_float, take_often


def strided_slice(
    x: Array, lows: Int[Array, " axes"], steps: tuple[tuple[int, int, int], ...]
) -> tuple[Array]:
    """For each `(axis, size, stride)`, those elements of which `lows` has the lowest."""

    def move(x: Array, lows: Array) -> Array:
        for i, (axis, size, stride) in enumerate(steps):
            reach = max((size - 1) * abs(stride) + 1, 0)
            x = lax.dynamic_slice_in_dim(x, lows[i], reach, axis, allow_negative_indices=False)
            x = lax.slice_in_dim(x, 0, reach, abs(stride), axis)
            x = lax.rev(x, (axis,)) if stride < 0 else x
        return x

    return (exactly(move, (x,), lows),)


def open_slice(x: Array, bounds: tuple[tuple[int, tuple[Any, Any, Any]], ...]) -> tuple[Array]:
    """For sizes that a graph leaves open, to which the bounds are clamped when it runs."""

    def move(x: Array) -> Array:
        for axis, (start, end, stride) in bounds:
            if stride < 0:
                x, stride = lax.rev(x, (axis,)), -stride
                start, end = (None if bound is None else -1 - bound for bound in (start, end))
            # JAX holds an open size in 32 bits.
            limits = [
                b if b is None else max(min(b, 2**30), -(2**30)) for b in (start, end, stride)
            ]
            x = x[(slice(None),) * axis + (slice(*limits),)]
        return x

    return (exactly(move, (x,)),)


def fill_value(dtype: np.dtype) -> Any:
    """What JAX's `mode="fill"` gives."""
    if dtype.kind in "iu":
        return jnp.iinfo(dtype).min if dtype.kind == "i" else jnp.iinfo(dtype).max
    return True if dtype == bool else np.nan


def in_range(index: Array, size: int) -> tuple[Array, Array]:
    """A traced index counted from the front, and whether it is one."""
    if index.dtype.kind == "u" and index.dtype.itemsize >= index_dtype().itemsize:
        index = jnp.minimum(index, jnp.iinfo(index_dtype()).max)
    index = index.astype(index_dtype()).reshape(())
    index = jnp.where(index < 0, index + size, index)
    return index, (index >= 0) & (index < size)


def select(x: Array, index: Int[Array, ""], axis: int, checked: bool) -> tuple[Array]:
    """Entry `index` of `axis`. Unless it has been `checked`, one out of range gives a fill."""
    narrow = is_narrow_float(x.dtype)

    def entry(x: Array, index: Array) -> Array:
        return lax.dynamic_index_in_dim(x, index, axis, keepdims=False)

    def entry_or_fill(x: Array, fill: Array, index: Array, inside: Array) -> Array:
        found = entry(x, index)
        if narrow:
            # LLVM turns a select on one truth back into bfloat16, which changes NaNs.
            return lax.cond(inside, lambda: found, lambda: jnp.full_like(found, fill))
        return jnp.where(inside, found, fill)

    if checked:
        return (exactly(entry, (x,), index),)
    fill = jnp.asarray(np.array(fill_value(x.dtype), x.dtype))
    return (exactly(entry_or_fill, (x, fill), *in_range(index, x.shape[axis])),)


def _reach(steps: Sequence[tuple[int, int]]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _nested(flat: Shaped[Array, " n"], low: Array, steps: Sequence[tuple[int, int]]) -> Array:
    """A pattern in which each stride clears all smaller ones, as slices and reshapes alone."""
    x = lax.dynamic_slice(flat, (low,), (_reach(steps),), allow_negative_indices=False)
    for i, (size, stride) in enumerate(steps):
        x = jnp.pad(x, [(0, 0)] * i + [(0, size * stride - x.shape[-1])])
        x = x.reshape(*x.shape[:-1], size, stride)[..., : _reach(steps[i + 1 :])]
    return x[..., 0]


def _overlapping(flat: Shaped[Array, " n"], low: Array, steps: Sequence[tuple[int, int]]) -> Array:
    sizes = [size for size, _ in steps]
    index = low + sum(
        lax.broadcasted_iota(low.dtype, sizes, i) * stride for i, (_, stride) in enumerate(steps)
    )
    return take_often(flat, index)


class Pattern(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    overlaps: bool


def strided(x: Array, low: Int[Array, ""], pattern: Pattern) -> tuple[Array]:
    """A pattern over the row-major elements of `x`. `low` is the lowest that it reaches."""
    shape, strides, overlaps = pattern
    if 0 in shape:
        return (jnp.zeros(shape, x.dtype),)
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    order = sorted(moving, key=lambda axis: -abs(strides[axis]))
    steps = [(shape[axis], abs(strides[axis])) for axis in order]

    def move(x: Array, low: Array) -> Array:
        x = (_overlapping if overlaps else _nested)(x.reshape(-1), low, steps)
        x = x.transpose([order.index(axis) for axis in moving])
        x = lax.rev(x, [i for i, axis in enumerate(moving) if strides[axis] < 0])
        return lax.broadcast_in_dim(x, shape, moving)

    return (exactly(move, (x,), low),)


def strided_twice(
    x: Array, low: Array, then: Array, layout: Pattern, pattern: Pattern
) -> tuple[Array]:
    """`pattern` over the tensor that `layout` describes. XLA fuses the two."""
    return strided(*strided(x, low, layout), then, pattern)
