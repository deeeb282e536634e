"""`strided_slice` and `select`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from interop._extend import Array, Call, LocalCall, Op, Spec, Tensor, apply, entry_point, publish
from xops import _checks
from xops._slicing import bounds, cpu, kernels, memory, standard, views

_ALL = slice(None)


class SliceArgs(NamedTuple):
    x: Array
    axes: Any
    starts: Any
    ends: Any
    strides: Any


class SelectArgs(NamedTuple):
    x: Array
    dim: Any
    index: Any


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
        if adapter.HAS_VIEWS:
            shape = x.shape
            axis = _checks.axis_of("dim", dim, len(shape))
            # Counted from the front, a negative index would fix a compiler's size.
            entry = (_ALL,) * axis + (bounds.checked_index(shape[axis], axis, index),)
        view = adapter.slice_view(x, entry)
        if views.granted(view, copy):
            return view
    return apply(SELECT, SelectArgs(x, dim, index))[0]


def _bounds(x: Array, args: SliceArgs) -> dict[int, bounds.Bounds]:
    return bounds.read_bounds(x.ndim, args.axes, args.starts, args.ends, args.strides)


def _plan_slice(args: SliceArgs) -> Call:
    x = _checks.as_array("x", args.x)
    if not all(type(size) is int for size in x.shape):
        return Call(kernels.open_slice, (x,), (tuple(_bounds(x, args).items()),))
    lows, steps = [], []
    for axis, entry in _bounds(x, args).items():
        start, size, stride = bounds.span(x.shape[axis], entry)
        if (size, stride) != (x.shape[axis], 1):
            lows.append(start if stride > 0 else start + (size - 1) * stride)
            steps.append((axis, size, stride))
    sliced = [axis for axis, _, _ in steps]
    arrays = (x, bounds.offsets(lows, max((x.shape[axis] for axis in sliced), default=0)))
    sharding = tuple(None if axis in sliced else axis for axis in range(x.ndim))
    return Call(kernels.strided_slice, arrays, (tuple(steps),), output_sharding=sharding)


def _slice_of(x: Spec, strides: Sequence[int], *given: Any) -> memory.Part:
    offset, shape, steps = 0, list(x.shape), list(strides)
    for axis, entry in bounds.read_bounds(x.ndim, *given).items():
        start, shape[axis], stride = bounds.span(x.shape[axis], entry)
        offset, steps[axis] = offset + start * strides[axis], stride * strides[axis]
    return offset, tuple(shape), steps


def _eager_slice(args: SliceArgs) -> Call | None:
    x = _checks.as_array("x", args.x)
    return memory.copy_part(_slice_of, x, args.axes, args.starts, args.ends, args.strides)


def _slice_specs(args: SliceArgs) -> list[Spec]:
    x = _checks.as_array("x", args.x)
    return [Spec(bounds.sliced_shape(x.shape, _bounds(x, args)), x.dtype)]


def _read_select(x: Any, dim: Any, index: Any) -> tuple[Array, int, Any]:
    x = _checks.as_array("x", x)
    axis = _checks.axis_of("dim", dim, x.ndim)
    if _checks.is_concrete(index):
        return x, axis, bounds.position(x.shape[axis], axis, index)
    if index.shape not in ((), (1,)) or index.dtype.kind not in "iu":
        raise TypeError(f"index is {index.dtype} of shape {index.shape}; expected one integer.")
    bounds.position(x.shape[axis], axis, 0)
    return x, axis, index


def _plan_select(args: SelectArgs) -> Call:
    x, axis, index = _read_select(*args)
    checked = type(index) is type(x.shape[axis]) is int
    if type(index) is int:
        index = bounds.offsets(index, x.shape[axis])
    sharding = (*range(axis), *range(axis + 1, x.ndim))
    return Call(kernels.select, (x, index), (axis, checked), output_sharding=sharding)


def _entry_of(x: Spec, strides: Sequence[int], dim: Any, index: Any) -> memory.Part:
    x, axis, index = _read_select(x, dim, index)
    shape, steps = ((*sizes[:axis], *sizes[axis + 1 :]) for sizes in (x.shape, strides))
    return index * strides[axis], shape, steps


def _eager_select(args: SelectArgs) -> Call | None:
    return memory.copy_part(_entry_of, _checks.as_array("x", args.x), args.dim, args.index)


def _select_specs(args: SelectArgs) -> list[Spec]:
    x, axis, _ = _read_select(*args)
    return [Spec((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)]


def _slice_on_rows(args: SliceArgs, local: Any, first_row: int) -> LocalCall | None:
    return None if 0 in _bounds(args.x, args) else (STRIDED_SLICE, args, False)


def _select_on_rows(args: SelectArgs, local: Any, first_row: int) -> LocalCall | None:
    return (SELECT, args, False) if _checks.axis_of("dim", args.dim, args.x.ndim) else None


STRIDED_SLICE: Op = publish(
    Op(
        "strided_slice",
        SliceArgs,
        _plan_slice,
        _slice_specs,
        wrt=("x",),
        linear=True,
        eager=_eager_slice,
        cpu=lambda args: cpu.copy_part(_slice_of, *args),
        on_rows=_slice_on_rows,
        decomposition=standard.strided_slice,
    )
)
SELECT: Op = publish(
    Op(
        "select",
        SelectArgs,
        _plan_select,
        _select_specs,
        wrt=("x",),
        linear=True,
        eager=_eager_select,
        cpu=lambda args: cpu.copy_part(_entry_of, *args),
        on_rows=_select_on_rows,
        decomposition=standard.select,
    )
)
