"""`strided_slice`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Int

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Route,
    Spec,
    Tensor,
    apply,
    entry_point,
    publish,
)
from xops import _checks
from xops._kernels import exactly
from xops._slicing import bounds, patterns, standard, views


class SliceArgs(NamedTuple):
    x: Array
    axes: Any
    starts: Any
    ends: Any
    strides: Any


@entry_point
def strided_slice(
    x: Tensor,
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    strides: Sequence[int | None] | None = None,
    *,
    copy: bool | None = True,
) -> Tensor:
    """`x[start:end:stride]` on each of `axes`, with Python's meaning and Paddle's signature.

    >>> xops.strided_slice(np.arange(5), [0], [99999], [None], [-2])
    array([4, 2, 0])

    `copy=False` gives a view or raises `ValueError`, and `copy=None` gives a view where the
    framework has one.
    """
    adapter = None if copy is True else views.viewer(x, copy)
    if adapter is not None:
        view = views.sliced(adapter, x, axes, starts, ends, strides)
        if views.granted(view, copy):
            return view
    return apply(STRIDED_SLICE, SliceArgs(x, axes, starts, ends, strides))[0]


def _kernel(
    x: jax.Array, lows: Int[jax.Array, " axes"], steps: tuple[tuple[int, int, int], ...]
) -> tuple[jax.Array]:
    """For each `(axis, size, stride)`, takes `size` elements, of which the lowest is in `lows`."""

    def move(x: jax.Array, lows: jax.Array) -> jax.Array:
        for i, (axis, size, stride) in enumerate(steps):
            reach = max((size - 1) * abs(stride) + 1, 0)
            x = lax.dynamic_slice_in_dim(x, lows[i], reach, axis, allow_negative_indices=False)
            x = lax.slice_in_dim(x, 0, reach, abs(stride), axis)
            x = lax.rev(x, (axis,)) if stride < 0 else x
        return x

    return (exactly(move, (x,), lows),)


def _on_open_sizes(
    x: jax.Array, axes: tuple[tuple[int, tuple[Any, Any, Any]], ...]
) -> tuple[jax.Array]:
    """For sizes that a graph leaves open, to which the bounds are clamped when it runs."""

    def move(x: jax.Array) -> jax.Array:
        for axis, (start, end, stride) in axes:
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


def _bounds(x: Array, args: SliceArgs) -> dict[int, bounds.Bounds]:
    return bounds.read_bounds(x.ndim, args.axes, args.starts, args.ends, args.strides)


def _plan(args: SliceArgs, route: Route) -> Call:
    x = _checks.as_array("x", args.x)
    if call := patterns.copy_part(route, _slice_of, x, *args[1:]):
        return call
    if not all(type(size) is int for size in x.shape):
        return Call(_on_open_sizes, (x,), (tuple(_bounds(x, args).items()),))
    lows, steps = [], []
    for axis, entry in _bounds(x, args).items():
        start, size, stride = bounds.resolve(x.shape[axis], entry)
        if (size, stride) != (x.shape[axis], 1):
            lows.append(start if stride > 0 else start + (size - 1) * stride)
            steps.append((axis, size, stride))
    sliced = [axis for axis, _, _ in steps]
    arrays = (x, bounds.offsets(lows, max((x.shape[axis] for axis in sliced), default=0)))
    sharding = tuple(None if axis in sliced else axis for axis in range(x.ndim))
    return Call(_kernel, arrays, (tuple(steps),), output_sharding=sharding)


def _slice_of(x: Spec, strides: Sequence[int], *lists: Any) -> patterns.Part:
    offset, shape, steps = 0, list(x.shape), list(strides)
    for axis, entry in bounds.read_bounds(x.ndim, *lists).items():
        start, shape[axis], stride = bounds.resolve(x.shape[axis], entry)
        offset, steps[axis] = offset + start * strides[axis], stride * strides[axis]
    return offset, tuple(shape), steps


def _abstract_eval(args: SliceArgs) -> list[Spec]:
    x = _checks.as_array("x", args.x)
    return [Spec(bounds.sliced_shape(x.shape, _bounds(x, args)), x.dtype)]


def _on_rows(args: SliceArgs, local: Any, first_row: int) -> LocalCall | None:
    return None if 0 in _bounds(args.x, args) else (STRIDED_SLICE, args, False)


STRIDED_SLICE: Op = publish(
    Op(
        "strided_slice",
        SliceArgs,
        _plan,
        _abstract_eval,
        wrt=("x",),
        linear=True,
        on_rows=_on_rows,
        decomposition=standard.strided_slice,
    )
)
