"""Frames to tokens on the host: plans the tables of `_kernels.row_sums`, and runs those kernels."""

from collections.abc import Sequence

import numpy as np

from interop._extend import (
    ALIGNMENT,
    Tuning,
    address_of,
    aligned_copy,
    aligned_empty,
    array_at,
    program_for,
    run_on_cpu,
)
from xops._durations import row_sums as kernels
from xops._durations.runs import Runs
from xops._durations.sizes import COARSE, OCTAVES, bucket, result_bucket, windows
from xops._kernels import is_narrow_float

# A scatter keeps to one thread, and copies input that is unaligned or must be widened. On 70 MB of
# aligned float32, pieces take 6 ms against its 9.7 on an Ice Lake, but 7.7 against 5.8 on an EPYC.
# They cost a millisecond of planning and three times the compile, which small batches and rows of
# few bytes do not repay.
_PIECES_FROM = 16 << 20
_NARROWEST_ROW = 256
# On durations of 1 to 19, first pieces of 8, 12 and 24 frames took 5 to 12% longer.
_DEEPEST = 16
_FUSED = Tuning(library=False)
_INT32 = np.dtype(np.int32)


def _suits_pieces(x: np.ndarray, runs: Runs) -> bool:
    return x.nbytes >= max(_PIECES_FROM, runs.frames * _NARROWEST_ROW) and x.size < 1 << 30


def add_up(
    x: np.ndarray, runs: Runs, ignore: np.ndarray | None, mean: bool, shape: Sequence[int]
) -> np.ndarray:
    """For frames that follow the batch axes."""
    if ignore is None and _suits_pieces(x, runs):
        return _by_pieces(x, runs, mean, shape, across=False)
    return _by_scatter(x, runs, ignore, mean, shape)


def add_up_across(x: np.ndarray, runs: Runs, axis: int, mean: bool) -> np.ndarray | None:
    """For frames on any later `axis`, if it is the last and the batch is large. Otherwise None."""
    if axis != x.ndim - 1 or not _suits_pieces(x, runs):
        return None
    sums = _by_pieces(x, runs, mean, (runs.rows, runs.tokens, x.size // runs.frames), across=True)
    return aligned_copy(sums.swapaxes(1, 2)).reshape(*x.shape[:-1], runs.tokens)


def _by_scatter(
    x: np.ndarray, runs: Runs, ignore: np.ndarray | None, mean: bool, shape: Sequence[int]
) -> np.ndarray:
    first, last = windows(x, runs.frames, COARSE)
    window, size = len(first), result_bucket(runs.counts.size, first[0].nbytes, OCTAVES, 16)
    tokens = runs.per_frame(runs.labels(), 2 * window).reshape(2, window)
    # The last window ends with the last frame. What it shares with the first is added once.
    tokens[1] = np.roll(tokens[1], 2 * window - runs.frames)
    counts = None
    if mean and ignore is None:
        counts = np.zeros(size, np.int32)
        counts[: runs.counts.size] = runs.counts.ravel()
    arrays = (first, last, tokens, counts, ignore)
    return run_on_cpu(kernels.by_scatter, arrays, (size, mean), shape)[0]


def _in_place(window: np.ndarray) -> tuple[np.ndarray, int]:
    """A flat window that XLA can share, and where in it the rows begin.

    An unaligned one takes in the whole of the cache lines at its ends, and no more.
    """
    flat, size = window.reshape(-1), window.itemsize
    lead = address_of(flat) % ALIGNMENT
    if not lead or lead % size or flat.nbytes % ALIGNMENT:
        return flat, 0
    shape = (flat.size + ALIGNMENT // size,)
    return array_at(address_of(flat) - lead, shape, flat.dtype, flat), lead // size


def _further_pieces(spans: np.ndarray, depth: int, step: int) -> np.ndarray:
    """The starts, the frames that remain, and the tokens of all pieces but the first."""
    counts = np.maximum(-((depth - spans[1]) // kernels.FURTHER), 0)
    tokens = np.arange(len(counts)).repeat(counts)
    turns = np.arange(len(tokens)) - (counts.cumsum() - counts)[tokens]
    done = depth + turns * kernels.FURTHER
    return np.stack([spans[0, tokens] + done * step, spans[1, tokens] - done, tokens])


def _by_pieces(
    x: np.ndarray, runs: Runs, mean: bool, shape: Sequence[int], across: bool
) -> np.ndarray:
    # XLA would convert the whole of a window of narrow floats.
    bits = x.view(f"u{x.itemsize}") if is_narrow_float(x.dtype) else x
    # Across, a piece may cross from one row into the next, and must still lie in one window.
    # One shared row is enough, since the narrowest has as many elements as the deepest piece.
    first, last = windows(bits, runs.frames, shared=across)
    (window, width), counts = first.shape, runs.counts
    size = bucket(counts.size, COARSE)
    # About twice the mean duration, judged from the size classes so as to add no programs.
    depth = min(3 * window // size + 1, _DEEPEST)
    depth, step = (bucket(depth, OCTAVES), 1) if across else (depth, width)
    examples = np.arange(runs.rows)[:, None] * (runs.length * width)
    spans = np.zeros((2, size), np.int32)
    spans[:, : counts.size] = (
        (examples + (counts.cumsum(1) - counts) * step).ravel(),
        counts.ravel(),
    )

    # A round is a small share of the batch, since the last one is filled up with empty pieces.
    further, each = _further_pieces(spans, depth, step), max(window // 128, 1)
    count = further.shape[1]
    # Room for the most that there could be, of which only the rounds that run are touched.
    pieces = aligned_empty((3, (2 * window // kernels.FURTHER + size) // each + 1, each), _INT32)
    pieces[:, count // each] = 0
    pieces.reshape(3, -1)[:, :count] = further

    layout = (first.size, x.size - first.size)
    (first, first_lead), (last, last_lead) = _in_place(first), _in_place(last)
    facts = [first_lead, last_lead, *layout, runs.length, -(-count // each)]
    arrays = (first, last, np.array(facts, np.int32), spans, pieces)
    static = (kernels.Rows(width, x.dtype, depth, across), mean)
    return program_for(kernels.by_pieces, arrays, static, tuning=_FUSED)(arrays, shape)[0]
