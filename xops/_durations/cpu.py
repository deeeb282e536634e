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
    row_windows,
    run_on_cpu,
)
from xops._buckets import FINE, LARGE, MOST_ROWS, OCTAVES, bucket, result_bucket
from xops._durations import checks
from xops._durations import cpu_kernels as kernels
from xops._durations.buckets import as_words
from xops._durations.segment_sum import MOST_SCATTERED
from xops._spans import span

_MOST_CACHED_TOKENS = 1 << 14
_DEPTHS = (4, 12, 20)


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
    x: np.ndarray,
    counts: np.ndarray,
    axis: int,
    length: int | None,
    pad: Array | None,
    mean: bool = False,
) -> tuple[np.ndarray, np.ndarray] | None:
    """The frames and the lengths, with the table of source rows made by NumPy.

    For (8, 50, 80) that takes 240 us against 300; for ragged batches, 60 ms against 78; and for
    (B, C, T) of 70 MB, 17 ms against 43. With `mean`, each frame is divided by its token's
    duration, as a mean's gradient is: 18 ms against 138 for that (B, C, T).
    """
    if not x.size:
        return None
    runs, series = _Runs(counts, length), math.prod(x.shape[counts.ndim - 1 : axis])
    if not runs.frames or series * max(runs.frames, counts.size) >= MOST_ROWS:
        return None
    shape, rows = checks.refuse_long(x, counts, axis, runs.length), counts.size * series
    word, fill = (x.dtype, None) if mean else as_words(x.dtype, x.size // rows, pad)
    first, last, _ = row_windows(x, rows, word)
    size = result_bucket(runs.frames, x.nbytes // counts.size, FINE, 64)
    if series == 1:
        labels = (_cached_slots if rows <= _MOST_CACHED_TOKENS else _slots)(
            runs.rows, runs.tokens, first.shape[0]
        )
        arrays: tuple[Array, ...] = (first, last, runs.per_frame(labels, size), fill)
        arrays += (runs.per_frame(_labels(runs.counts, runs.rows, 1), size),) if mean else ()
        call = Call(kernels.gather, arrays, (), [(shape, x.dtype)])
    else:
        shared = np.array(2 * first.shape[0] - rows, np.int32)
        arrays = (first, last, shared, *_tables_across(runs, series, size, mean), fill)
        call = Call(kernels.gather_across, arrays, (series,), [(shape, x.dtype)])
    return run_on_cpu(call)[0], runs.lengths


def _tables_across(runs: _Runs, series: int, size: int, mean: bool) -> tuple[Array, ...]:
    batch, length = runs.rows, runs.length
    # A chunk may run on into the next series, so each example's tokens go on past its length.
    # Padding is -2**30, so that adding any offset leaves it negative.
    own = runs.per_frame(
        _labels(np.arange(runs.tokens), batch, -2 * MOST_ROWS), runs.frames
    ).reshape(batch, length)
    laps, frames = np.divmod(np.arange(length + series, dtype=np.int32), length)
    tokens = np.zeros(size + bucket(batch * series, OCTAVES), np.int32)
    tokens[: batch * len(frames)] = (own[:, frames] + laps * runs.tokens).ravel()
    shares = np.ones_like(tokens) if mean else None
    if shares is not None:
        own = runs.per_frame(_labels(runs.counts, batch, 1), runs.frames).reshape(batch, length)
        shares[: batch * len(frames)] = own[:, frames].ravel()

    first_series, first_frames = np.divmod(np.arange(length, dtype=np.int32) * series, length)
    examples = np.arange(batch, dtype=np.int32)[:, None]
    chunks = np.zeros((2, size), np.int32)
    chunks[0, : runs.frames] = (examples * (length + series) + first_frames).ravel()
    chunks[1, : runs.frames] = ((examples * series + first_series) * runs.tokens).ravel()
    return chunks, tokens, shares


GAUSSIAN_KERNEL = kernels.gaussian_in_turn
"""One example's weights stay in cache: 51 ms against 82 for 70 MB."""


def cropped(call: Call, shape: Shape) -> list[np.ndarray]:
    """A padded result, cut by NumPy: for a Gaussian (B, C, L) of 70 MB, 83 ms against 190."""
    box = tuple(map(slice, shape))
    return [aligned_copy(y[box[: y.ndim]]) if y.ndim else y for y in run_on_cpu(call)]


def alignment(counts: np.ndarray, shape: Shape, size: int, dtype: np.dtype) -> list[np.ndarray]:
    """With the places of the ones found by NumPy: 3.2 ms against 4.0 for 24 MB."""
    runs = _Runs(counts.astype(np.int64), shape[-2])
    labels = _labels(np.arange(runs.tokens), runs.rows, 2 * MOST_ROWS)
    places = runs.per_frame(labels, bucket(runs.frames, OCTAVES, 256))
    places[: runs.frames] += np.arange(0, runs.frames * runs.tokens, runs.tokens, dtype=np.int32)
    return run_on_cpu(Call(kernels.ones_at, (places,), (size, dtype), [(shape, dtype)]))


def segment_sum(
    x: np.ndarray,
    counts: np.ndarray,
    axis: int,
    mean: bool,
    ignore: np.ndarray | None = None,
    dividends: np.ndarray | None = None,
) -> list[np.ndarray] | None:
    """Each token gathers its frames in order, on all threads, where a scatter keeps to one.

    For (16, 100, 80) that takes 0.6 ms against 1.4; for a pitch of (32, 1437), 0.44 against 1.5;
    and for 70 MB with `ignore`, 8 against 117.

    For the gradient of a mean, `dividends` are divided in the place of the sums.
    """
    if not 0 < x.size < 2 * MOST_ROWS or not 0 < counts.size < MOST_ROWS:
        return None
    runs, batch = _Runs(counts.astype(np.int64), x.shape[axis]), counts.ndim - 1
    if runs.length > MOST_SCATTERED and runs.counts.max() > MOST_SCATTERED:
        return None

    def moved(y: np.ndarray, source: int, target: int) -> np.ndarray:
        return y if source == target else np.moveaxis(y, source, target)

    frames = moved(x, axis, batch)
    given = None if dividends is None else moved(dividends, axis, batch).reshape(counts.size, -1)
    sums = _gather_sums(frames.reshape(runs.rows, runs.length, -1), runs, mean, ignore, given)
    sums = moved(sums.reshape(checks.resized(frames.shape, batch, runs.tokens)), batch, axis)
    return [sums if sums.flags.c_contiguous else aligned_copy(sums)]


def _gather_sums(
    x: np.ndarray, runs: _Runs, mean: bool, ignore: np.ndarray | None, dividends: np.ndarray | None
) -> np.ndarray:
    """`(B, L, C) -> (B * T, C)`."""
    width, counts, tokens = x.shape[2], runs.counts, runs.counts.size
    # Twice the mean duration, or the longest, in wide steps so that ragged batches share programs.
    wanted = min(counts.item(counts.argmax()), 2 * sum(runs.lengths.tolist()) // tokens)
    depth = next((depth for depth in _DEPTHS if depth >= wanted), _DEPTHS[-1])
    memory = span(x if min(x.strides) >= 0 else aligned_copy(x), 1, width)
    (apart, step, stride), window = memory.strides, len(memory.first)
    size = result_bucket(tokens, width * x.itemsize, FINE if x.nbytes >= LARGE else OCTAVES, 16)
    size += size % 2
    # The tokens lie in the middle of their bucket, so that each window has about half of them.
    lead = (size - tokens) // 2 & -(ALIGNMENT // math.gcd(ALIGNMENT, width * x.itemsize))
    spans = np.zeros((3, size), np.int32)
    starts, totals, heads = spans
    origins = memory.origin + apart * np.arange(len(counts))[:, None]
    starts[lead : lead + tokens] = (origins + (counts.cumsum(1) - counts) * step).ravel()
    totals[lead : lead + tokens] = counts.ravel()
    np.minimum(totals, depth, out=heads)
    if window < memory.size:
        half, reach = size // 2, (width - 1) * stride
        heads[:half] *= starts[:half] + (heads[:half] - 1) * step + reach < window
        heads[half:] *= starts[half:] >= memory.size - window
    chunks, rounds = _further_chunks(spans, step, max(window // (128 * width), 16))
    sizes = np.array((memory.size, step, stride, rounds), np.int32)
    if dividends is not None:
        given, dividends = dividends, aligned_empty((size, width), x.dtype)
        dividends[lead : lead + tokens] = given
    call = Call(
        kernels.segment_sum,
        (sizes, memory.first, memory.last, spans, chunks, ignore, dividends),
        (kernels.Frames(width, x.dtype, depth, is_dense=width == 1 or stride == 1), mean),
        tuning=Tuning(reads=memory.first.nbytes, library=False),
    )
    return run_on_cpu(call)[0][lead : lead + tokens]


def _further_chunks(spans: np.ndarray, step: int, each: int) -> tuple[np.ndarray | None, int]:
    """What the tokens' heads leave over, as chunks in rounds of `each`; and how many rounds."""
    starts, totals, heads = spans
    (unfinished,) = (totals > heads).nonzero()
    if not len(unfinished):
        return None, 0
    counts = -((heads - totals)[unfinished] // kernels.FURTHER)
    tokens = unfinished.repeat(counts)
    turns = np.arange(len(tokens)) - (counts.cumsum() - counts).repeat(counts)
    done, rounds = heads[tokens] + turns * kernels.FURTHER, -(-len(tokens) // each)
    chunks = np.zeros((3, bucket(rounds, OCTAVES, 64) * each), np.int32)
    chunks[:, : len(tokens)] = starts[tokens] + done * step, totals[tokens] - done, tokens
    return chunks.reshape(3, -1, each), rounds
