"""The search on scores of any layout, whose true sizes are arguments and not shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from xops._durations.memory_kernels import Memory, from_bits
from xops._durations.search_kernels import (
    BLOCK,
    FINE,
    Frames,
    Lengths,
    blocks_for,
    frame_at,
    index,
    read_lengths,
    row_status,
    search_lanes,
)
from xops._durations.segment_sum import frame_tokens
from xops._kernels import take, vector


class _Found(NamedTuple):
    counts: Int[Array, " lanes"]
    starts: Int[Array, " rows"]
    """The lane of each row's first token."""
    status: Int[Array, " rows"]


def _search_packed(
    memory: Memory,
    dtype: jnp.dtype,
    origins: Int[Array, " rows"],
    strides: Sequence[Array],
    lengths: Lengths,
    lanes: int,
    run: int,
    read: Callable[[Array, Array], Frames],
    capacity: int,
    blocks: Any,
) -> _Found:
    """For rows of scores at `origins` in `memory`, whose real tokens lie end to end in the lanes.

    Lanes come in runs of `run`. A row ends where a run ends, and the 1 to `run` spare lanes before
    it are its wall. `read(places, i)` gets the place in frame 0 of each run.
    """
    runs = jnp.where(lengths.tokens > 0, lengths.tokens // run + 1, 0)
    run_ends = jnp.cumsum(runs, dtype=jnp.int32)
    row, starts = frame_tokens(run_ends, lanes // run), run_ends * run - lengths.tokens
    token = lax.iota(jnp.int32, lanes).reshape(-1, run) - take(starts, row)[:, None]
    is_real = (token >= 0) & (row < len(runs))[:, None]
    lane_frames = jnp.where(is_real, take(lengths.frames, row)[:, None], 0).ravel()
    places, ends = take(origins, row)[:, None] + token * strides[1], run_ends * run - 1
    # At frame 0 alone, a run with its wall may begin before the memory.
    first = from_bits(memory.at(places), dtype).ravel()
    counts, best = search_lanes(
        functools.partial(read, places[:, 0]),
        first,
        token.ravel(),
        lane_frames,
        ends,
        lengths.frames,
        capacity,
        blocks,
    )
    is_bad = ~(best < jnp.inf).reshape(-1, run).all(1)
    bad_runs = jnp.zeros_like(runs).at[row].add(is_bad.astype(runs.dtype), mode="drop")
    return _Found(counts, starts, row_status(lengths, bad_runs > 0, take(best, ends)))


class Buckets(NamedTuple):
    rows: int
    lanes: int
    blocks: int


def search_in_buckets(
    sizes: Int[Array, "10"],
    first: Array,
    last: Array,
    token_lengths: Array,
    last_token_lengths: Array | None,
    frame_lengths: Array,
    last_frame_lengths: Array | None,
    dtype: jnp.dtype,
    buckets: Buckets,
    with_status: bool,
) -> tuple[Array, ...]:
    """`search` on `(B, L, T)` scores in any layout, whose sizes are arguments and not shapes."""
    examples, length, width, size, origin, step, *strides, token_count, frame_count = sizes
    memory, row = Memory(first, last, size), lax.iota(jnp.int32, buckets.rows)
    given = (
        vector(token_lengths, last_token_lengths, token_count, buckets.rows),
        vector(frame_lengths, last_frame_lengths, frame_count, buckets.rows),
    )
    tokens, frames = (jnp.where(row < examples, x, 0) for x in given)
    lengths = read_lengths(tokens, frames, width, length)

    def read(places: Array, i: Array) -> Frames:
        return lambda k: from_bits(memory.at(places + frame_at(i, k) * strides[0]), dtype)

    found = _search_packed(
        memory,
        dtype,
        origin + row * step,
        strides,
        lengths,
        buckets.lanes,
        1,
        read,
        buckets.blocks,
        buckets.blocks,
    )
    row, token = jnp.divmod(lax.iota(jnp.int32, buckets.lanes), width)
    is_real = token < take(jnp.where(found.status == FINE, lengths.tokens, 0), row)
    durations = jnp.where(is_real, take(found.counts, take(found.starts, row) + token), 0)
    return (durations.astype(jnp.int64), found.status)[: 1 + with_status]


def search_group(
    sizes: Int[Array, "5"],
    first: Array,
    last: Array,
    rows: Int[Array, "3 rows"],
    dtype: jnp.dtype,
    lanes: int,
    run: int,
    capacity: int,
) -> _Found:
    """For the CPU: a few `rows`, as origins and both lengths, and only as far as the longest."""
    length, width, size, *strides = sizes
    memory, lengths = Memory(first, last, size), read_lengths(rows[1], rows[2], width, length)

    def read(places: Array, i: Array) -> Frames:
        starts = places + frame_at(i, lax.iota(jnp.int32, BLOCK))[:, None] * strides[0]
        block = memory.at(starts) if run == 1 else memory.runs(starts, run)
        return lambda k: from_bits(index(block, k), dtype).ravel()

    blocks = blocks_for(lengths.frames.max())
    return _search_packed(
        memory, dtype, rows[0], strides, lengths, lanes, run, read, capacity, blocks
    )
