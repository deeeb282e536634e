"""`pool_by_duration` as range sums over a tree of blocks.

TensorRT has no scatter that adds. Differences of a running sum would lose precision along the row,
and carry one NaN into every later token, as a matmul would. Here a token adds its own frames alone.
That reads each frame once, and about 60 more rows for each token, plus one for every 4,096 frames.
"""

from typing import Any

import numpy as np

from interop._extend import Size, StandardOps, Tensor, is_inexact
from xops._checks import FLOAT32, INT64
from xops._durations.standard import common
from xops._standard import (
    at_most,
    dtype_of,
    moveaxis,
    positive_part,
    product,
    with_rank,
)

# Each token reads 14 rows of each level, and one of the top for every 4,096 frames in its example.
_BLOCK, _LEVELS = 8, 4


def _quotient(xp: StandardOps, size: Size, divisor: int) -> Size:
    return size // divisor if xp.describe(size) is None else xp.quotient(size, divisor)


def _range_sums(
    xp: StandardOps, tables: list[Tensor], starts: Tensor, ends: Tensor
) -> list[Tensor]:
    """Each `(*batch, length, ...)` table's sums from `starts` to `ends`, both `(*batch, T)`."""
    axis, sizes = starts.ndim - 1, xp.shape(tables[0])
    batch, length, channels = sizes[:axis], sizes[axis], sizes[axis + 1 :]
    starts, ends, row = (
        xp.unsqueeze(x, axis + 1) for x in (starts, ends, common.row_numbers(xp, batch))
    )
    zero = xp.constant(np.zeros((), dtype_of(xp, tables[0])))
    levels = []

    def padded(size: Size) -> list[Tensor]:
        zeros = xp.broadcast(zero, [*batch, size - length, *channels])
        return [xp.concat([table, zeros], axis) for table in tables]

    def read(tables: list[Tensor], size: Size, index: Tensor) -> list[Tensor]:
        """What lies past a range's end reads the padding."""
        index = xp.where(index < ends, index, xp.constant(length)) + xp.multiply(row, size)
        flat = [product(xp, [*batch, size]), *channels]
        return [xp.sum(xp.take(xp.reshape(x, flat), index, 0), axis + 1) for x in tables]

    for _ in range(_LEVELS):
        if type(length) is int and length <= 2 * _BLOCK:
            break
        # At least two: torch would fix a size that is 1 in the example.
        blocks = _quotient(xp, length, _BLOCK) + 2
        size = xp.multiply(blocks, _BLOCK)
        tables = padded(size)
        # A range's whole blocks are left to the next level; the rows on either side are read here.
        first = xp.quotient(starts + (_BLOCK - 1), _BLOCK)
        count = positive_part(xp, xp.quotient(ends, _BLOCK) - first)
        index = starts + xp.arange(2 * _BLOCK - 2)
        index = xp.where(
            index < xp.multiply(first, _BLOCK), index, index + xp.multiply(count, _BLOCK)
        )
        levels.append(read(tables, size, index))
        grouped = [*batch, blocks, _BLOCK, *channels]
        tables = [xp.sum(xp.reshape(table, grouped), axis + 1) for table in tables]
        length, starts, ends = blocks, first, first + count
    top = read(padded(length + 2), length + 2, starts + xp.arange(length + 2))
    return [sum(parts, whole) for whole, *parts in zip(top, *levels, strict=True)]


def pool_by_duration(xp: StandardOps, args: Any) -> list[Tensor]:
    counts = common.whole_durations(xp, args.durations, args.check)
    x, axis, counts = common.sequence_first(
        xp, "frames", args.frames, args.axis, counts, tokens=False
    )
    dtype, batch = dtype_of(xp, x), counts.ndim - 1
    wide = INT64 if not is_inexact(dtype) else FLOAT32 if dtype.itemsize < 4 else dtype
    x, ends, length = xp.cast(x, wide), xp.cumsum(counts, batch), xp.constant(xp.shape(x)[batch])
    starts, ends = at_most(xp, ends - counts, length), at_most(xp, ends, length)

    tables, mean = [x], args.reduce == "mean"
    if args.ignore is not None:
        ignore = xp.cast(common.element(xp, "ignore", args.ignore, args.frames), wide)
        kept = ~(x == ignore)
        if is_inexact(dtype):
            kept = kept & ~(xp.isnan(x) & xp.isnan(ignore))
        tables = [xp.where(kept, x, 0), *([xp.cast(kept, wide)] if mean else [])]
    pooled, *counted = _range_sums(xp, tables, starts, ends)
    if mean:
        number = counted[0] if counted else xp.cast(with_rank(xp, ends - starts, pooled.ndim), wide)
        pooled = pooled / xp.where(number > 0, number, 1)
    return [moveaxis(xp, pooled, batch, axis)]
