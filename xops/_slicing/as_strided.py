"""`as_strided`: any pattern of steps over a tensor's elements."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from interop._extend import (
    Array,
    Call,
    Op,
    Spec,
    Tensor,
    apply,
    entry_point,
    extent,
    is_row_major,
    publish,
)
from xops import _checks
from xops._slicing import bounds, kernels, memory, standard, views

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


def _plan(args: AsStridedArgs) -> Call:
    x = _checks.as_array("x", args.x)
    shape, strides, offset = _read(x.shape, args.shape, args.strides, args.offset)
    _checks.refuse_oversize(shape, x.dtype.itemsize, x, memory.REMEDY)
    low = bounds.offsets(offset + extent(shape, strides)[0], 2 * math.prod(x.shape))
    pattern = memory.pattern(shape, strides)
    # Only a gather can do without the size of `x`, which a graph may leave open.
    static = (pattern if all(type(n) is int for n in x.shape) else pattern._replace(overlaps=True),)
    return Call(kernels.strided, (x, low), static, output_sharding=(None,) * len(shape))


def _of_row_major(x: Spec, _: Sequence[int], *pattern: Any) -> memory.Part:
    shape, strides, offset = _read(x.shape, *pattern)
    return offset, shape, strides


def _whole(x: Spec, strides: Sequence[int]) -> memory.Part:
    return 0, x.shape, strides


def _eager(args: AsStridedArgs) -> Call | None:
    x = _checks.as_array("x", args.x)
    if is_row_major(x):
        return memory.copy_part(_of_row_major, x, args.shape, args.strides, args.offset)
    part, whole = _plan(args), memory.copy_part(_whole, x)
    shape = part.static[0].shape
    if whole is None or 0 in shape:
        return part
    arrays, static = (*whole.arrays, part.arrays[1]), (*whole.static, *part.static)
    return Call(kernels.strided_twice, arrays, static, [(shape, x.dtype)])


def _abstract_eval(args: AsStridedArgs) -> list[Spec]:
    x = _checks.as_array("x", args.x)
    return [Spec(_read(x.shape, args.shape, args.strides, args.offset)[0], x.dtype)]


AS_STRIDED = publish(
    Op(
        "as_strided",
        AsStridedArgs,
        _plan,
        _abstract_eval,
        ("x",),
        linear=True,
        eager=_eager,
        decomposition=standard.as_strided,
    )
)
