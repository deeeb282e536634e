"""`as_strided`: any pattern of steps over a tensor's elements."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from interop._extend import (
    Array,
    Call,
    Op,
    Route,
    Spec,
    Tensor,
    apply,
    entry_point,
    extent,
    publish,
)
from xops import _checks
from xops._slicing import bounds, patterns, standard, views
from xops._slicing.patterns import Pattern

_MOST_AXES = 32


class AsStridedArgs(NamedTuple):
    x: Array
    shape: Any
    strides: Any
    offset: Any


@entry_point
def as_strided(
    x: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
    *,
    copy: bool | None = True,
) -> Tensor:
    """Element `i` of the result is element `offset + i @ strides` of `x` in row-major order.

    >>> xops.as_strided(np.arange(5), (3, 3), (1, 1))
    array([[0, 1, 2],
           [1, 2, 3],
           [2, 3, 4]])

    Strides may be zero, negative or overlapping, and gradients add up where they overlap.
    Reaching outside `x` is a `ValueError`. `copy` is as in `strided_slice`; only a contiguous
    `x` has such a view.
    """
    adapter = None if copy is True else views.viewer(x, copy)
    if adapter is not None:
        pattern = _read(x.shape, shape, strides, offset) if adapter.HAS_VIEWS else ((), (), 0)
        view = adapter.strided_view(x, *pattern)
        if views.granted(view, copy):
            return view
    return apply(AS_STRIDED, AsStridedArgs(x, shape, strides, offset))[0]


def _read(x_shape: Sequence[Any], shape: Any, strides: Any, offset: Any) -> tuple[Any, Any, Any]:
    """The pattern, known to stay inside `x`. A stride that is never taken becomes 0."""
    shape = tuple([_checks.integer("shape", n) for n in bounds.entries("shape", shape)])
    strides = tuple([_checks.integer("strides", n) for n in bounds.entries("strides", strides)])
    offset = _checks.integer("offset", offset)
    if len(shape) != len(strides) or len(shape) > _MOST_AXES:
        raise ValueError(
            f"shape has {len(shape)} entries and strides {len(strides)}; expected one of each for "
            f"every axis, and at most {_MOST_AXES}."
        )
    if not all(type(n) is int for n in (*shape, *strides, offset)):
        return shape, strides, offset
    if any(n < 0 for n in shape):
        raise ValueError(f"shape is {shape}; expected sizes of 0 or more.")
    if math.prod([n or 1 for n in shape]) >= 1 << 59:
        raise ValueError(f"shape is {shape}, too large to index. Ask for less.")
    if 0 in shape:
        return shape, (0,) * len(shape), 0
    low, high = extent(shape, strides)
    size = math.prod(x_shape) if all(type(n) is int for n in x_shape) else offset + high + 1
    if offset + low < 0 or offset + high >= size:
        raise ValueError(
            f"shape {shape}, strides {strides} and offset {offset} reach elements {offset + low} "
            f"to {offset + high}; expected them within the {size} of x. They count elements, "
            "not bytes."
        )
    return shape, tuple([s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)]), offset


def _exact_call(x: Array, args: AsStridedArgs) -> Call:
    shape, strides, offset = _read(x.shape, args.shape, args.strides, args.offset)
    _checks.refuse_oversize(shape, x.dtype.itemsize, x, patterns.REMEDY)
    low = bounds.offsets(offset + extent(shape, strides)[0], 2 * math.prod(x.shape))
    pattern = patterns.pattern(shape, strides)
    # Only a gather can do without the size of `x`, which a graph may leave open.
    static = (pattern if all(type(n) is int for n in x.shape) else pattern._replace(overlaps=True),)
    return Call(patterns.copy_pattern, (x, low), static, output_sharding=(None,) * len(shape))


def _in_any_layout(
    memory: jax.Array, first: jax.Array, low: jax.Array, layout: Pattern, pattern: Pattern
) -> tuple[jax.Array]:
    """`pattern` over the tensor that `layout` describes. XLA fuses the two."""
    (x,) = patterns.copy_pattern(memory, first, layout)
    return patterns.copy_pattern(x, low, pattern)


def _of_row_major(x: Spec, _: Sequence[int], *pattern: Any) -> patterns.Part:
    shape, strides, offset = _read(x.shape, *pattern)
    return offset, shape, strides


def _whole(x: Spec, strides: Sequence[int]) -> patterns.Part:
    return 0, x.shape, strides


def _plan(args: AsStridedArgs, route: Route) -> Call:
    x = _checks.as_array("x", args.x)
    if route is Route.TRACE or patterns.is_row_major(x):
        return patterns.copy_part(route, _of_row_major, x, *args[1:]) or _exact_call(x, args)
    part, whole = _exact_call(x, args), patterns.copy_part(route, _whole, x)
    shape = part.static[0].shape
    if whole is None or 0 in shape:
        return part
    arrays, static = (*whole.arrays, part.arrays[1]), (*whole.static, *part.static)
    return Call(_in_any_layout, arrays, static, [(shape, x.dtype)])


def _abstract_eval(args: AsStridedArgs) -> list[Spec]:
    x = _checks.as_array("x", args.x)
    return [Spec(_read(x.shape, args.shape, args.strides, args.offset)[0], x.dtype)]


AS_STRIDED = publish(
    Op(
        "as_strided",
        AsStridedArgs,
        _plan,
        _abstract_eval,
        decomposition=standard.as_strided,
        wrt=("x",),
        linear=True,
    )
)
