"""Rounds sizes up to a few classes, so that ragged batches on the host share a few programs."""

import numpy as np

from interop._extend import aligned_copy, bounded

# The classes between two powers of two, in sixteenths of the lower.
FINEST = (18, 20, 22, 24, 26, 28, 30, 32)
FINE = (20, 26, 32)
COARSE = (24, 32)
OCTAVES = (32,)

SPARE = 256 << 10
"""The bytes by which even the smallest result may be rounded up."""
# From here, writing a result's surplus takes a millisecond a call, and a further program soon pays.
_LARGE = 16 << 20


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
    """The class of a result of `size` rows. Narrow rows make at least `least`."""
    steps = FINEST if size * bytes_each >= _LARGE else steps
    return bucket(size, steps, least if least * bytes_each <= SPARE else 1)


def windows(
    x: np.ndarray, rows: int, steps: tuple[int, ...] = OCTAVES, shared: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last rows of `x`: half of them each, rounded up to a size class.

    They have at least `shared` rows in common.
    """
    flat = (x if x.flags.c_contiguous else aligned_copy(x)).reshape(rows, -1)
    size = bucket((rows + shared + 1) // 2, steps)
    return flat[:size], flat[-size:]
