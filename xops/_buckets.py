"""Rounds sizes up to buckets, so that ragged batches share a few programs on every device.

A large input goes into its bucket with no copy, as two windows of one size: its first rows and
its last, which together cover it. A result is the leading part of its bucket.
"""

import math

import numpy as np

from interop._extend import Array, Buffer, bounded, row_windows

# The buckets between two powers of two, in sixteenths of the lower.
FINEST = (18, 20, 22, 24, 26, 28, 30, 32)
FINE = (20, 26, 32)
COARSE = (24, 32)
OCTAVES = (32,)

MOST_ROWS = 1 << 29
"""Indices are int32, and a bucket may be twice its contents. Larger calls get exact programs."""
LARGE = 16 << 20
"""The bytes from which a result's surplus costs more than further programs."""
_SPARE = 256 << 10
"""The bytes by which even the smallest result may be rounded up."""


@bounded(4096)
def bucket(size: int, steps: tuple[int, ...] = FINE, least: int = 1) -> int:
    if size <= least:
        return least
    lower = 1 << ((size - 1).bit_length() - 1)
    for step in steps:
        if lower * step >= size * 16:
            break
    return lower * step // 16


def result_bucket(size: int, bytes_each: int, steps: tuple[int, ...], least: int) -> int:
    """The bucket of a result of `size` rows. Narrow rows make at least `least`."""
    steps = FINEST if size * bytes_each >= LARGE else steps
    return bucket(size, steps, least if least * bytes_each <= _SPARE else 1)


def vector(x: Array, size: int) -> tuple[Array, Array | None, int]:
    """The operands of `_kernels.vector`, for an array of up to `size` elements."""
    if type(x) is Buffer:
        return row_windows(x, math.prod(x.shape), x.dtype)
    flat = np.zeros(size, x.dtype)
    flat[: x.size] = x.ravel()
    return flat, None, size
