"""Gaussian upsampling: each frame attends to the tokens whose centres are near it."""

import jax.numpy as jnp
from jax import Array, lax

from xops._durations.rounding import rounded_running_sum
from xops._kernels import over_batch, widened


def expand(
    encodings: Array, durations: Array, delta: Array, mask: Array | None, length: int, axis: int
) -> tuple[Array]:
    batch = durations.ndim - 1
    dtype = widened(encodings).dtype
    # Lengths are settled in the durations' own precision, whatever that of the encodings.
    spans = durations if durations.dtype == jnp.float64 else durations.astype(jnp.float32)
    real = spans > 0 if mask is None else mask.astype(bool)
    spans = jnp.where(real & (spans >= 0), jnp.where(spans < 2.0**30, spans, 2.0**30), 0)

    def row(x: Array, span: Array, is_real: Array) -> Array:
        x = jnp.moveaxis(widened(x), axis - batch, -1)
        frames = jnp.arange(length, dtype=jnp.uint32)
        total = rounded_running_sum(lax.stop_gradient(span), jnp.ceil).max(initial=0)
        centres = (jnp.cumsum(span) - span / 2).astype(dtype)

        lowest = jnp.finfo(dtype).min
        energy = -delta.astype(dtype) * (frames.astype(dtype)[:, None] - centres) ** 2
        energy = jnp.where(is_real, jnp.maximum(energy, lowest / 2), lowest)
        weights = jnp.exp(energy - lax.stop_gradient(energy.max(1, keepdims=True, initial=lowest)))
        weights = weights / weights.sum(1, keepdims=True)

        # What lies under the mask may be NaN, and a weight of 0 would not hide it.
        x = jnp.where(is_real, x, 0)
        mixed = jnp.einsum("ft,...t->f...", weights, x, precision=lax.Precision.HIGHEST)
        inside = jnp.expand_dims(frames < total, range(1, mixed.ndim))
        return jnp.moveaxis(jnp.where(inside, mixed, 0), 0, axis - batch)

    return (over_batch(row, batch)(encodings, spans, real).astype(encodings.dtype),)


def expand_in_turn(
    encodings: Array,
    durations: Array,
    delta: Array,
    mask: Array | None,
    wanted: Array,
    length: int,
) -> tuple[Array]:
    """The first `wanted[0]` examples of a batch, cut to `wanted[1]` frames and laid end to end.

    One example's weights stay in cache, and its surplus frames are overwritten by the next.
    """
    examples, frames = wanted

    def write(i: Array, result: Array) -> Array:
        own_mask = None if mask is None else mask[i]
        (example,) = expand(encodings[i], durations[i], delta, own_mask, length, 0)
        return lax.dynamic_update_slice_in_dim(result, example, i * frames, 0)

    result = jnp.zeros((len(encodings) * length, *encodings.shape[2:]), encodings.dtype)
    return (lax.fori_loop(jnp.int32(0), examples, write, result),)
