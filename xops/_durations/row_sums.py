"""Each token's sum or mean over a flattened batch, whose frames come as two windows of rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._durations.kernels import average, counted
from xops._kernels import take_runs, widened


def by_scatter(
    first: Array,
    last: Array,
    tokens: Array,
    counts: Array | None,
    ignore: Array | None,
    size: int,
    mean: bool,
) -> tuple[Array]:
    """Adds row `i` of window `w` to row `tokens[w, i]` of the result, unless that is negative."""

    def scatter(windows: list[Array]) -> Array:
        total = jnp.zeros((size, first.shape[1]), windows[0].dtype)
        for targets, window in zip(tokens, windows, strict=True):
            total = total.at[targets].add(window, mode="drop", wrap_negative_indices=False)
        return total

    windows = [widened(first), widened(last)]
    if ignore is not None:
        kept = [counted(window, ignore) for window in (first, last)]
        windows = [jnp.where(k, window, 0) for k, window in zip(kept, windows, strict=True)]
        counts = scatter([k.astype(jnp.int32) for k in kept])
    total = scatter(windows)
    if mean and counts is not None:
        total = average(total, counts.reshape(size, -1))
    return (total.astype(first.dtype),)


FURTHER = 4
"""The frames in each piece of a token after its first."""


class Rows(NamedTuple):
    width: int
    dtype: jnp.dtype
    depth: int
    """The frames in a token's first piece."""
    across: bool
    """Whether the frames are the last axis, so that a frame's elements lie a row's length apart."""


class _Windows(NamedTuple):
    """Two flat windows of `size` elements, which start after their leads. They may hold bits."""

    first: Array
    last: Array
    first_lead: Array
    last_lead: Array
    size: Array
    last_start: Array
    """Where the last window starts in the whole."""

    def read(self, starts: Array, count: int, dtype: jnp.dtype) -> Array:
        """`count` elements from each of `starts`. One of the windows must hold them all."""
        early = take_runs(self.first, self.first_lead + starts, count)
        late = take_runs(self.last, self.last_lead + starts - self.last_start, count)
        is_early = (starts + count <= self.size)[..., None]
        return widened(jnp.where(is_early, early, late).view(dtype))


def _add_rows(windows: _Windows, starts: Array, lengths: Array, depth: int, rows: Rows) -> Array:
    @jax.jit
    def layer(i: int) -> Array:
        # Past its end a piece reads its last frame again, which is in cache.
        frames = starts + jnp.minimum(lengths - 1, i) * rows.width
        return jnp.where(lengths[:, None] > i, windows.read(frames, rows.width, rows.dtype), 0)

    return functools.reduce(lax.add, map(layer, range(depth)))


def _add_across(
    windows: _Windows, starts: Array, lengths: Array, depth: int, rows: Rows, stride: Array
) -> Array:
    wanted = starts[:, None] + lax.iota(jnp.int32, rows.width) * stride
    # At the very end a run starts early, so that it fits.
    found = jnp.minimum(wanted, windows.last_start + windows.size - depth)
    places = lax.iota(jnp.int32, depth) - (wanted - found)[..., None]
    inside = (places >= 0) & (places < lengths[:, None, None])
    values = windows.read(found, depth, rows.dtype)
    return jnp.where(inside, values, 0).sum(-1, values.dtype)


def by_pieces(
    first: Array, last: Array, facts: Array, spans: Array, pieces: Array, rows: Rows, mean: bool
) -> tuple[Array]:
    """Gathers each token's frames, on all threads, into a row of its own.

    `spans` holds where each token starts, and its duration. What its first piece leaves over is
    in `pieces`, in rounds, each as starts, lengths and tokens.
    """
    *layout, length, rounds = facts
    windows = _Windows(first, last, *layout)
    total = functools.partial(_add_across, stride=length) if rows.across else _add_rows

    def add_round(turn: Array, sums: Array) -> Array:
        starts, lengths, tokens = pieces[:, turn]
        return sums.at[tokens].add(total(windows, starts, lengths, FURTHER, rows), mode="clip")

    starts, counts = spans
    sums = total(windows, starts, counts, rows.depth, rows)
    sums = lax.fori_loop(jnp.int32(0), rounds, add_round, sums)
    return ((average(sums, counts[:, None]) if mean else sums).astype(rows.dtype),)
