"""Which frames belong to which token: the index tables behind expanding and pooling.

A kernel sees a batch as one long sequence, with its examples laid end to end. With `T` tokens and
`L` frames each, token `t` of example `b` is row `b * T + t`, and frame `f` is row `b * L + f`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, Real, UInt32

from interop._extend import by_platform
from xops._kernels import take, take_runs, widened

MOST_FRAMES = 2**31 - 1

PADDING = -(1 << 30)
"""The token of a frame that has none. It stays negative when an offset is added."""

# Up to this many tokens a GPU compares all with all, in half the launches that scans take.
_MOST_COMPARED = 1 << 14


class Sizes(NamedTuple):
    """B, T and L. They are values, so that one program serves many."""

    examples: Int[Array, ""]
    tokens: Int[Array, ""]
    length: Int[Array, ""]


class Capacity(NamedTuple):
    """The static lengths of the tables, for the whole batch. In a trace they are exact."""

    examples: int
    tokens: int
    frames: int


class Segments(NamedTuple):
    starts: Int[Array, "*tokens"]
    """Each token's first frame."""
    counts: Int[Array, "*tokens"]
    """How many frames each token has, once its example is cut to `L`."""
    frame_tokens: Int[Array, "*frames"]
    """Each frame's token, or a negative number for padding."""
    lengths: Int[Array, " examples"]
    """How many of each example's frames are not padding."""
    sizes: Sizes


