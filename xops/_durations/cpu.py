"""Shortcuts for host memory. Each comment gives the gain on a 2-core Ice Lake."""

import math

import numpy as np

from interop._extend import (
    ALIGNMENT,
    Array,
    Call,
    Shape,
    Tuning,
    aligned_copy,
    aligned_empty,
    bounded,
    memory_at,
    placement,
    row_windows,
    run_on_cpu,
)
from xops._buckets import COARSE, FINE, LARGE, MOST_ROWS, OCTAVES, bucket, result_bucket
from xops._durations import checks
from xops._durations import cpu_kernels as kernels
from xops._durations.buckets import as_words
from xops._durations.segment_sum import MOST_SCATTERED
from xops._kernels import is_narrow_float

_MOST_CACHED_TOKENS = 1 << 14
# Chunks cost a millisecond of planning and three times the compile, which small batches and rows
# of few bytes do not repay.
_NARROWEST_ROW = 256
_CHUNKS_FROM, _ACROSS_FROM = LARGE, 1 << 20
# On durations of 1 to 19, first chunks of 8, 12 and 24 frames took 5 to 12% longer.
_DEEPEST = 16
_FUSED = Tuning(library=False)
_INT32 = np.dtype(np.int32)


class _Runs:
    """A flattened batch as runs of frames: each row's tokens, then its padding."""

    __slots__ = ("_runs", "counts", "frames", "length", "lengths", "rows", "tokens")

    def __init__(self, counts: np.ndarray, length: int | None) -> None:
        self.tokens = counts.shape[-1]
        counts = counts.reshape(-1, self.tokens)
        self.rows = len(counts)
        totals = np.add.reduce(counts, 1)
        longest = totals.item(totals.argmax())
        self.length = longest if length is None else length
        if longest > self.length:
            counts = np.diff(np.minimum(counts.cumsum(1), self.length), prepend=0)
            totals = np.minimum(totals, self.length)
        self.counts, self.lengths = counts, totals
        self.frames = self.rows * self.length
        self._runs = np.empty((self.rows, self.tokens + 1), np.intp)
        self._runs[:, :-1] = counts
        self._runs[:, -1] = self.length - totals

    def per_frame(self, labels: np.ndarray, size: int) -> np.ndarray:
        """Each frame's run's label, and then the last padding's up to `size`."""
        runs = self._runs.ravel()
        runs[-1] = size - self.frames + self.length - self.lengths.item(-1)
        return labels.repeat(runs)


def _labels(tokens: np.ndarray, rows: int, padding: int) -> np.ndarray:
    labels = np.full((rows, tokens.shape[-1] + 1), padding, np.int32)
    labels[:, :-1] = tokens
    return labels.ravel()


def _slots(rows: int, tokens: int, window: int) -> np.ndarray:
    """Each run's row in two windows laid end to end, or -1 for padding."""
    slots = np.arange(rows * tokens, dtype=np.int32)
    slots[window:] += 2 * window - len(slots)
    return _labels(slots.reshape(rows, tokens), rows, -1)


_cached_slots = bounded(256)(_slots)


