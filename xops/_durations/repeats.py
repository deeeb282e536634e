"""Tokens to frames on the host: plans the tables of `_kernels.rows`, and runs those kernels."""

import math
from collections.abc import Sequence

import numpy as np

from interop._extend import run_on_cpu
from xops._durations import rows as kernels
from xops._durations.runs import MOST_ROWS, Runs, with_padding
from xops._durations.sizes import COARSE, FINE, OCTAVES, bucket, result_bucket, windows

# By what a row's bytes leave over when divided by 4.
_WORDS: dict[int, np.dtype] = {0: np.dtype(np.uint32), 2: np.dtype(np.uint16)}
_BYTE: np.dtype = np.dtype(np.uint8)


def _as_words(
    x: np.ndarray, rows: int, pad: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The windows and a row of padding as plain words, so that one program serves every dtype."""
    first, last = windows(x, rows)
    word = _WORDS.get(first.shape[1] * x.itemsize % 4, _BYTE)
    fill = None if pad is None else np.full(first.shape[1], pad).view(word)
    return first.view(word), last.view(word), fill


def repeat(x: np.ndarray, runs: Runs, pad: np.ndarray | None, shape: Sequence[int]) -> np.ndarray:
    """Tokens to frames."""
    rows = runs.rows * runs.tokens
    first, last, fill = _as_words(x, rows, pad)
    size = result_bucket(runs.frames, x.nbytes // rows, FINE, 64)
    slots = runs.per_frame(runs.labels(len(first)), size)
    return run_on_cpu(kernels.gather, (first, last, slots, fill), (), shape, x.dtype)[0]


def repeat_across(
    x: np.ndarray, runs: Runs, series: int, pad: np.ndarray | None, shape: Sequence[int]
) -> np.ndarray:
    """Tokens to frames, where other axes, of `series` entries in all, come before the tokens'."""
    batch, length, rows = runs.rows, runs.length, runs.rows * series * runs.tokens
    first, last, fill = _as_words(x, rows, pad)
    size = result_bucket(runs.frames, x.nbytes // rows * series, FINE, 64)

    # A piece may run on into the next series, so each example's tokens go on past its length.
    # Padding is so far below 0 that no offset lifts it to a row.
    own = runs.per_frame(runs.columns(-2 * MOST_ROWS), runs.frames).reshape(batch, length)
    laps, frames = np.divmod(np.arange(length + series, dtype=np.int32), length)
    tokens = np.zeros(size + bucket(batch * series, OCTAVES), np.int32)
    tokens[: batch * len(frames)] = (own[:, frames] + laps * runs.tokens).ravel()

    first_series, first_frames = np.divmod(np.arange(length, dtype=np.int32) * series, length)
    examples = np.arange(batch, dtype=np.int32)[:, None]
    pieces = np.zeros((2, size), np.int32)
    pieces[0, : runs.frames] = (examples * (length + series) + first_frames).ravel()
    pieces[1, : runs.frames] = ((examples * series + first_series) * runs.tokens).ravel()
    arrays = (first, last, np.array(2 * len(first) - rows, np.int32), pieces, tokens, fill)
    return run_on_cpu(kernels.gather_across, arrays, (series,), shape, x.dtype)[0]


def spread(x: np.ndarray, runs: Runs, shape: Sequence[int]) -> np.ndarray:
    """Tokens to frames, each divided by its duration."""
    first, last = windows(x, runs.rows * runs.tokens)
    size = result_bucket(runs.frames, first[0].nbytes, FINE, 64)
    slots = runs.per_frame(runs.labels(len(first)), size)
    counts = runs.per_frame(with_padding(runs.counts, 1), size)
    return run_on_cpu(kernels.spread, (first, last, slots, counts), (), shape)[0]


def one_hot(runs: Runs, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """Each frame's token as a row of zeros with a one."""
    tokens = runs.per_frame(runs.columns(-1), bucket(runs.frames, OCTAVES, least=256))
    narrowest = min(1 << (runs.tokens.bit_length() - 1), 128)
    piece = kernels.piece_of(narrowest)
    pieces = result_bucket(-(-math.prod(shape) // piece), piece * dtype.itemsize, COARSE, 256)
    arrays = (tokens, np.array(runs.tokens, np.int32))
    return run_on_cpu(kernels.one_hot, arrays, (pieces, narrowest, dtype), shape)[0]
