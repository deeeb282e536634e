"""Sums over long runs of rows. The chunked one has no atomics, so a GPU repeats its bits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Shaped

from xops._kernels import take

# On an H100, reading 20 frames for each token is as quick as a scatter, and 64 eight times slower.
_CHUNK = 16

MOST_SCATTERED = 4096
"""A scatter adds one row after another, so its error grows with a run. Longer ones go by chunks."""

Read = Callable[[Int[Array, " n"]], Shaped[Array, "n ..."]]


def may_be_long(length: Any) -> bool:
    return type(length) is not int or length > MOST_SCATTERED


def frame_tokens(ends: Int[Array, " tokens"], length: int) -> Int[Array, " length"]:
    """For one row, each frame's token. Padding has the number of tokens."""
    return jnp.cumsum(jnp.zeros(length, jnp.int32).at[ends].add(1, mode="drop"), dtype=jnp.int32)


def scattered_in_blocks(
    frames: Shaped[Array, "length ..."], tokens: Int[Array, " length"], count: int
) -> Shaped[Array, "count ..."]:
    """Each token's sum by two scatters, the first of short runs. Its transpose is two gathers."""
    length = frames.shape[0]
    runs = tokens + lax.iota(jnp.int32, length) // MOST_SCATTERED
    owners = jnp.zeros(count + length // MOST_SCATTERED + 1, jnp.int32).at[runs].set(tokens)
    sums = jax.ops.segment_sum(frames, runs, owners.shape[0], indices_are_sorted=True)
    return jax.ops.segment_sum(sums, owners, count)


@functools.lru_cache(1024)
def levels_for(longest: int) -> int:
    """How many levels of chunks add up a run of `longest` rows."""
    return next(levels for levels in range(1, 9) if _CHUNK**levels >= longest)


def _sum_short_runs(read: Read, starts: Array, counts: Array) -> Array:
    def term(i: int) -> Array:
        # Past its end a run reads its last row again, which is in cache.
        rows = read(starts + jnp.clip(counts - 1, 0, i))
        return jnp.where(jnp.expand_dims(counts > i, range(1, rows.ndim)), rows, 0)

    return functools.reduce(lax.add, map(term, range(_CHUNK)))


def chunked_segment_sum(
    read: Read, starts: Int[Array, " runs"], counts: Int[Array, " runs"], rows: int, levels: int
) -> Shaped[Array, "runs ..."]:
    """The sum of each run among `rows` rows. Long runs are cut into chunks, level by level."""
    for _ in range(levels - 1):
        rows, chunks = rows // _CHUNK, (counts + _CHUNK - 1) // _CHUNK
        ends = jnp.cumsum(chunks, dtype=jnp.int32)
        # Each run may have one chunk that is not full.
        run = frame_tokens(ends, rows + counts.shape[0])
        done = (lax.iota(jnp.int32, run.shape[0]) - take(ends - chunks, run)) * _CHUNK
        spans = lax.optimization_barrier((take(starts, run) + done, take(counts, run) - done))
        read = functools.partial(take, lax.optimization_barrier(_sum_short_runs(read, *spans)))
        starts, counts = lax.optimization_barrier((ends - chunks, chunks))
    return _sum_short_runs(read, starts, counts)
