"""Expanding by whole durations, and its transpose, pooling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, Real, Shaped, UInt32

from xops._durations.segment_sum import (
    chunked_segment_sum,
    frame_tokens,
    levels_for,
    may_be_long,
    scattered_in_blocks,
)
from xops._kernels import (
    exactly,
    index_dtype,
    is_narrow_float,
    is_sharded,
    over_batch,
    take,
    widened,
)

MOST_FRAMES = 2**31 - 1


def whole(durations: Real[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Durations as uint32: fractions cut, negatives and NaN as 0, and at most `MOST_FRAMES`."""
    durations = lax.stop_gradient(widened(durations))
    if durations.dtype.itemsize < 4:
        durations = durations.astype(jnp.int32)
    if jnp.issubdtype(durations.dtype, jnp.floating):
        durations = jnp.where(durations > 0, jnp.minimum(durations, 2.0**31), 0).astype(jnp.uint32)
    return jnp.clip(durations, 0, MOST_FRAMES).astype(jnp.uint32)


def token_ends(durations: Real[Array, " tokens"], length: int) -> Int[Array, " tokens"]:
    """For one row, the frame after each token's last, capped at `length`."""
    most, cap = durations.shape[0] * length, jnp.uint32(length)
    ends = jnp.minimum(jnp.cumsum(jnp.minimum(whole(durations), cap), dtype=jnp.uint32), cap)
    # The sum can wrap only after it has reached `length`, and the running maximum stays there.
    may_wrap = type(most) is not int or most >= 1 << 32
    return (lax.cummax(ends) if may_wrap else ends).astype(jnp.int32)


def _frame_table(ends: Int[Array, " tokens"], length: int) -> Int[Array, " length"]:
    # Fused with the table, the pass over the data takes three times as long on an H100.
    return lax.optimization_barrier(frame_tokens(ends, length))


# An eager gradient would otherwise keep the indices and the zeros of every term at every level.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _sum_in_order(frames: Shaped[Array, "length ..."], ends: Int[Array, " tokens"]) -> Array:
    counts, length = jnp.diff(ends, prepend=jnp.int32(0)), frames.shape[0]
    starts, counts = lax.optimization_barrier((ends - counts, counts))
    levels = levels_for(length if type(length) is int else MOST_FRAMES)
    return chunked_segment_sum(functools.partial(take, frames), starts, counts, length, levels)


@jax.custom_jvp
def _long_sum(frames: Array, ends: Array, tokens: Array) -> Array:
    return _sum_in_order(frames, ends)


