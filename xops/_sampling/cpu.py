"""Runs a batch in host memory: in slices of rows where that spares a padded copy."""

import dataclasses
import math

import numpy as np

from interop._extend import Call, pooled_rows, run_on_cpu
from xops._sampling.blocks import LONG_ROW
from xops._sampling.buckets import FIRST_ROW, Batch, flattened, in_buckets, rows_bucket
from xops._sampling.sample import Status

# Below either, a padded copy costs less than a further call, or than a further compile is worth.
_SMALL_BATCH = 512 << 10
_NARROW_ROW = 4 << 10
# Elements. It bounds the memory that a copy of the logits takes.
_MOST_COPIED = 1 << 22
# A further call costs about as much as this many long rows.
_ROWS_A_CALL = 3


def slices(count: int, most: int, one_size: bool) -> list[tuple[int, int]]:
    """The starts and sizes of runs of rows, each a power of two. The last may repeat some rows."""
    sizes = [1 << bit for bit in range(min(count, most).bit_length())]
    if one_size:
        # Every other size, since each is a set of programs for a server to compile.
        size = min(reversed(sizes[::2]), key=lambda size: -(-count // size) * (size + _ROWS_A_CALL))
        return [(start, size) for start in (*range(0, count - size, size), count - size)]
    runs = [(start, sizes[-1]) for start in range(0, count - sizes[-1] + 1, sizes[-1])]
    if rest := count % sizes[-1]:
        size = 1 << (rest - 1).bit_length()
        if size - rest > count // 8:
            return runs + [(count - rest + start, n) for start, n in slices(rest, most, False)]
        runs.append((count - size, size))
    return runs


def _in_slices(batch: Batch, count: int, most: int) -> list[np.ndarray]:
    """No copy, and little surplus: for (33, 128256), 5.3 ms against 10.6 when padded."""
    arrays = [
        flattened(x, batch.shape, rank) if x is not None and 0 <= rank < x.ndim else x
        for x, rank in zip(batch.call.arrays, batch.ranks, strict=True)
    ]
    room = rows_bucket(count, on_host=True)
    data = next(i for i, x in enumerate(batch.call.arrays) if x is batch.data)
    results = [pooled_rows(count, room, row, dtype) for row, dtype in batch.results]
    for start, size in slices(count, most, one_size=batch.is_slow_to_compile):
        rows, sliced = slice(start, start + size), list(arrays)
        for i, (x, rank) in enumerate(zip(arrays, batch.ranks, strict=True)):
            if rank == FIRST_ROW:
                sliced[i] = np.array(x + start, np.uint32)
            elif x is not None and rank < x.ndim and len(x) == count:
                sliced[i] = x[rows]
        part = dataclasses.replace(
            batch, call=batch.call._replace(arrays=tuple(sliced)), data=sliced[data], shape=(size,)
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
    # A slice's result is a copy too, and may be as large as its data. In small slices, joined in
    # reused memory, `adjust_logits` of (100, 128256) needs half the memory, and takes 10 ms against
    # 18 on Zen 3, and 22 against 26 on Ice Lake.
    is_copied = batch.is_copied or (is_uneven and batch.results[0][0] == x.shape[-1:])
    most = count
    limit = _MOST_COPIED if batch.is_copied else _MOST_COPIED // 4
    if is_copied and x.size > limit:
        most = 1 << max(0, (limit * count // x.size).bit_length() - 1)
    if (
        most < count
        or is_uneven
        or (batch.is_slow_to_compile and count and x.shape[-1] >= LONG_ROW)
    ):
        results = _in_slices(batch, count, most)
    else:
        results = run_on_cpu(in_buckets(batch))
    if call.check is not None and count:
        call.check(_status(x, results, count))
    return results


def _status(x: np.ndarray, results: list[np.ndarray], count: int) -> Status:
    """A bad row begins with a negative id, or if the results are floats, it has NaN."""
    if results[0].dtype.kind == "f":
        is_bad = np.isnan(np.hstack([r.reshape(count, r.size // count) for r in results])).any(1)
        return Status(int(is_bad.argmax()) if is_bad.any() else -1, False, False, False)
    if not results[0].size:
        return Status(-1, False, False, False)
    firsts = results[0].reshape(count, -1)[:, 0]
    worst = firsts.argmin()
    if firsts[worst] < 0:
        return Status(int(worst), False, False, False)
    return Status(-1, x.shape[-1] >= 3 and 0 <= x.item(0) <= 1, False, False)
