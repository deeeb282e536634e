"""Tokens to frames, and frames to tokens. Each is the other's transpose, and so its gradient."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from interop._extend import bounded, by_platform, is_inexact, with_transpose
from xops._buckets import Rows
from xops._durations.segments import MOST_FRAMES, Segments
from xops._kernels import take, where_rows, widened

# On an H100, reading 20 frames for each token is as quick as a scatter, and 64 eight times slower.
_CHUNKS = (4, 12, 20)
_CHUNK_OF_CHUNKS = 16
# In chunks. A scatter adds one after another, so its error grows with their number.
_MOST_SCATTERED = 4096


class Summation(NamedTuple):
    """What is fixed about a segment sum when it is compiled."""

    chunk: int
    """The frames that are added up in one go. A longer token is cut into chunks."""
    most_chunks: int
    in_order: bool
    """Whether to do without atomics, so that a GPU repeats its bits."""


@bounded(1024)
def summation(mean_duration: int | None, longest: int | None, in_order: bool) -> Summation:
    """For tokens of `longest` frames at most. None is unknown."""
    most_chunks, longest = 1, MOST_FRAMES if longest is None else longest
    wanted = longest if mean_duration is None else 3 * mean_duration
    chunk = next((size for size in _CHUNKS if size >= wanted), _CHUNKS[-1])
    while chunk * most_chunks < longest:
        most_chunks *= _CHUNK_OF_CHUNKS
    # Any number up to `_MOST_SCATTERED` takes the same scatter, so round up to share a program.
    if most_chunks > 1 and not in_order:
        most_chunks = max(most_chunks, _MOST_SCATTERED)
    return Summation(chunk, most_chunks, in_order)


def repeat(tokens: Rows, segments: Segments, how: Summation) -> Array:
    """Each frame's token, and zeros for padding."""
    return _differentiable(_repeat, _sum, tokens, segments, how)


def segment_sum(frames: Rows, segments: Segments, how: Summation) -> Array:
    """The sum of each token's frames. Half precision is accumulated in float32."""
    return _differentiable(_sum, _repeat, frames, segments, how)


def _differentiable(
    fn: Callable[..., Array],
    transpose: Callable[..., Array],
    rows: Rows,
    segments: Segments,
    how: Summation,
) -> Array:
    tables = (segments.starts, segments.counts, segments.frame_tokens)
    # Only a trace is differentiated, and there every table is an ordinary array.
    if rows.array is None or not is_inexact(rows.array.dtype):
        return fn(rows, *tables, how)
    return with_transpose(
        lambda x, *tables: fn(Rows(x), *tables, how),
        lambda x, *tables: transpose(Rows(x), *tables, how),
        rows.array,
        *tables,
    )


def _repeat(
    tokens: Rows, starts: Array, counts: Array, frame_tokens: Array, how: Summation
) -> Array:
    return where_rows(frame_tokens >= 0, tokens.take(frame_tokens))


def _sum(frames: Rows, starts: Array, counts: Array, frame_tokens: Array, how: Summation) -> Array:
    total = _sum_by_chunks(
        frames.map(widened), starts.ravel(), counts.ravel(), frame_tokens.ravel(), how
    )
    return total.astype(frames.dtype).reshape(starts.shape + total.shape[1:])


def _sum_by_chunks(
    frames: Rows,
    starts: Int[Array, " tokens"],
    counts: Int[Array, " tokens"],
    frame_tokens: Int[Array, " frames"],
    how: Summation,
) -> Array:
    size = how.chunk
    if how.most_chunks == 1:
        return _sum_short_runs(frames, starts, counts, size)
    # A long token is cut at each frame whose number is a multiple of `size`. So a chunk's owner
    # is that of its first frame, and no further table is needed.
    is_long, ends = counts > size, starts + counts
    heads = _sum_short_runs(frames, starts, jnp.where(is_long, -starts % size, counts), size)
    owners = lax.slice_in_dim(frame_tokens, 0, None, size)
    owners = jnp.where((owners >= 0) & take(is_long, owners), owners, -1)
    firsts = jnp.where(owners < 0, 0, lax.iota(jnp.int32, owners.shape[0]) * size)
    chunks = _sum_short_runs(
        frames, firsts, jnp.where(owners < 0, 0, take(ends, owners) - firsts), size
    )
    if how.most_chunks <= _MOST_SCATTERED and not how.in_order:
        return heads.at[owners].add(chunks, mode="drop", wrap_negative_indices=False)
    # Otherwise each long token's chunks are a segment again, of a shorter sequence.
    starts, ends = -(-starts // size), -(-ends // size)
    how = Summation(_CHUNK_OF_CHUNKS, how.most_chunks // _CHUNK_OF_CHUNKS, how.in_order)
    rows = Rows(lax.optimization_barrier(chunks))
    tails = _sum_by_chunks(rows, starts, jnp.where(is_long, ends - starts, 0), owners, how)
    # All levels together are too many terms for one of a GPU's kernels.
    return heads + lax.optimization_barrier(tails)


def _sum_short_runs(frames: Rows, starts: Array, counts: Array, longest: int) -> Array:
    """The sum of the first `longest` rows of each run."""

    def by(sum_part: Callable[..., Array]) -> Array:
        parts = frames.split(starts, jnp.minimum(counts, longest))
        return functools.reduce(lax.add, [sum_part(*part, longest) for part in parts])

    if frames.array is not None or frames.width > 1:
        return by(_sum_term_by_term)
    # For single numbers, as in a (B, C, L) of 70 MB, the CPU takes 21 ms against 47.
    return by_platform(cpu=lambda: by(_sum_slices), default=lambda: by(_sum_term_by_term))


def _sum_term_by_term(frames: Rows, starts: Array, counts: Array, longest: int) -> Array:
    @jax.jit  # So that it is traced once.
    def term(i: Array) -> Array:
        # Past its end a run reads its last row again, which is in cache.
        return where_rows(counts > i, frames.take(starts + jnp.clip(counts - 1, 0, i)))

    return functools.reduce(lax.add, map(term, range(longest)))


def _sum_slices(frames: Rows, starts: Array, counts: Array, longest: int) -> Array:
    rows, index = frames.slices(starts, longest)
    is_inside = (index >= starts[:, None]) & (index < (starts + counts)[:, None])
    return where_rows(is_inside, rows).sum(1, rows.dtype)
