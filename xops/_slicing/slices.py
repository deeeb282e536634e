"""`strided_slice` and `select`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Array, Call, Op, Spec, Tensor, apply, entry_point, publish
from xops import _checks
from xops._slicing import bounds, host, kernels, views
from xops.export._standard_ops import decomposition

_ALL = slice(None)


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
    return apply(STRIDED_SLICE, x, axes, starts, ends, strides)[0]


@entry_point
def select(x: Tensor, dim: int, index: int, *, copy: bool | None = True) -> Tensor:
    """Entry `index` of axis `dim`, which is dropped: `torch.select`.

    >>> xops.select(np.arange(6).reshape(2, 3), 1, -1)
    array([2, 5])

    An index out of range is an `IndexError`; a traced one is filled as by JAX's `mode="fill"`.
    `copy` is as in `strided_slice`.
    """
    adapter = None if copy is True else views.viewer(x, copy)
    if adapter is not None:
        entry: tuple[Any, ...] = ()
        if adapter.MUTABLE:
            shape = x.shape
            axis = _checks.axis_of("dim", dim, len(shape))
            # Counted from the front, a negative index would fix a compiler's size.
            entry = (_ALL,) * axis + (bounds.checked_index(shape[axis], axis, index),)
        view = adapter.slice_view(x, entry)
        if views.granted(view, copy):
            return view
    return apply(SELECT, x, dim, index)[0]


def _plan_slice(x: Any, *given: Any) -> Call:
    x = _checks.as_array("x", x)
    found = bounds.read_bounds(x.ndim, *given)
    lows, steps = [], []
    for axis, entry in found.items():
        start, size, stride = bounds.span(x.shape[axis], entry)
        if (size, stride) != (x.shape[axis], 1):
            lows.append(start if stride > 0 else start + (size - 1) * stride)
            steps.append((axis, size, stride))
    sliced = [axis for axis, _, _ in steps]
    largest = max((x.shape[axis] for axis in sliced), default=0)
    output_sharding = tuple(None if axis in sliced else axis for axis in range(x.ndim))
    return Call(
        kernels.cut,
        (x, bounds.offsets(lows, largest)),
        (tuple(steps),),
        output_sharding=output_sharding,
    )


def _sliced(x: Any, *given: Any) -> list[Spec]:
    x = _checks.as_array("x", x)
    return [Spec(bounds.sliced_shape(x.shape, bounds.read_bounds(x.ndim, *given)), x.dtype)]


def _slice_of(x: Array, *given: Any) -> np.ndarray:
    return x[(*bounds.as_index(x.shape, bounds.read_bounds(x.ndim, *given)), ...)]


def _read_select(x: Any, dim: Any, index: Any) -> tuple[Array, int, Any]:
    x = _checks.as_array("x", x)
    axis = _checks.axis_of("dim", dim, x.ndim)
    if _checks.is_concrete(index):
        return x, axis, bounds.position(x.shape[axis], axis, index)
    if index.shape not in ((), (1,)) or index.dtype.kind not in "iu":
        raise TypeError(f"index is {index.dtype} of shape {index.shape}; expected one integer.")
    bounds.position(x.shape[axis], axis, 0)
    return x, axis, index


def _plan_select(x: Any, dim: Any, index: Any) -> Call:
    x, axis, index = _read_select(x, dim, index)
    checked = type(index) is type(x.shape[axis]) is int
    if type(index) is int:
        index = bounds.offsets(index, x.shape[axis])
    output_sharding = tuple(a for a in range(x.ndim) if a != axis)
    return Call(kernels.pick, (x, index), (axis, checked), output_sharding=output_sharding)


def _selected(x: Any, dim: Any, index: Any) -> list[Spec]:
    x, axis, _ = _read_select(x, dim, index)
    return [Spec((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)]


def _entry_of(x: np.ndarray, dim: Any, index: Any) -> np.ndarray:
    x, axis, index = _read_select(x, dim, index)
    return x[(*[_ALL] * axis, index, ...)]


def _assert_index(results: Any, x: Any, dim: Any, index: Any) -> tuple[Any, str]:
    x, axis, index = _read_select(x, dim, index)
    inside = True if type(index) is int else kernels.in_range(index, x.shape[axis])[1]
    return inside, "select's index is out of range."


STRIDED_SLICE = publish(
    Op(
        "strided_slice",
        _plan_slice,
        _sliced,
        linear=True,
        cpu=functools.partial(host.copy_part, _slice_of),
        decomposition=decomposition("strided_slice"),
    )
)
SELECT = publish(
    Op(
        "select",
        _plan_select,
        _selected,
        linear=True,
        cpu=functools.partial(host.copy_part, _entry_of),
        runtime_assert=_assert_index,
        decomposition=decomposition("select"),
    )
)
