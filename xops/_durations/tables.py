"""Plans the index tables of `_kernels.rows` on the host, and runs those kernels.

In XLA on the CPU, the table for an (8, 50) batch alone takes as long as the whole call here.
"""

import math
from collections.abc import Sequence

import numpy as np

from interop._cache import bounded
from interop._host import run_on_host
from interop._memory import aligned_copy
from xops._durations.padding import COARSE, OCTAVES, size_class
from xops._kernels import rows as kernels

# Tables are int32, and a size class may be twice its size.
MOST_ROWS = 1 << 29
_MOST_CACHED_TOKENS = 1 << 14
_WORDS: dict[int, np.dtype] = {0: np.dtype(np.uint32), 2: np.dtype(np.uint16)}
_BYTE: np.dtype = np.dtype(np.uint8)


def cut(counts: np.ndarray, length: int) -> np.ndarray:
    """Durations that end at frame `length`."""
    return np.diff(np.minimum(counts.cumsum(-1), length), prepend=0)


class Runs:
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
            counts, totals = cut(counts, self.length), np.minimum(totals, self.length)
        self.counts, self.lengths = counts, totals
        self.frames = self.rows * self.length
        self._runs = np.empty((self.rows, self.tokens + 1), np.intp)
        self._runs[:, :-1] = counts
        self._runs[:, -1] = self.length - totals

    def per_frame(self, labels: np.ndarray, size: int) -> np.ndarray:
        """Each frame's run's label, and then the last padding's up to `size`."""
        runs = self._runs.ravel()
        spare = size - self.frames
        runs[-1] += spare
        table = labels.repeat(runs)
        runs[-1] -= spare
        return table

    def labels(self, window: int = 0) -> np.ndarray:
        """Each run's token, or -1 for padding. Given a `window`, its slot in two such windows."""
        small = self.rows * self.tokens <= _MOST_CACHED_TOKENS
        return (_cached_labels if small else _labels)(self.rows, self.tokens, window)


def _with_padding(values: np.ndarray, padding: int) -> np.ndarray:
    labels = np.full((len(values), values.shape[1] + 1), padding, np.int32)
    labels[:, :-1] = values
    return labels.ravel()


def _labels(rows: int, tokens: int, window: int) -> np.ndarray:
    slots = np.arange(rows * tokens, dtype=np.int32)
    if window:
        slots[window:] += 2 * window - len(slots)
    return _with_padding(slots.reshape(rows, tokens), -1)


_cached_labels = bounded(256)(_labels)


def _windows(
    x: np.ndarray, rows: int, steps: tuple[int, ...] = OCTAVES
) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last rows of `x`: half of them each, rounded up to a size class."""
    flat = (x if x.flags.c_contiguous else aligned_copy(x)).reshape(rows, -1)
    size = size_class((rows + 1) // 2, steps)
    return flat[:size], flat[-size:]


def repeat(x: np.ndarray, runs: Runs, pad: np.ndarray | None, shape: Sequence[int]) -> np.ndarray:
    """Tokens to frames. The data moves as plain words, so one program serves every dtype."""
    first, last = _windows(x, runs.rows * runs.tokens)
    word = _WORDS.get(first.shape[1] * x.itemsize % 4, _BYTE)
    fill = None if pad is None else np.full(first.shape[1], pad).view(word)
    slots = runs.per_frame(runs.labels(len(first)), size_class(runs.frames, least=64))
    arrays = (first.view(word), last.view(word), slots, fill)
    return run_on_host(kernels.gather, arrays, (), shape, x.dtype)[0]


def spread(x: np.ndarray, runs: Runs, shape: Sequence[int]) -> np.ndarray:
    """Tokens to frames, each divided by its duration."""
    first, last = _windows(x, runs.rows * runs.tokens)
    size = size_class(runs.frames, least=64)
    slots = runs.per_frame(runs.labels(len(first)), size)
    counts = runs.per_frame(_with_padding(runs.counts, 1), size)
    return run_on_host(kernels.spread, (first, last, slots, counts), (), shape)[0]


def add_up(
    x: np.ndarray, runs: Runs, ignore: np.ndarray | None, mean: bool, shape: Sequence[int]
) -> np.ndarray:
    """Frames to tokens."""
    first, last = _windows(x, runs.frames, COARSE)
    window, size = len(first), size_class(runs.counts.size, OCTAVES, least=16)
    tokens = runs.per_frame(runs.labels(), 2 * window).reshape(2, window)
    # The last window ends with the last frame. What it shares with the first is added once.
    surplus = runs.frames - window
    tokens[1] = np.roll(tokens[1], window - surplus)
    counts = None
    if mean and ignore is None:
        counts = np.zeros(size, np.int32)
        counts[: runs.counts.size] = runs.counts.ravel()
    arrays = (first, last, tokens, counts, ignore)
    return run_on_host(kernels.add_up, arrays, (size, mean), shape)[0]


def one_hot(runs: Runs, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """Each frame's token as a row of zeros with a one."""
    columns = np.arange(runs.tokens, dtype=np.int32)[None].repeat(runs.rows, 0)
    tokens = runs.per_frame(_with_padding(columns, -1), size_class(runs.frames, OCTAVES, least=256))
    static = (size_class(math.prod(shape), COARSE, least=4096), dtype)
    return run_on_host(kernels.one_hot, (tokens, np.array(runs.tokens, np.int32)), static, shape)[0]
