"""Durations as index tables, made on the host.

In XLA on the CPU, the table for an (8, 50) batch alone takes as long as the whole call here.
"""

import numpy as np

from interop._extend import bounded

# Tables are int32, and a size class may be twice its size.
MOST_ROWS = 1 << 29
_MOST_CACHED_TOKENS = 1 << 14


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
        runs[-1] = size - self.frames + self.length - self.lengths.item(-1)
        return labels.repeat(runs)

    def columns(self, padding: int) -> np.ndarray:
        """Each run's token, counted within its own row."""
        return with_padding(np.broadcast_to(np.arange(self.tokens), self.counts.shape), padding)

    def labels(self, window: int = 0) -> np.ndarray:
        """Each run's token, or -1 for padding. Given a `window`, its slot in two such windows."""
        small = self.rows * self.tokens <= _MOST_CACHED_TOKENS
        return (_cached_labels if small else _labels)(self.rows, self.tokens, window)


def with_padding(values: np.ndarray, padding: int) -> np.ndarray:
    labels = np.full((len(values), values.shape[1] + 1), padding, np.int32)
    labels[:, :-1] = values
    return labels.ravel()


def _labels(rows: int, tokens: int, window: int) -> np.ndarray:
    slots = np.arange(rows * tokens, dtype=np.int32)
    if window:
        slots[window:] += 2 * window - len(slots)
    return with_padding(slots.reshape(rows, tokens), -1)


_cached_labels = bounded(256)(_labels)
