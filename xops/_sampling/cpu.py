"""The sampler's shortcuts for host memory."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from interop._extend import Call, pooled_rows, run_on_cpu
from xops._sampling.buckets import FIRST_ROW, Batch, flattened, in_buckets, rows_bucket

# Below either, a padded copy costs less than a further call, or than a further compile is worth.
_SMALL_BATCH = 512 << 10
_NARROW_ROW = 4 << 10
# Elements. malloc maps a larger temporary afresh for each call, and every page of it faults:
# `next_token` of (32, 128256) with a penalty takes 21 ms in slices, and 35 whole.
_MOST_COPIED = 1 << 20


def _slices(count: int, most: int) -> Iterator[tuple[int, int]]:
    """Runs of rows, each a power of two. The last may repeat an eighth of them."""
    start = 0
    while start < count:
        size = 1 << (count - start - 1).bit_length()
        surplus = start + size - count
        if size <= most and surplus <= (count // 8 if start else 0):
            yield count - size, size
            return
        size = min(size // 2, most)
        yield start, size
        start += size


def _in_slices(batch: Batch, count: int, most: int) -> list[np.ndarray]:
    """No copy, and little surplus: for (33, 128256), 5.3 ms against 10.6 when padded."""
    arrays = [
        flattened(x, batch.shape, rank) if x is not None and 0 <= rank < x.ndim else x
        for x, rank in zip(batch.call.arrays, batch.ranks, strict=True)
    ]
    room = rows_bucket(count, on_host=True)
    results = [pooled_rows(count, room, row, dtype) for row, dtype in batch.results]
    for start, size in _slices(count, most):
        rows, given = slice(start, start + size), list(arrays)
        for i, (x, rank) in enumerate(zip(arrays, batch.ranks, strict=True)):
            if rank == FIRST_ROW:
                given[i] = np.array(x + start, np.uint32)
            elif x is not None and rank < x.ndim and len(x) == count:
                given[i] = x[rows]
        part = dataclasses.replace(
            batch, call=batch.call._replace(arrays=tuple(given)), data=given[0], shape=(size,)
        )
        for result, found in zip(results, run_on_cpu(in_buckets(part)), strict=True):
            result[rows] = found
    return [result.reshape(batch.shape + result.shape[1:]) for result in results]


def run(batch: Batch) -> list[np.ndarray]:
    """With the status read off the draws by NumPy: for (1, 128256), 360 us against 560."""
    call, x, count = batch.call, batch.data, math.prod(batch.shape)
    if call.check is not None:
        batch.call = Call(call.kernel, call.arrays, (*call.static[:-1], False), tuning=call.tuning)
    is_uneven = count & (count - 1) and x.nbytes > max(_SMALL_BATCH, _NARROW_ROW * count)
    # A slice's result is a temporary too, and may be as large as its data. In small slices, joined
    # in reused memory, `adjust_logits` of (100, 128256) needs half the memory, and takes 10 ms
    # against 18 on Zen 3, and 22 against 26 on Ice Lake.
    is_copied = batch.is_copied or (is_uneven and batch.results[0][0] == x.shape[-1:])
    most = count
    if is_copied and x.size > _MOST_COPIED:
        most = 1 << max(0, (_MOST_COPIED * count // x.size).bit_length() - 1)
    if most < count or is_uneven:
        results = _in_slices(batch, count, most)
    else:
        results = run_on_cpu(in_buckets(batch))
    drawn = results[0]
    if call.check is not None and drawn.dtype.kind == "i" and drawn.size:
        firsts = drawn.reshape(count, -1)[:, 0]
        worst = firsts.argmin()
        if firsts[worst] < 0:
            call.check((worst, False, False))
        elif x.shape[-1] >= 3 and 0 <= x.item(0) <= 1:
            call.check((-1, True, False))
    return results
