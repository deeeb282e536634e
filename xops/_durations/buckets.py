"""Plans for `bucket_kernels`: tokens to frames, and frames to tokens."""

import math
from collections.abc import Sequence

import numpy as np

from interop._extend import ALIGNMENT, Array, Buffer, Call, Shape, row_major_copy, row_windows
from xops._buckets import FINE, MOST_ROWS, OCTAVES, bucket, result_bucket, vector
from xops._checks import INT64
from xops._durations import bucket_kernels as kernels
from xops._durations.kernels import is_counted
from xops._durations.segment_sum import MOST_SCATTERED, levels_for

_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Flat:
    """The sizes of a batch whose data has `length` frames or `T` tokens on `axis`."""

    __slots__ = ("examples", "fits", "frames", "length", "series", "slots", "tokens", "width")

    def __init__(self, shape: Shape, durations: Array, axis: int, length: int) -> None:
        batch = durations.ndim - 1
        self.examples, self.series = math.prod(shape[:batch]), math.prod(shape[batch:axis])
        self.tokens, self.length = durations.shape[-1], length
        self.slots, self.frames = self.examples * self.tokens, self.examples * length
        self.width = math.prod(shape[axis + 1 :])
        self.fits = (
            self.width > 0
            and (self.series == 1 or self.series + length < kernels.MOST_DIVIDED)
            and 0 < self.series * self.slots < MOST_ROWS
            and 0 < self.series * self.frames < MOST_ROWS
        )

    def operands(self, durations: Array, slots: int, *counts: int) -> tuple[Array, ...]:
        """What every kernel begins with."""
        first, last, count = vector(durations, slots)
        sizes = np.array((self.examples, self.tokens, self.length, count, *counts), np.int32)
        return sizes, first, last


def as_words(dtype: np.dtype, width: int, pad: Array | None) -> tuple[np.dtype, Array | None]:
    """The type to move rows as, and `pad` in it. One program then serves most dtypes."""
    size = dtype.itemsize
    if type(pad) is Buffer or size > 8:
        return dtype, pad
    word = _WORDS[size if size >= 4 else math.gcd(width * size, 4)]
    return word, None if pad is None else np.full(word.itemsize // size, pad, dtype).view(word)


def repeat(
    x: Array, durations: Array, flat: Flat, pad: Array | None, shape: Shape, lengths: bool
) -> Call:
    word, fill = as_words(x.dtype, flat.width, pad)
    first, last, count = row_windows(x, flat.slots, word)
    slots = 2 * first.shape[0]
    frames = result_bucket(flat.frames, flat.series * flat.width * x.dtype.itemsize, FINE, 64)
    results = [(shape, x.dtype)]
    if lengths:
        results.append((durations.shape[:-1], INT64))
    return Call(
        kernels.expand,
        (*flat.operands(durations, slots, count), first, last, fill),
        (slots, flat.series, frames, bucket(flat.examples, OCTAVES, 1024) if lengths else 0),
        results,
    )


def segment_sum(
    x: Array, durations: Array, flat: Flat, ignore: Array | None, mean: bool, shape: Shape
) -> Call:
    if type(x) is Buffer and x.address % ALIGNMENT and x.adapter.device(x.tensor) == "cpu":
        # Before a scatter the CPU would copy both windows, which hold up to twice as much.
        x = row_major_copy(x)
    first, last, count = row_windows(x, flat.frames, x.dtype)
    slots = result_bucket(flat.slots, flat.series * flat.width * x.dtype.itemsize, OCTAVES, 16)
    in_order = kernels.pool_in_order(levels_for(flat.length))
    is_long = flat.length > MOST_SCATTERED
    if is_long and type(durations) is np.ndarray:
        is_long = durations.max() > MOST_SCATTERED
    return Call(
        in_order if is_long else kernels.pool,
        (*flat.operands(durations, slots, count), first, last, ignore),
        (slots, flat.series, mean),
        [(shape, INT64 if is_counted(x.dtype) else x.dtype)],
        deterministic=in_order,
    )


def share(
    cotangent: Array, durations: Array, flat: Flat, x: Array, ignore: Array | None, mean: bool
) -> Call:
    """The gradient of `segment_sum`."""
    if ignore is None and not mean:
        return repeat(cotangent, durations, flat, None, x.shape, lengths=False)
    first, last, count = row_windows(cotangent, flat.slots, x.dtype)
    data: Sequence[Array] = (None, None, 0)
    if ignore is not None:
        data = row_windows(x, flat.frames, x.dtype)
    slots = 2 * first.shape[0]
    frames = result_bucket(flat.frames, flat.series * flat.width * x.dtype.itemsize, FINE, 64)
    return Call(
        kernels.pool_gradient,
        (*flat.operands(durations, slots, count, data[2]), first, last, *data[:2], ignore),
        (slots, flat.series, frames, mean),
        [(x.shape, x.dtype)],
    )
