"""The slicing ops, by NumPy's own indexing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def _finish(view: np.ndarray, copy: bool | None) -> np.ndarray:
    return view.astype(view.dtype.newbyteorder("="), order="C") if copy else view


def strided_slice(
    x: ArrayLike,
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    strides: Sequence[int | None] | None = None,
    *,
    copy: bool | None = True,
) -> np.ndarray:
    array = np.asarray(x)
    index: list[Any] = [None] * array.ndim
    steps = [1] * len(axes) if strides is None else strides
    for axis, start, end, stride in zip(axes, starts, ends, steps, strict=True):
        if index[axis] is not None:
            raise ValueError(f"axes names axis {axis} twice; expected each axis at most once.")
        index[axis] = slice(start, end, stride)
    return _finish(array[(*(entry or slice(None) for entry in index), ...)], copy)


def as_strided(
    x: ArrayLike,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
    *,
    copy: bool | None = True,
) -> np.ndarray:
    array = np.asarray(x)
    if copy is False and not array.flags.c_contiguous:
        raise ValueError("copy is False, but the memory of x is not in row-major order.")
    flat = array.ravel()
    if 0 in shape:
        return _finish(np.empty(shape, flat.dtype), copy)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low, high = (offset + sum(pick(r, 0) for r in reaches) for pick in (min, max))
    if low < 0 or high >= flat.size:
        raise ValueError(f"The pattern reaches elements {low} to {high}, and x has {flat.size}.")
    steps = [s * flat.itemsize if r else 0 for s, r in zip(strides, reaches, strict=True)]
    return _finish(
        np.ndarray(shape, flat.dtype, flat.view(np.uint8), offset * flat.itemsize, steps), copy
    )


def select(x: ArrayLike, dim: int, index: int, *, copy: bool | None = True) -> np.ndarray:
    return _finish(np.moveaxis(np.asarray(x), dim, 0)[index, ...], copy)
