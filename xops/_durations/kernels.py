"""Expanding by whole durations, and its transpose, pooling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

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


def whole(durations: Array) -> Array:
    """Durations as uint32: fractions cut, negatives and NaN as 0, and at most `MOST_FRAMES`."""
    durations = lax.stop_gradient(widened(durations))
    if durations.dtype.itemsize < 4:
        durations = durations.astype(jnp.int32)
    if jnp.issubdtype(durations.dtype, jnp.floating):
        durations = jnp.where(durations > 0, jnp.minimum(durations, 2.0**31), 0).astype(jnp.uint32)
    return jnp.clip(durations, 0, MOST_FRAMES).astype(jnp.uint32)


def token_ends(durations: Array, length: int) -> Array:
    """For one row, the frame after each token's last, capped at `length`."""
    # The sum can wrap only after it has reached `length`, and the running maximum stays there.
    ends = jnp.minimum(jnp.cumsum(whole(durations), dtype=jnp.uint32), jnp.uint32(length))
    return lax.cummax(ends).astype(jnp.int32)


def frame_tokens(ends: Array, length: int) -> Array:
    """For one row, each frame's token. Padding has the number of tokens."""
    return jnp.cumsum(jnp.zeros(length, jnp.int32).at[ends].add(1, mode="drop"), dtype=jnp.int32)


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


def expand(
    encodings: Array,
    durations: Array,
    pad: Array | None,
    length: int,
    axis: int,
    with_lengths: bool,
) -> tuple[Array, ...]:
    """A `pad` of None is 0, for which the gradient needs no pass to mask the padding."""
    batch = durations.ndim - 1
    axis -= batch

    def repeat(x: Array, fill: Array, tokens: Array) -> Array:
        if x.shape[axis] == 0:
            return jnp.broadcast_to(fill, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
        if pad is None:
            return jnp.take(x, tokens, axis, mode="fill", fill_value=0)
        return jnp.where(_along(tokens < x.shape[axis], axis, x.ndim), take(x, tokens, axis), fill)

    def row(x: Array, row_durations: Array) -> tuple[Array, Array]:
        ends = token_ends(row_durations, length)
        fill = jnp.asarray(0 if pad is None else pad).astype(x.dtype)
        frames = exactly(repeat, (x, fill), frame_tokens(ends, length))
        return frames, ends.max(initial=0).astype(index_dtype())

    frames, lengths = over_batch(row, batch)(encodings, durations)
    if jnp.issubdtype(frames.dtype, jnp.inexact):
        frames = _gathered(frames, batch, batch + axis)
    return (frames, lengths)[: 1 + with_lengths]


def alignment(durations: Array, length: int, dtype: jnp.dtype) -> tuple[Array]:
    def row(row_durations: Array) -> Array:
        tokens = frame_tokens(token_ends(row_durations, length), length)
        return tokens[:, None] == jnp.arange(row_durations.shape[0], dtype=jnp.int32)

    matrix = over_batch(row, durations.ndim - 1)(durations)
    return (matrix.astype(jax.dtypes.canonicalize_dtype(dtype)),)


def counted(frames: Array, ignore: Array) -> Array:
    return (frames != ignore) & ~(jnp.isnan(frames) & jnp.isnan(ignore))


def average(total: Array, count: Array) -> Array:
    return total / jnp.maximum(count, 1).astype(total.dtype)


def pool(
    frames: Array, durations: Array, ignore: Array | None, axis: int, mean: bool
) -> tuple[Array]:
    batch, length = durations.ndim - 1, frames.shape[axis]

    def row(x: Array, row_durations: Array) -> Array:
        ends = token_ends(row_durations, length)
        tokens = frame_tokens(ends, length)
        x = jnp.moveaxis(x, axis - batch, 0)

        def add_up(values: Array) -> Array:
            return jax.ops.segment_sum(values, tokens, ends.shape[0], indices_are_sorted=True)

        if ignore is None:
            total = add_up(widened(x))
            count = _along(jnp.diff(ends, prepend=jnp.int32(0)), 0, x.ndim)
        else:
            kept = counted(x, ignore.astype(x.dtype))
            total, count = add_up(jnp.where(kept, widened(x), 0)), add_up(kept.astype(jnp.int32))
        return jnp.moveaxis(average(total, count) if mean else total, 0, axis - batch)

    tokens = over_batch(row, batch)(_for_scatter(frames, batch, axis), durations)
    return (tokens.astype(frames.dtype),)


def is_countable(durations: Array, fractional: bool) -> Array:
    """Which durations a check would let through."""
    if not jnp.issubdtype(durations.dtype, jnp.floating):
        return durations >= jnp.zeros((), durations.dtype)
    durations = widened(durations)
    fine = (durations >= 0) & jnp.isfinite(durations)
    return fine if fractional else fine & (durations == jnp.floor(durations))


def survey(durations: Array, mask: Array | None, fractional: bool, check: bool) -> tuple[Array]:
    """The longest row's total, or inf for a bad duration: one scalar to wait for. Needs x64."""
    if mask is not None:
        durations = jnp.where(mask.astype(bool), durations, jnp.zeros_like(durations))
    values = durations.astype(jnp.float64)
    values = jnp.where(values > 0, jnp.minimum(values, 2.0**64), 0)
    values = values if fractional else jnp.floor(values)
    if check:
        values = jnp.where(is_countable(durations, fractional), values, jnp.inf)
    return (values.sum(-1).max(initial=0),)
