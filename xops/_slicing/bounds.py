"""Python's meaning of slices and indices, as a start, a size and a stride for each axis."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Size, Spec, fetch
from xops._checks import axis_of, integer, is_concrete

Bounds = tuple[Any, Any, Any]
"""Start, end and stride as Python's `slice` takes them."""

Resolved = tuple[Any, Any, Any]
"""Start, size and stride, all in range. With fewer than two elements, the stride is 1."""

# Beyond any size, and still safe to add to in a compiler's int64.
_FAR = 1 << 62


def entries(name: str, values: Any) -> Sequence[Any]:
    """A list, or the elements of a vector of any framework."""
    if isinstance(values, (list, tuple, range)):
        return values
    values = fetch(values) if is_concrete(values) else values
    if getattr(values, "ndim", None) != 1:
        raise TypeError(f"{name} is {values!r}; expected a list of integers.")
    if isinstance(values, Spec):
        return [Spec((), values.dtype)] * values.shape[0]
    return list(values)


def _bound(name: str, value: Any) -> Any:
    if type(value) is not int:
        if value is None:
            return None
        number = integer(name, value)
        if type(number) is not int:
            return value
        value = number
    return _FAR if value > _FAR else -_FAR if value < -_FAR else value


def read_bounds(ndim: int, axes: Any, starts: Any, ends: Any, strides: Any) -> dict[int, Bounds]:
    """The bounds of each axis that is named."""
    axes, starts, ends = entries("axes", axes), entries("starts", starts), entries("ends", ends)
    strides = (1,) * len(axes) if strides is None else entries("strides", strides)
    if not len(axes) == len(starts) == len(ends) == len(strides):
        raise ValueError(
            f"axes, starts, ends and strides have {len(axes)}, {len(starts)}, {len(ends)} and "
            f"{len(strides)} entries; expected one of each for every axis."
        )
    found = {}
    for i in range(len(axes)):
        axis, stride = axis_of("axes", axes[i], ndim), _bound("strides", strides[i])
        if axis in found:
            raise ValueError(f"axes names axis {axis} twice; expected each axis at most once.")
        if type(stride) is int and stride == 0:
            raise ValueError(f"strides[{i}] is 0; expected a step. To repeat, use as_strided.")
        found[axis] = (
            _bound("starts", starts[i]),
            _bound("ends", ends[i]),
            1 if stride is None else stride,
        )
    return found


def resolve(dim: Size, bounds: Bounds) -> Resolved:
    start, end, stride = bounds
    low, high = (0, dim) if stride > 0 else (-1, dim - 1)
    if start is None:
        start = low if stride > 0 else high
    else:
        start = max(start + dim, low) if start < 0 else min(start, high)
    if end is None:
        end = high if stride > 0 else low
    else:
        end = max(end + dim, low) if end < 0 else min(end, high)
    size = max(-((start - end) // stride), 0)
    if type(size) is int and size < 2:
        return start * size, size, 1
    return start, size, stride


def sliced_shape(shape: Sequence[Size], found: dict[int, Bounds]) -> tuple[Any, ...]:
    sizes = list(shape)
    for axis, bounds in found.items():
        sizes[axis] = None
        if shape[axis] is not None and not any(isinstance(bound, Spec) for bound in bounds):
            # A size that depends on data refuses to be compared.
            with contextlib.suppress(RuntimeError):
                sizes[axis] = resolve(shape[axis], bounds)[1]
    return tuple(sizes)


def from_resolved(start: int, size: int, stride: int) -> Bounds:
    """Bounds that need no clamping, which every framework reads alike."""
    end = start + (size - 1) * stride + (1 if stride > 0 else -1)
    return start, None if stride < 0 and end < 0 else end, stride


def in_range(dim: int, bounds: Bounds) -> Bounds:
    return from_resolved(*resolve(dim, bounds))


def covered(start: int | None, end: int | None) -> tuple[int | None, int | None]:
    """The elements from `start` back to `end`, as bounds for a stride of 1 on an axis of any size.

    Runtimes clamp these as Python does, which they do not for a negative stride.
    """
    if end == -1:
        return 0, 0
    return None if end is None else end + 1, None if start in (None, -1) else start + 1


def as_index(shape: Sequence[Size], found: dict[int, Bounds]) -> tuple[slice, ...]:
    index = [slice(None)] * (max(found) + 1 if found else 0)
    for axis, bounds in found.items():
        # A graph may leave the size open, and so must clamp the bounds anew at each run.
        index[axis] = slice(
            *(in_range(shape[axis], bounds) if type(shape[axis]) is int else bounds)
        )
    return tuple(index)


def checked_index(dim: Size, axis: int, index: Any) -> Any:
    """A concrete index, which is in range unless a graph leaves the size open."""
    if type(index) is not int:
        index = integer("index", index)
    if type(dim) is type(index) is int and not -dim <= index < dim:
        expected = f"one from {-dim} to {dim - 1}" if dim else "an axis that is not empty"
        raise IndexError(f"index is {index} on axis {axis} of size {dim}; expected {expected}.")
    return index


def position(dim: Size, axis: int, index: Any) -> Any:
    """The same, counted from the front."""
    index = checked_index(dim, axis, index)
    return index + dim if type(dim) is type(index) is int and index < 0 else index


def offsets(values: Any, largest: Size) -> np.ndarray:
    """Positions as an array, which is an argument of the kernel and so needs no new program."""
    return np.array(values, np.int64 if type(largest) is int and largest >= 1 << 31 else np.int32)
