"""Each token's sum or mean over a flattened batch, whose frames come as two windows of rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._kernels.common import widened
from xops._kernels.durations import average, counted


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


def by_pieces(
    first: Array, last: Array, facts: Array, spans: Array, pieces: Array, rows: Rows, mean: bool
) -> tuple[Array]:
    """Gathers each token's frames, on all threads. The windows are flat, and may hold bare bits.

    `spans` holds each token's first frame and duration. What its first piece leaves over is in
    `pieces`, in rounds, each as first frames, lengths and tokens.
    """
    first_lead, last_lead, size, last_start, rounds = facts

    def read(window: Array, offsets: Array) -> Array:
        row = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return jax.vmap(lambda at: row(window, at, rows.width))(offsets)

    @jax.jit
    def layer(starts: Array, lengths: Array, i: int) -> Array:
        # Past its end a piece reads its last frame again, which is in cache.
        frames = starts + jnp.minimum(lengths - 1, i)
        early = read(first, first_lead + jnp.minimum(frames, size) * rows.width)
        late = read(last, last_lead + (frames - last_start) * rows.width)
        values = jnp.where(frames[:, None] < size, early, late).view(rows.dtype)
        return jnp.where(lengths[:, None] > i, widened(values), 0)

    def total(starts: Array, lengths: Array, depth: int) -> Array:
        return functools.reduce(lax.add, (layer(starts, lengths, i) for i in range(depth)))

    def add_round(turn: Array, sums: Array) -> Array:
        starts, lengths, tokens = pieces[:, turn]
        return sums.at[tokens].add(total(starts, lengths, FURTHER), mode="clip")

    starts, counts = spans
    sums = lax.fori_loop(jnp.int32(0), rounds, add_round, total(starts, counts, rows.depth))
    return ((average(sums, counts[:, None]) if mean else sums).astype(rows.dtype),)
