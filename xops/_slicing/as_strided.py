"""`as_strided`: any pattern of steps over a tensor's elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import (
    Call,
    Op,
    Spec,
    Tensor,
    address_of,
    aligned_copy,
    apply,
    array_at,
    entry_point,
    extent,
    publish,
)
from xops import _checks
from xops._slicing import bounds, host, kernels, views

_MOST_AXES = 32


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
        pattern = _read(x.shape, shape, strides, offset) if adapter.MUTABLE else ((), (), 0)
        view = adapter.strided_view(x, *pattern)
        if views.granted(view, copy):
            return view
    return apply(AS_STRIDED, x, shape, strides, offset)[0]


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


def _plan(x: Any, *pattern: Any) -> Call:
    x = _checks.as_array("x", x)
    shape, strides, offset = _read(x.shape, *pattern)
    if not all(type(n) is int for n in x.shape):
        raise ValueError(f"x has shape {x.shape}; expected fixed sizes, to check the pattern by.")
    _checks.refuse_oversize(shape, x.dtype.itemsize, x, host.REMEDY)
    low = bounds.offsets(offset + extent(shape, strides)[0], 2 * math.prod(x.shape))
    return Call(kernels.strided, (x, low), (shape, strides), output_sharding=(None,) * len(shape))


def _results(x: Any, *pattern: Any) -> list[Spec]:
    x = _checks.as_array("x", x)
    return [Spec(_read(x.shape, *pattern)[0], x.dtype)]


def _pattern_of(x: np.ndarray, *pattern: Any) -> np.ndarray:
    shape, strides, offset = _read(x.shape, *pattern)
    size = x.itemsize
    return array_at(address_of(x) + offset * size, shape, x.dtype, x, [s * size for s in strides])


def _on_host(x: Any, *pattern: Any) -> list[np.ndarray] | None:
    x = _checks.as_array("x", x)
    return host.copy_part(_pattern_of, x if x.flags.c_contiguous else aligned_copy(x), *pattern)


AS_STRIDED = publish(Op("as_strided", _plan, _results, linear=True, cpu=_on_host))