@_long_sum.defjvp
def _long_sum_tangents(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The chunks' own transpose is a scatter for each term, and takes ten times as long."""
    _, ends, tokens = primals
    return _long_sum(*primals), scattered_in_blocks(tangents[0], tokens, ends.shape[0])


def _along(x: Array, axis: int, ndim: int) -> Array:
    return jnp.expand_dims(x, [a for a in range(ndim) if a != axis])


def _for_scatter(frames: Array, batch: int, axis: int) -> Array:
    """`frames`, by way of the shape that a scatter has inside XLA.

    On the CPU, XLA would otherwise copy them only to add its axes of length 1: 35 ms against 5
    for (32, 1437, 384). Frames that must be transposed or widened are copied in any case.
    """
    if axis != batch or is_narrow_float(frames.dtype) or is_sharded(frames):
        return frames
    inner = (math.prod(frames.shape[: axis + 1]), *[1] * (axis + 1), *frames.shape[axis + 1 :])
    return lax.platform_dependent(
        frames,
        cpu=lambda x: lax.optimization_barrier(x.reshape(inner)).reshape(x.shape),
        default=lambda x: x,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _gathered(frames: Array, batch: int, axis: int) -> Array:
    """Marks the result of a gather, whose gradient is a scatter."""
    return frames


@_gathered.defjvp
def _gathered_tangents(batch: int, axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _gathered(primals[0], batch, axis), _for_scatter(tangents[0], batch, axis)


def _repeat(x: Array, ends: Array, tokens: Array, axis: int) -> Array:
    return jnp.take(x, tokens, axis, mode="fill", fill_value=0, indices_are_sorted=True)


_repeat_in_order = jax.custom_jvp(_repeat, nondiff_argnums=(3,))


@_repeat_in_order.defjvp
def _repeat_tangents(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Written as the transpose of a sum with no atomics, so that the gradient is that sum."""
    frames = _repeat_in_order(*primals, axis)

    def total(frames: Array) -> Array:
        return jnp.moveaxis(_sum_in_order(jnp.moveaxis(frames, axis, 0), primals[1]), 0, axis)

    return frames, jax.linear_transpose(total, frames)(tangents[0])[0]


def expand(
    encodings: Shaped[Array, "..."],
    pad: Shaped[Array, ""] | None,
    durations: Real[Array, "*batch tokens"],
    length: int,
    axis: int,
    with_lengths: bool,
    in_order: bool = False,
) -> tuple[Array, ...]:
    """A `pad` of None is 0, for which the gradient needs no pass to mask the padding."""
    batch = durations.ndim - 1
    axis -= batch
    in_order = in_order or may_be_long(length)
    in_order = in_order and jnp.issubdtype(encodings.dtype, jnp.inexact) and length != 0

    def repeat(x: Array, fill: Array, ends: Array, tokens: Array) -> Array:
        if x.shape[axis] == 0:
            return jnp.broadcast_to(fill, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
        frames = (_repeat_in_order if in_order else _repeat)(x, ends, tokens, axis)
        if pad is None:
            return frames
        return jnp.where(_along(tokens < x.shape[axis], axis, x.ndim), frames, fill)

    def row(x: Array, row_durations: Array) -> tuple[Array, Array]:
        ends = token_ends(row_durations, length)
        fill = jnp.asarray(0 if pad is None else pad).astype(x.dtype)
        frames = exactly(repeat, (x, fill), ends, _frame_table(ends, length))
        return frames, ends.max(initial=0).astype(index_dtype())

    frames, lengths = over_batch(row, batch)(encodings, durations)
    if jnp.issubdtype(frames.dtype, jnp.inexact) and not in_order:
        frames = _gathered(frames, batch, batch + axis)
    return (frames, lengths)[: 1 + with_lengths]


expand_in_order = functools.partial(expand, in_order=True)


def alignment(
    durations: Real[Array, "*batch tokens"], length: int, dtype: jnp.dtype
) -> tuple[Shaped[Array, "*batch length tokens"]]:
    def row(row_durations: Array) -> Array:
        tokens = _frame_table(token_ends(row_durations, length), length)
        return tokens[:, None] == jnp.arange(row_durations.shape[0], dtype=jnp.int32)

    matrix = over_batch(row, durations.ndim - 1)(durations)
    return (matrix.astype(jax.dtypes.canonicalize_dtype(dtype)),)


def is_counted(dtype: jnp.dtype) -> bool:
    """Whether sums of this type would soon wrap, and so are made in the type of lengths."""
    return dtype.kind in "biu" and dtype.itemsize < 4


def summable(x: Array) -> Array:
    return x.astype(index_dtype()) if is_counted(x.dtype) else x


def counted(frames: Array, ignore: Array) -> Array:
    return (frames != ignore) & ~(jnp.isnan(frames) & jnp.isnan(ignore))


def average(total: Array, count: Array) -> Array:
    return total / jnp.maximum(count, 1).astype(total.dtype)


def pool(
    frames: Shaped[Array, "..."],
    durations: Real[Array, "*batch tokens"],
    ignore: Shaped[Array, ""] | None,
    axis: int,
    mean: bool,
    in_order: bool = False,
) -> tuple[Array]:
    frames, batch, length = summable(frames), durations.ndim - 1, frames.shape[axis]

    def row(x: Array, row_durations: Array) -> Array:
        ends = token_ends(row_durations, length)
        tokens = _frame_table(ends, length)
        x = jnp.moveaxis(x, axis - batch, 0)

        def segment_sum(values: Array) -> Array:
            is_empty = 0 in (length, *ends.shape)
            if in_order and not is_empty:
                return _sum_in_order(values, ends)
            if may_be_long(length) and not is_empty:
                return _long_sum(values, ends, tokens)
            return jax.ops.segment_sum(values, tokens, ends.shape[0], indices_are_sorted=True)

        if ignore is None:
            total = segment_sum(widened(x))
            count = _along(jnp.diff(ends, prepend=jnp.int32(0)), 0, x.ndim)
        else:
            kept = counted(x, ignore.astype(x.dtype))
            total, count = (
                segment_sum(jnp.where(kept, widened(x), 0)),
                segment_sum(kept.astype(jnp.int32)),
            )
        return jnp.moveaxis(average(total, count) if mean else total, 0, axis - batch)

    tokens = over_batch(row, batch)(_for_scatter(frames, batch, axis), durations)
    return (tokens.astype(frames.dtype),)


pool_in_order = functools.partial(pool, in_order=True)


def is_countable(durations: Real[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """Which durations a check would let through."""
    if not jnp.issubdtype(durations.dtype, jnp.floating):
        return durations >= jnp.zeros((), durations.dtype)
    durations = widened(durations)
    return (durations >= 0) & jnp.isfinite(durations) & (durations == jnp.floor(durations))
