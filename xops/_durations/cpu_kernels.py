"""Kernels for `cpu`, whose index tables the host has made."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from xops._durations import gaussian_kernels
from xops._durations.kernels import average, counted
from xops._durations.memory_kernels import Memory, from_bits
from xops._kernels import Rows, take, take_runs, widened


def gather(
    first: Array,
    last: Array,
    slots: Int[Array, "*shape"],
    pad: Array | None,
    shares: Int[Array, "*shape"] | None = None,
) -> tuple[Array]:
    """Row `slots[i]` of the two windows laid end to end, or `pad` where that is negative.

    For the gradient of a mean, each row is divided by `shares[i]`.
    """
    rows = Rows(first, last, 2 * len(first)).take(slots)
    if shares is not None:
        rows = average(widened(rows), shares[..., None]).astype(rows.dtype)
    return (
        jnp.where(slots[..., None] < 0, jnp.zeros((), rows.dtype) if pad is None else pad, rows),
    )


def gather_across(
    first: Array,
    last: Array,
    shared: Array,
    chunks: Array,
    tokens: Array,
    shares: Array | None,
    pad: Array | None,
    series: int,
) -> tuple[Array]:
    """`gather` where each example holds several `series` of tokens, as in `(B, C, T)`.

    The result is cut into chunks of that many rows, which takes no account of its length. Chunk
    `i` reads its tokens from `chunks[0, i]` on, and counts them from row `chunks[1, i]`. The
    windows have `shared` rows in common.
    """
    rows = take_runs(tokens, chunks[0], series) + chunks[1][:, None]
    shares = None if shares is None else take_runs(shares, chunks[0], series)
    return gather(first, last, jnp.where(rows < len(first), rows, rows + shared), pad, shares)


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


FURTHER = 8
"""The frames in each chunk of a token after its head."""


_Sums = tuple[Array, Array | None]
"""Totals, and for a mean with `ignore`, how many values are in each."""


class Frames(NamedTuple):
    width: int
    dtype: jnp.dtype
    depth: int
    """The most frames in a token's head."""
    is_dense: bool
    """Whether a frame's elements are neighbours, which they are not in `(B, C, L)`."""


def segment_sum(
    sizes: Int[Array, "4"],
    first: Array,
    last: Array,
    spans: Int[Array, "3 tokens"],
    chunks: Int[Array, "3 rounds each"] | None,
    ignore: Array | None,
    dividends: Array | None,
    layout: Frames,
    mean: bool,
) -> tuple[Array]:
    """Adds up each token's frames into a row of its own.

    `spans` holds where each token starts, its duration, and how many frames are in its head. The
    first half of the heads lie in the first window, and the others in the last, so each is read
    once. The other frames are in `chunks`, as starts, the frames that remain, and tokens.
    """
    (size, step, stride, rounds), (starts, durations, heads) = sizes, spans
    memory, half = Memory(first, last, size), len(starts) // 2

    def add_up(source: Array | Memory, starts: Array, counts: Array, depth: int) -> _Sums:
        @jax.jit
        def term(i: int) -> _Sums:
            # Past its end a chunk reads its last frame again, which is in cache.
            frames = _read(source, starts + jnp.clip(counts - 1, 0, i) * step, stride, layout)
            kept = counts[:, None] > i
            if ignore is None:
                return jnp.where(kept, frames, 0), None
            kept &= counted(frames, widened(ignore))
            return jnp.where(kept, frames, 0), kept.astype(jnp.int32) if mean else None

        return functools.reduce(functools.partial(jax.tree.map, lax.add), map(term, range(depth)))

    def add_round(turn: Array, sums: _Sums) -> _Sums:
        starts, counts, tokens = chunks[:, turn]  # type: ignore[index]
        more = add_up(memory, starts, counts, FURTHER)
        return jax.tree.map(lambda sum, term: sum.at[tokens].add(term, mode="clip"), sums, more)

    early = add_up(first, starts[:half], heads[:half], layout.depth)
    late = add_up(last, starts[half:] - memory.last_start, heads[half:], layout.depth)
    sums = jax.tree.map(lambda *halves: jnp.concatenate(halves), early, late)
    if chunks is not None:
        sums = lax.fori_loop(jnp.int32(0), rounds, add_round, sums)
    total = sums[0] if dividends is None else widened(dividends)
    count = durations[:, None] if sums[1] is None else sums[1]
    return ((average(total, count) if mean else total).astype(layout.dtype),)


def _read(source: Array | Memory, starts: Array, stride: Array, layout: Frames) -> Array:
    """The frames at `starts`, in one window or in either."""
    if layout.is_dense:
        runs = source.runs if isinstance(source, Memory) else functools.partial(take_runs, source)
        return widened(from_bits(runs(starts, layout.width), layout.dtype))
    at = source.at if isinstance(source, Memory) else functools.partial(take, source)
    places = starts[:, None] + lax.iota(jnp.int32, layout.width) * stride
    return widened(from_bits(at(places), layout.dtype))