def whole(durations: Real[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Durations as uint32: fractions cut, negatives and NaN as 0, and at most `MOST_FRAMES`."""
    durations = lax.stop_gradient(widened(durations))
    if durations.dtype.itemsize < 4:
        durations = durations.astype(jnp.int32)
    if jnp.issubdtype(durations.dtype, jnp.floating):
        durations = jnp.where(durations > 0, jnp.minimum(durations, 2.0**31), 0).astype(jnp.uint32)
    return jnp.clip(durations, 0, MOST_FRAMES).astype(jnp.uint32)


def from_durations(durations: Real[Array, " tokens"], sizes: Sizes, capacity: Capacity) -> Segments:
    example = _examples(capacity.tokens, sizes.tokens, sizes)
    length = sizes.length.astype(jax.dtypes.canonicalize_dtype(np.uint64))
    counts = jnp.minimum(whole(durations), length)
    largest_sum = capacity.tokens * capacity.frames
    may_wrap = counts.dtype.itemsize < 8 and (
        type(largest_sum) is not int or largest_sum >= 1 << 32
    )

    def tables(sum_up: Callable[..., Array], find: Callable[..., Array]) -> tuple[Array, Array]:
        sums = sum_up(counts, example * sizes.tokens)
        edges = jnp.minimum(jnp.stack([sums - counts, sums]), length).astype(jnp.int32)
        # A sum can wrap only after it has reached `L`, and the running maximum stays there.
        edges = lax.cummax(edges, 1) if may_wrap else edges
        edges = lax.optimization_barrier(edges + example * sizes.length)
        last_token = (_examples(capacity.frames, sizes.length, sizes) + 1) * sizes.tokens - 1
        is_real = lax.iota(jnp.int32, capacity.frames) < take(edges[1], last_token)
        # Fused with this table, the pass over the data takes three times as long on an H100.
        return edges, lax.optimization_barrier(find(edges[1], is_real))

    by_scan = functools.partial(tables, _sums_by_scan, _find_by_scan)
    if type(largest_sum) is not int or not 0 < capacity.tokens <= _MOST_COMPARED:
        return from_tables(*by_scan(), sizes, capacity)
    by_comparing = functools.partial(tables, _sums_by_comparing, _find_by_comparing)
    edges, frame_tokens = by_platform(cpu=by_scan, default=by_comparing)
    return from_tables(edges, frame_tokens, sizes, capacity)


def tables_on_host(
    counts: np.ndarray, length: int, capacity: Capacity, with_edges: bool
) -> tuple[np.ndarray | None, np.ndarray]:
    """The arguments of `from_tables` by NumPy, for `(B, T)` counts."""
    rest = length - np.add.reduce(counts, 1)
    if rest.item(rest.argmin()) < 0:
        counts, rest = np.diff(np.minimum(counts.cumsum(1), length), prepend=0), rest.clip(0)
    # Each example is a run of frames for each token, and then one of padding.
    runs = np.concatenate([counts, rest[:, None]], 1)
    runs[-1, -1] += capacity.frames - len(counts) * length
    labels = np.empty(runs.shape, np.int32)
    labels[:, :-1], labels[:, -1] = np.arange(counts.size).reshape(counts.shape), PADDING
    edges = None
    if with_edges:
        ends = runs.cumsum().reshape(runs.shape)[:, :-1]
        edges = np.zeros((2, capacity.tokens), np.int32)
        edges[0, : counts.size], edges[1, : counts.size] = (ends - counts).ravel(), ends.ravel()
    return edges, labels.repeat(runs.ravel())


def from_tables(
    edges: Int[Array, "2 tokens"], frame_tokens: Array, sizes: Sizes, capacity: Capacity
) -> Segments:
    """`edges` has each token's first frame, and the frame after its last."""
    (starts, ends), example = edges, lax.iota(jnp.int32, capacity.examples)
    lengths = take(ends, (example + 1) * sizes.tokens - 1) - example * sizes.length
    return Segments(starts, ends - starts, frame_tokens, lengths, sizes)


def for_each_channel(segments: Segments, channels: int) -> Segments:
    """The tables for `(B, C, T)` data, in which each channel is a sequence of its own."""
    sizes, examples = segments.sizes, len(segments.lengths)

    def repeated(table: Array, size: Array, step: Array | int) -> Int[Array, "n channels"]:
        """Each example's `size` entries once for each channel, and each time `step` higher."""

        # The result comes in runs of `channels` entries. A run may go on into the next channels,
        # so each example's entries are first extended by that many.
        def extend() -> Array:
            entry = lax.iota(jnp.int32, len(table) + examples * channels)
            example, i = jnp.divmod(entry, size + channels)
            return take(table, example * size + i % size) + i // size * step

        example, run = jnp.divmod(lax.iota(jnp.int32, len(table)), size)
        channel, i = jnp.divmod(run * channels, size)
        offsets = (example * (channels - 1) + channel) * step
        offsets = jnp.where(example < sizes.examples, offsets, PADDING)
        starts, offsets = lax.optimization_barrier((example * (size + channels) + i, offsets))
        return take_runs(_materialised(extend, size > 0), starts, channels) + offsets[:, None]

    return segments._replace(
        starts=repeated(segments.starts, sizes.tokens, sizes.length),
        counts=repeated(segments.counts, sizes.tokens, 0),
        frame_tokens=repeated(segments.frame_tokens, sizes.length, sizes.tokens),
    )


def _materialised(make: Callable[[], Array], always: Array) -> Array:
    """`make()`, not fused into what reads it. `always` is true, unknown to the compiler."""

    def in_a_branch() -> Array:
        # The CPU's compiler fuses across a barrier: 185 ms against 17 for a (B, C, T) of 70 MB.
        return lax.cond(always, make, lambda: jnp.zeros_like(jax.eval_shape(make)))

    return by_platform(cpu=in_a_branch, default=lambda: lax.optimization_barrier(make()))


def _examples(count: int, each: Array, sizes: Sizes) -> Int[Array, " count"]:
    """The example of each of `count` rows, or B for those past the batch."""
    return jnp.minimum(lax.div(lax.iota(jnp.int32, count), jnp.maximum(each, 1)), sizes.examples)


def _sums_by_scan(x: Array, firsts: Array) -> Array:
    """For each `i`, the sum of `x[firsts[i] : i + 1]`."""
    sums = jnp.cumsum(x, dtype=x.dtype)
    return sums - take(sums - x, firsts)


def _find_by_scan(ends: Array, is_real: Array) -> Array:
    """Each real frame's token, which is the number of `ends` that it has reached."""
    marks = jnp.zeros(is_real.shape, jnp.int32).at[ends].add(1, mode="drop")
    return jnp.where(is_real, jnp.cumsum(marks, dtype=jnp.int32), PADDING)


def _in_blocks(x: Array, fill: int) -> Array:
    """About as many blocks as each has entries."""
    width = 1 << math.isqrt(len(x) - 1).bit_length()
    return jnp.pad(x, (0, -len(x) % width), constant_values=fill).reshape(-1, width)


def _sums_by_comparing(x: Array, firsts: Array) -> Array:
    blocks = _in_blocks(x, 0)
    (count, width), i = blocks.shape, lax.iota(jnp.int32, len(x))
    inner = jnp.where(jnp.tri(width, dtype=bool), blocks[:, None, :], 0).sum(-1, x.dtype)
    inner = lax.optimization_barrier(inner)
    block = lax.iota(jnp.int32, count)
    is_between = (block >= (firsts // width)[:, None]) & (block < (i // width)[:, None])
    between = jnp.where(is_between, inner[:, -1], 0).sum(-1, x.dtype)
    before = jnp.where(firsts % width > 0, take(inner.ravel(), firsts - 1), 0)
    return inner.ravel()[: len(x)] + between - before


def _find_by_comparing(ends: Array, is_real: Array) -> Array:
    blocks, frame = _in_blocks(ends, MOST_FRAMES), lax.iota(jnp.int32, len(is_real))[:, None]
    block = lax.optimization_barrier((blocks[:-1, -1] <= frame).sum(-1, jnp.int32))
    # Adding `block` to each term adds the block's offset. That and the mask would be a launch of
    # their own after the sum.
    terms = (take(blocks, block) <= frame) + block[:, None]
    return jnp.where(is_real[:, None], terms, PADDING // blocks.shape[1]).sum(-1, jnp.int32)
