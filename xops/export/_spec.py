"""Slices as inference engines take them: in range, at full rank, and with a size for an end."""

import dataclasses
from collections.abc import Sequence

from xops._checks import axis_of, count
from xops._slicing import bounds


@dataclasses.dataclass(frozen=True)
class SliceSpec:
    """Element `i` of an axis is `start + i * stride`, for `i` below `size`; then a reshape."""

    input_shape: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]
    stride: tuple[int, ...]
    output_shape: tuple[int, ...]


def _static(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(count("a size in shape", size) for size in shape)


def _spec(shape: tuple[int, ...], found: dict[int, bounds.Bounds], dropped: int = -1) -> SliceSpec:
    spans = [bounds.span(dim, found.get(axis, (None, None, 1))) for axis, dim in enumerate(shape)]
    start, size, stride = (tuple(span[field] for span in spans) for field in range(3))
    kept = tuple(n for axis, n in enumerate(size) if axis != dropped)
    return SliceSpec(shape, start, size, stride, kept)


def select_as_slice(shape: Sequence[int], dim: int, index: int) -> SliceSpec:
    """`xops.select` on a tensor of a fixed shape.

    >>> spec = xops.export.select_as_slice((32, 50, 1, 512), 1, 7)
    >>> spec.start, spec.size, spec.output_shape
    ((0, 7, 0, 0), (32, 1, 1, 512), (32, 1, 512))
    """
    sizes = _static(shape)
    axis = axis_of("dim", dim, len(sizes))
    start = bounds.position(sizes[axis], axis, index)
    return _spec(sizes, {axis: (start, start + 1, 1)}, axis)


def strided_slice_as_slice(
    shape: Sequence[int],
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    strides: Sequence[int | None] | None = None,
) -> SliceSpec:
    """`xops.strided_slice` on a tensor of a fixed shape.

    >>> spec = xops.export.strided_slice_as_slice((5,), [0], [99], [None], [-2])
    >>> spec.start, spec.size, spec.stride
    ((4,), (3,), (-2,))
    """
    sizes = _static(shape)
    return _spec(sizes, bounds.read_bounds(len(sizes), axes, starts, ends, strides))
