"""Kernels for `cpu`, whose index tables the host has made."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from xops._durations import gaussian_kernels
from xops._durations.kernels import average
from xops._kernels import Rows, take_runs, widened


def gather(
    first: Array, last: Array, slots: Int[Array, "*shape"], pad: Array | None
) -> tuple[Array]:
    """Row `slots[i]` of the two windows laid end to end, or `pad` where that is negative."""
    rows = Rows(first, last, 2 * len(first)).take(slots)
    return (
        jnp.where(slots[..., None] < 0, jnp.zeros((), rows.dtype) if pad is None else pad, rows),
    )


def gather_across(
    first: Array,
    last: Array,
    shared: Array,
    chunks: Array,
    tokens: Array,
    pad: Array | None,
    series: int,
) -> tuple[Array]:
    """`gather` where each example holds several `series` of tokens, as in `(B, C, T)`.

    The result is cut into chunks of that many rows, which takes no account of its length. Chunk
    `i` reads its tokens from `chunks[0, i]` on, and counts them from row `chunks[1, i]`. The
    windows have `shared` rows in common.
    """
    rows = take_runs(tokens, chunks[0], series) + chunks[1][:, None]
    return gather(first, last, jnp.where(rows < len(first), rows, rows + shared), pad)


def ones_at(places: Int[Array, " n"], size: int, dtype: jnp.dtype) -> tuple[Array]:
    return (jnp.zeros(size, dtype).at[places].set(jnp.ones((), dtype), mode="drop"),)


def gaussian_in_turn(
    encodings: Array,
    durations: Array,
    delta: Array,
    mask: Array | None,
    sizes: Int[Array, "2"],
    length: int,
    rows: int,
) -> tuple[Array]:
    """As `expand_in_chunks`. Each example's surplus frames are overwritten by the next."""

    def write(i: Array, table: Array) -> Array:
        own_mask = None if mask is None else mask[i]
        (frames,) = gaussian_kernels.expand(encodings[i], durations[i], delta, own_mask, length, 0)
        return lax.dynamic_update_slice_in_dim(table, frames, i * sizes[1], 0)

    table = jnp.zeros((rows, *encodings.shape[2:]), encodings.dtype)
    return (lax.fori_loop(jnp.int32(0), sizes[0], write, table),)


FURTHER = 4
"""The frames in each chunk of a token after its first."""


class Frames(NamedTuple):
    width: int
    dtype: jnp.dtype
    depth: int
    """The frames in a token's first chunk."""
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


def _sum_rows(
    windows: _Windows, starts: Array, lengths: Array, depth: int, layout: Frames
) -> Array:
    @jax.jit
    def layer(i: int) -> Array:
        # Past its end a chunk reads its last frame again, which is in cache.
        frames = starts + jnp.minimum(lengths - 1, i) * layout.width
        return jnp.where(lengths[:, None] > i, windows.read(frames, layout.width, layout.dtype), 0)

    return functools.reduce(lax.add, map(layer, range(depth)))


def _sum_across(
    windows: _Windows, starts: Array, lengths: Array, depth: int, layout: Frames, stride: Array
) -> Array:
    wanted = starts[:, None] + lax.iota(jnp.int32, layout.width) * stride
    # At the very end a run starts early, so that it fits.
    found = jnp.minimum(wanted, windows.last_start + windows.size - depth)
    places = lax.iota(jnp.int32, depth) - (wanted - found)[..., None]
    inside = (places >= 0) & (places < lengths[:, None, None])
    values = windows.read(found, depth, layout.dtype)
    return jnp.where(inside, values, 0).sum(-1, values.dtype)


def segment_sum(
    first: Array, last: Array, facts: Array, spans: Array, chunks: Array, layout: Frames, mean: bool
) -> tuple[Array]:
    """Gathers each token's frames, on all threads, into a row of its own.

    `spans` holds where each token starts, and its duration. What its first chunk leaves over is
    in `chunks`, in rounds, each as starts, lengths and tokens.
    """
    *places, length, rounds = facts
    windows = _Windows(first, last, *places)
    total = functools.partial(_sum_across, stride=length) if layout.across else _sum_rows

    def add_round(turn: Array, sums: Array) -> Array:
        starts, lengths, tokens = chunks[:, turn]
        return sums.at[tokens].add(total(windows, starts, lengths, FURTHER, layout), mode="clip")

    starts, counts = spans
    sums = total(windows, starts, counts, layout.depth, layout)
    sums = lax.fori_loop(jnp.int32(0), rounds, add_round, sums)
    return ((average(sums, counts[:, None]) if mean else sums).astype(layout.dtype),)
