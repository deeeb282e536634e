"""Expanding and pooling on a flattened batch, whose true sizes are arguments and not shapes.

Data is `(B, S, T, C)` or `(B, S, L, C)` as rows of `C`. `S` counts the series between the batch and
the time axis: 1 for `(B, T, C)`, and the channels for `(B, C, T)`. Every kernel begins with
`sizes`, which is B, T, L and the count of each pair of windows, and then with the durations.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from xops._durations.kernels import average, counted, summable, whole
from xops._durations.segment_sum import chunked_segment_sum, frame_tokens
from xops._kernels import Rows, exactly, put, take, vector, widened

MOST_DIVIDED = 1 << 20
"""What `L + S` must stay under, unless `S` is 1."""


def _divide(x: Array, by: Array) -> tuple[Array, Array]:
    """`divmod`, exact below `MOST_DIVIDED`. XLA would write an integer division's result out."""
    quotient = ((x.astype(jnp.float32) + 0.5) * (1 / by.astype(jnp.float32))).astype(x.dtype)
    return quotient, x - quotient * by


class _Batch(NamedTuple):
    examples: Int[Array, ""]
    tokens: Int[Array, ""]
    length: Int[Array, ""]
    starts: Int[Array, " slots"]
    """Token `t` of example `b` is slot `b * T + t`, and its frames lie from `b * L` on."""
    ends: Int[Array, " slots"]
    series: int

    def lengths(self, examples: Int[Array, " n"]) -> Int[Array, " n"]:
        return take(self.ends, (examples + 1) * self.tokens - 1) - examples * self.length

    def frame_table(self, frames: int) -> Int[Array, " frames"]:
        """Each frame's token within its example. Padding has `T`, past the batch too."""
        example = lax.div(lax.iota(jnp.int32, frames), self.length)
        token = jnp.minimum(frame_tokens(self.ends, frames) - example * self.tokens, self.tokens)
        return jnp.where(example < self.examples, token, self.tokens)

    def sources(
        self, table: Int[Array, " frames"], start: Any, count: int
    ) -> tuple[Int[Array, "count ..."], Bool[Array, "count ..."]]:
        """For `count * S` rows from `start * S` on: the token's row, and whether there is one.

        The tokens' rows ascend, since padding points to the next token.
        """
        example, frame = jnp.divmod(start + lax.iota(jnp.int32, count), self.length)
        if self.series == 1:
            token = lax.dynamic_slice_in_dim(table, start, count)
            # Fused with the table, the pass over the data takes three times as long on an H100.
            return lax.optimization_barrier((example * self.tokens + token, token < self.tokens))
        # Each `S` rows lie in one example, and begin at this series and frame of it.
        series, frame = jnp.divmod(frame * self.series, self.length)
        firsts = (example * self.length, (example * self.series + series) * self.tokens, frame)
        in_table, in_tokens, frame = (x[:, None] for x in lax.optimization_barrier(firsts))
        laps, frame = _divide(frame + lax.iota(jnp.int32, self.series), self.length)
        token = take(lax.optimization_barrier(table), in_table + frame)
        return in_tokens + laps * self.tokens + token, token < self.tokens

    def runs(self) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
        """For each token's row, the first of its frames' rows, and how many it has."""
        if self.series == 1:
            return self.starts, self.ends - self.starts
        rows = lax.iota(jnp.int32, len(self.ends) * self.series)
        series = lax.div(rows, self.tokens)
        earlier = series - series // self.series
        slot = rows - earlier * self.tokens
        counts = take(self.ends - self.starts, slot)
        counts = jnp.where(series < self.examples * self.series, counts, 0)
        return take(self.starts, slot) + earlier * self.length, counts


def _batch(sizes: Array, durations: tuple[Array, Array | None], slots: int, series: int) -> _Batch:
    examples, tokens, length, count = sizes[:4]
    counts = jnp.minimum(whole(vector(*durations, count, slots)).astype(jnp.int64), length)
    slot = lax.iota(jnp.int32, slots)
    counts = jnp.where(slot < examples * tokens, counts, 0)
    after = lax.optimization_barrier(jnp.cumsum(counts))
    example = jnp.minimum(lax.div(slot, tokens), examples)
    before = jnp.where(example > 0, take(after, example * tokens - 1), 0)
    starts, ends = (
        jnp.minimum(total - before, length).astype(jnp.int32) + example * length
        for total in (after - counts, after)
    )
    return _Batch(examples, tokens, length, starts, ends, series)


def expand(
    sizes: Array,
    durations: Array,
    last_durations: Array | None,
    first: Array,
    last: Array,
    pad: Array | None,
    slots: int,
    series: int,
    frames: int,
    lengths: int,
) -> tuple[Array, ...]:
    """`frames * series` rows, and then `lengths` lengths unless that is 0."""
    batch = _batch(sizes, (durations, last_durations), slots, series)

    def gather(first: Array, last: Array, fill: Array, source: Array, real: Array) -> Array:
        rows = Rows(first, last, sizes[4]).split(series).take(source)
        return jnp.where(real[..., None], rows, fill)

    fill = jnp.asarray(0 if pad is None else pad).astype(first.dtype)
    rows = exactly(
        gather, (first, last, fill), *batch.sources(batch.frame_table(frames), 0, frames)
    )
    if not lengths:
        return (rows,)
    return rows, batch.lengths(lax.iota(jnp.int32, lengths)).astype(jnp.int64)


