"""Hands a bucketed kernel a tensor of nearly any layout, where it lies."""

import math
from typing import NamedTuple

import numpy as np

from interop._extend import (
    ALIGNMENT,
    Array,
    Buffer,
    aligned_empty,
    extent,
    memory_at,
    placement,
    row_major_copy,
    row_major_strides,
)
from xops import _kernels
from xops._buckets import MOST_ROWS, OCTAVES, bucket

_LEAST_SPAN = 1 << 14
"""The elements up to which a host array is copied, so that all such arrays share one window."""


class Span(NamedTuple):
    """A tensor's memory as flat elements, for `memory_kernels.Memory`. Narrow floats are bits."""

    first: Array
    last: Array
    size: int
    origin: int
    """Where the tensor's element of index 0 lies."""
    strides: tuple[int, ...]
    """In elements: one for all the batch axes, and then one for each other axis."""


def _strides(x: Array, batch: int) -> tuple[int, ...] | None:
    """Those of a `Span`, if `x` can be read in place."""
    address, strides = placement(x)
    strides = [stride * (n > 1) for n, stride in zip(x.shape, strides, strict=True)]
    step = next((stride for stride in reversed(strides[:batch]) if stride), 0)
    rows = zip(x.shape, strides, row_major_strides(x.shape[:batch]))  # noqa: B905
    if any(n > 1 and stride != step * apart for n, stride, apart in rows):
        return None
    if any(n % x.dtype.itemsize for n in (address, *strides)):
        return None
    return tuple([stride // x.dtype.itemsize for stride in (step, *strides[batch:])])


def span(x: Array, batch: int, shared: int = 0) -> Span:
    """`x` where it lies, in nearly any layout, as windows that share `shared` elements or more.

    XLA takes only aligned memory in place, so the span takes in the whole of the cache lines at
    its ends. `x` must have from 1 to `2 * MOST_ROWS` elements, and `shared` is for the host alone.
    """
    size, strides = x.dtype.itemsize, _strides(x, batch)
    shape, line = (math.prod(x.shape[:batch]), *x.shape[batch:]), ALIGNMENT // size
    dtype = np.dtype(f"u{size}") if _kernels.is_narrow_float(x.dtype) else x.dtype
    low, high = extent(shape, strides) if strides else (0, 2 * MOST_ROWS)
    is_small = min(math.prod(shape), high - low) < max(_LEAST_SPAN, 4 * shared)
    if strides is None or high - low >= 2 * MOST_ROWS or (is_small and type(x) is not Buffer):
        strides, low, high = row_major_strides(shape), 0, math.prod(shape) - 1
        if type(x) is not Buffer:
            whole = aligned_empty((bucket(max(high + 1, shared), OCTAVES, _LEAST_SPAN),), x.dtype)
            whole[: x.size].reshape(x.shape)[...] = x
            return Span(whole.view(dtype), whole.view(dtype), len(whole), 0, strides)
        x = row_major_copy(x)
    address = placement(x)[0]
    start = (address + low * size) & -ALIGNMENT
    origin = (address - start) // size
    count = (origin + high + line) & -line
    window = 1 << count.bit_length() - 1
    if 2 * window < count + shared:
        window += window // 2
    first, last = (memory_at(x, start + i * size, window, dtype) for i in (0, count - window))
    return Span(first, last, count, origin, strides)
