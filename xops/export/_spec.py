"""Slices as inference engines take them: in range, at full rank, and with a size for an end."""

import dataclasses
from collections.abc import Sequence

from xops._checks import axis_of, integer
from xops._slicing import bounds

OPEN = -1
WHOLE = (None, None, 1)


@dataclasses.dataclass(frozen=True)
class SliceSpec:
    """Element `i` of an axis is `start + i * stride`, for `i` below `size`; then a reshape.

    A size that is only known at run time is -1. On an open axis, `start` is as it was given: it may
    count from the end, and is clamped at run time.
    """

    input_shape: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]
    stride: tuple[int, ...]
    output_shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class OpenSliceSpec(SliceSpec):
    """With what it takes to work out the rest at run time."""

    _bounds: tuple[bounds.Bounds, ...] = dataclasses.field(repr=False)
    _dropped: int | None = dataclasses.field(repr=False)


def open_parts(spec: SliceSpec) -> tuple[tuple[bounds.Bounds, ...], int | None]:
    """Each axis's bounds as Python reads them, and the axis that a select drops."""
    if not isinstance(spec, OpenSliceSpec):
        raise ValueError(
            f"spec has the open shape {spec.input_shape}, but not the bounds that go with it. "
            "Make it with select_as_slice or strided_slice_as_slice."
        )
    return spec._bounds, spec._dropped


def _sizes(shape: Sequence[int | None]) -> tuple[int, ...]:
    sizes = tuple(OPEN if size is None else integer("a size in shape", size) for size in shape)
    if min(sizes, default=0) < OPEN:
        raise ValueError(
            f"a size in shape is {min(sizes)}; expected 0 or more, or None or -1 for an open axis."
        )
    return sizes


def _resolve(dim: int, entry: bounds.Bounds) -> bounds.Resolved:
    if dim != OPEN:
        return bounds.resolve(dim, entry)
    start, _, stride = entry
    return (0 if stride > 0 else -1) if start is None else start, OPEN, stride


def _spec(
    shape: tuple[int, ...], found: dict[int, bounds.Bounds], dropped: int | None = None
) -> SliceSpec:
    entries = [found.get(axis, WHOLE) for axis in range(len(shape))]
    resolved = list(map(_resolve, shape, entries))
    if dropped is not None:
        resolved[dropped] = (entries[dropped][0], 1, 1)
    start, size, stride = (tuple(axis[field] for axis in resolved) for field in range(3))
    kept = tuple(n for axis, n in enumerate(size) if axis != dropped)
    if OPEN not in shape:
        return SliceSpec(shape, start, size, stride, kept)
    return OpenSliceSpec(shape, start, size, stride, kept, tuple(entries), dropped)


def select_as_slice(shape: Sequence[int | None], dim: int, index: int) -> SliceSpec:
    """`xops.select` on a tensor of this shape, in which None or -1 is an open axis.

    >>> spec = xops.export.select_as_slice((32, 50, 1, 512), 1, 7)
    >>> spec.start, spec.size, spec.output_shape
    ((0, 7, 0, 0), (32, 1, 1, 512), (32, 1, 512))
    >>> xops.export.select_as_slice((None, None, 1, 512), 1, -1).output_shape
    (-1, 1, 512)
    """
    sizes = _sizes(shape)
    axis = axis_of("dim", dim, len(sizes))
    start = bounds.position(None if sizes[axis] == OPEN else sizes[axis], axis, index)
    return _spec(sizes, {axis: (start, start + 1 or None, 1)}, axis)


def strided_slice_as_slice(
    shape: Sequence[int | None],
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    strides: Sequence[int | None] | None = None,
) -> SliceSpec:
    """`xops.strided_slice` on a tensor of this shape, in which None or -1 is an open axis.

    >>> spec = xops.export.strided_slice_as_slice((5,), [0], [99], [None], [-2])
    >>> spec.start, spec.size, spec.stride
    ((4,), (3,), (-2,))
    """
    sizes = _sizes(shape)
    return _spec(sizes, bounds.read_bounds(len(sizes), axes, starts, ends, strides))