def alignment(
    sizes: Array,
    durations: Array,
    last_durations: Array | None,
    slots: int,
    frames: int,
    size: int,
    dtype: jnp.dtype,
) -> tuple[Array]:
    """The matrices, flat, in a vector of `size`."""
    batch = _batch(sizes, (durations, last_durations), slots, 1)
    token = batch.frame_table(frames)
    ones = lax.iota(jnp.int32, frames) * batch.tokens + token
    return (put(jnp.zeros(size, dtype), ones, jnp.ones((), dtype), token < batch.tokens),)


def _scatter(batch: _Batch, frames: Rows, term: Callable[[Array], Array]) -> Array:
    window, start = len(frames.first) // batch.series, frames.count - len(frames.first)
    table = batch.frame_table(2 * window)
    like = term(frames.first[:1])
    total = jnp.zeros((len(batch.ends) * batch.series, like.shape[1]), like.dtype)

    def add_sorted(total: Array, rows: Array, target: Array, real: Array) -> Array:
        # Padding adds 0 to the next token. With sorted targets a GPU needs far fewer atomics.
        terms = jnp.where(real[:, None], term(rows), 0)
        return total.at[target].add(
            terms, indices_are_sorted=True, mode="drop", wrap_negative_indices=False
        )

    def add_dropping(total: Array, rows: Array, target: Array, real: Array) -> Array:
        # The CPU would write masked terms to memory first.
        target = jnp.where(real, target, -1)
        return total.at[target].add(term(rows), mode="drop", wrap_negative_indices=False)

    def add(*operands: Array) -> Array:
        return lax.platform_dependent(*operands, cpu=add_dropping, default=add_sorted)

    total = add(total, frames.first, *map(jnp.ravel, batch.sources(table, 0, window)))
    source, real = map(jnp.ravel, batch.sources(table, start // batch.series, window))
    # What the windows share has been added already.
    source = jnp.where(lax.iota(jnp.int32, len(source)) + start < len(source), -1, source)
    return add(total, frames.last, source, real)


def _sum_and_count(
    batch: _Batch, frames: Rows, ignore: Array | None, levels: int | None
) -> tuple[Array, Array]:
    """Over each token's frames. With `levels`, there are no atomics."""

    def segment_sum(term: Callable[[Array], Array]) -> Array:
        if levels is None:
            return _scatter(batch, frames, term)
        (starts, counts), rows = lax.optimization_barrier(batch.runs()), 2 * len(frames.first)
        return chunked_segment_sum(lambda i: term(frames.take(i)), starts, counts, rows, levels)

    if ignore is None:
        return segment_sum(widened), batch.runs()[1][:, None]
    kept = functools.partial(counted, ignore=ignore.astype(frames.first.dtype))
    total = segment_sum(lambda rows: jnp.where(kept(rows), widened(rows), 0))
    return total, segment_sum(lambda rows: kept(rows).astype(jnp.int32))


def pool(
    sizes: Array,
    durations: Array,
    last_durations: Array | None,
    first: Array,
    last: Array,
    ignore: Array | None,
    slots: int,
    series: int,
    mean: bool,
    levels: int | None = None,
) -> tuple[Array]:
    """`slots * series` rows. As a sum, this is the gradient of `expand` too."""
    batch = _batch(sizes, (durations, last_durations), slots, series)
    first, last = summable(first), summable(last)
    total, count = _sum_and_count(batch, Rows(first, last, sizes[4]).split(series), ignore, levels)
    return ((average(total, count) if mean else total).astype(first.dtype),)


@functools.cache
def pool_in_order(levels: int) -> Any:
    return functools.partial(pool, levels=levels)


def pool_gradient(
    sizes: Array,
    durations: Array,
    last_durations: Array | None,
    first: Array,
    last: Array,
    first_frames: Array | None,
    last_frames: Array | None,
    ignore: Array | None,
    slots: int,
    series: int,
    frames: int,
    mean: bool,
) -> tuple[Array]:
    """Each frame's share of its token's cotangent. Only `ignore` needs the frames themselves."""
    batch = _batch(sizes, (durations, last_durations), slots, series)
    source, real = batch.sources(batch.frame_table(frames), 0, frames)
    real, counts = real[..., None], batch.runs()[1][:, None]
    if ignore is not None:
        assert first_frames is not None and last_frames is not None
        data = Rows(first_frames, last_frames, sizes[5]).split(series)
        rows = jnp.arange(source.size, dtype=jnp.int32).reshape(source.shape)
        real &= counted(data.take(rows), ignore.astype(first.dtype))
        # Integers add up to the same in any order.
        counts = _sum_and_count(batch, data, ignore, None)[1]
    shares = Rows(first, last, sizes[4]).split(series).take(lax.iota(jnp.int32, len(counts)))
    if mean:
        shares = average(widened(shares), counts).astype(first.dtype)
    return (jnp.where(real, take(lax.optimization_barrier(shares), source), 0),)