def expand(
    x: np.ndarray, counts: np.ndarray, axis: int, length: int | None, pad: Array | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """The frames and the lengths, with the table of source rows made by NumPy.

    For (8, 50, 80) that takes 240 us against 300; for ragged batches, 60 ms against 78; and for
    (B, C, T) of 70 MB, 17 ms against 43.
    """
    if not x.size:
        return None
    runs, series = _Runs(counts, length), math.prod(x.shape[counts.ndim - 1 : axis])
    if not runs.frames or series * max(runs.frames, counts.size) >= MOST_ROWS:
        return None
    shape, rows = checks.refuse_long(x, counts, axis, runs.length), counts.size * series
    word, fill = as_words(x.dtype, x.size // rows, pad)
    first, last, _ = row_windows(x, rows, word)
    size = result_bucket(runs.frames, x.nbytes // counts.size, FINE, 64)
    if series == 1:
        labels = (_cached_slots if rows <= _MOST_CACHED_TOKENS else _slots)(
            runs.rows, runs.tokens, first.shape[0]
        )
        call = Call(
            kernels.gather,
            (first, last, runs.per_frame(labels, size), fill),
            (),
            [(shape, x.dtype)],
        )
    else:
        shared = np.array(2 * first.shape[0] - rows, np.int32)
        arrays = (first, last, shared, *_tables_across(runs, series, size), fill)
        call = Call(kernels.gather_across, arrays, (series,), [(shape, x.dtype)])
    return run_on_cpu(call)[0], runs.lengths


def _tables_across(runs: _Runs, series: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    batch, length = runs.rows, runs.length
    # A chunk may run on into the next series, so each example's tokens go on past its length.
    # Padding is -2**30, so that adding any offset leaves it negative.
    own = runs.per_frame(
        _labels(np.arange(runs.tokens), batch, -2 * MOST_ROWS), runs.frames
    ).reshape(batch, length)
    laps, frames = np.divmod(np.arange(length + series, dtype=np.int32), length)
    tokens = np.zeros(size + bucket(batch * series, OCTAVES), np.int32)
    tokens[: batch * len(frames)] = (own[:, frames] + laps * runs.tokens).ravel()

    first_series, first_frames = np.divmod(np.arange(length, dtype=np.int32) * series, length)
    examples = np.arange(batch, dtype=np.int32)[:, None]
    chunks = np.zeros((2, size), np.int32)
    chunks[0, : runs.frames] = (examples * (length + series) + first_frames).ravel()
    chunks[1, : runs.frames] = ((examples * series + first_series) * runs.tokens).ravel()
    return chunks, tokens


GAUSSIAN_KERNEL = kernels.gaussian_in_turn
"""One example's weights stay in cache: 51 ms against 82 for 70 MB."""


def cropped(call: Call, shape: Shape) -> list[np.ndarray]:
    """A padded result, cut by NumPy: for a Gaussian (B, C, L) of 70 MB, 83 ms against 190."""
    return [aligned_copy(run_on_cpu(call)[0][tuple(map(slice, shape))])]


def alignment(counts: np.ndarray, shape: Shape, size: int, dtype: np.dtype) -> list[np.ndarray]:
    """With the places of the ones found by NumPy: 3.2 ms against 4.0 for 24 MB."""
    runs = _Runs(counts.astype(np.int64), shape[-2])
    labels = _labels(np.arange(runs.tokens), runs.rows, 2 * MOST_ROWS)
    places = runs.per_frame(labels, bucket(runs.frames, OCTAVES, 256))
    places[: runs.frames] += np.arange(0, runs.frames * runs.tokens, runs.tokens, dtype=np.int32)
    return run_on_cpu(Call(kernels.ones_at, (places,), (size, dtype), [(shape, dtype)]))


def segment_sum(
    x: np.ndarray, counts: np.ndarray, axis: int, mean: bool
) -> list[np.ndarray] | None:
    """Each token gathers its frames on all threads, where a scatter keeps to one.

    On 70 MB that takes 5.7 ms against 8.7, and 7.6 against 91 if NumPy's array is unaligned.
    A forward and backward pass of (B, C, T) takes 44 ms against 235.
    """
    across, frames = axis != counts.ndim - 1, math.prod(counts.shape[:-1]) * x.shape[axis]
    least = max(_ACROSS_FROM if across else _CHUNKS_FROM, frames * _NARROWEST_ROW, 1)
    if x.nbytes < least or x.size >= 1 << 30 or not counts.size or (across and axis != x.ndim - 1):
        return None
    runs = _Runs(counts.astype(np.int64), x.shape[axis])
    if runs.length > MOST_SCATTERED and runs.counts.max() > MOST_SCATTERED:
        return None
    if not across:
        return [_by_chunks(x, runs, mean, checks.resized(x.shape, axis, runs.tokens), across)]
    sums = _by_chunks(x, runs, mean, (runs.rows, runs.tokens, x.size // frames), across)
    return [aligned_copy(sums.swapaxes(1, 2)).reshape(*x.shape[:-1], runs.tokens)]


def _in_place(window: np.ndarray) -> tuple[np.ndarray, int]:
    """A flat window that XLA can share, and where in it the rows begin.

    An unaligned one takes in the whole of the cache lines at its ends, and no more.
    """
    flat, size = window.reshape(-1), window.itemsize
    address = placement(flat)[0]
    lead = address % ALIGNMENT
    if not lead or lead % size or flat.nbytes % ALIGNMENT:
        return flat, 0
    return memory_at(flat, address - lead, flat.size + ALIGNMENT // size, flat.dtype), lead // size


def _further_chunks(spans: np.ndarray, depth: int, step: int) -> np.ndarray:
    """The starts, the frames that remain, and the tokens of all chunks but the first."""
    counts = np.maximum(-((depth - spans[1]) // kernels.FURTHER), 0)
    tokens = np.arange(len(counts)).repeat(counts)
    turns = np.arange(len(tokens)) - (counts.cumsum() - counts)[tokens]
    done = depth + turns * kernels.FURTHER
    return np.stack([spans[0, tokens] + done * step, spans[1, tokens] - done, tokens])


def _by_chunks(x: np.ndarray, runs: _Runs, mean: bool, shape: Shape, across: bool) -> np.ndarray:
    # XLA would convert the whole of a window of narrow floats.
    bits = x.view(f"u{x.itemsize}") if is_narrow_float(x.dtype) else x
    # Across, a chunk may cross from one row into the next, and must still lie in one window.
    # One shared row is enough, since the narrowest has as many elements as the deepest chunk.
    table = (bits if bits.flags.c_contiguous else aligned_copy(bits)).reshape(runs.frames, -1)
    window = bucket((runs.frames + across + 1) // 2, OCTAVES)
    first, last = table[:window], table[-window:]
    width, counts = table.shape[1], runs.counts
    size = bucket(counts.size, COARSE)
    # About twice the mean duration, judged from the buckets so as to add no programs.
    depth = min(3 * window // size + 1, _DEEPEST)
    depth, step = (bucket(depth, OCTAVES), 1) if across else (depth, width)
    examples = np.arange(runs.rows)[:, None] * (runs.length * width)
    spans = np.zeros((2, size), np.int32)
    spans[:, : counts.size] = (
        (examples + (counts.cumsum(1) - counts) * step).ravel(),
        counts.ravel(),
    )

    # A round is a small share of the batch, since the last one is filled up with empty chunks.
    further, each = _further_chunks(spans, depth, step), max(window // 128, 1)
    count = further.shape[1]
    # Room for the most that there could be, of which only the rounds that run are touched.
    chunks = aligned_empty((3, (2 * window // kernels.FURTHER + size) // each + 1, each), _INT32)
    chunks[:, count // each] = 0
    chunks.reshape(3, -1)[:, :count] = further

    layout = (first.size, x.size - first.size)
    (first, first_lead), (last, last_lead) = _in_place(first), _in_place(last)
    facts = [first_lead, last_lead, *layout, runs.length, -(-count // each)]
    arrays = (first, last, np.array(facts, np.int32), spans, chunks)
    static = (kernels.Frames(width, x.dtype, depth, across), mean)
    return run_on_cpu(Call(kernels.segment_sum, arrays, static, [(shape, x.dtype)], tuning=_FUSED))[
        0
    ]
