"""Gaussian upsampling: each frame attends to the tokens whose centres are near it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Real, UInt32

from xops._durations.scale_kernels import rounded_running_sum
from xops._kernels import index_dtype, over_batch, put, unpadded_rows, widened

# Each costs a GPU about ten launches. With 4, the peak is up to 1.65 times the exact program's.
_CHUNKS = 12


class _Tokens(NamedTuple):
    values: Float[Array, "..."]
    centres: Float[Array, "*batch tokens"]
    real: Bool[Array, "*batch tokens"]
    total: UInt32[Array, "*batch"]


def _spans(durations: Array, mask: Array | None) -> tuple[Array, Bool[Array, "*batch tokens"]]:
    """The time that each token takes, and whether it is real."""
    # Lengths are settled in the durations' own precision, whatever that of the encodings.
    spans = durations if durations.dtype == jnp.float64 else durations.astype(jnp.float32)
    real = spans > 0 if mask is None else mask.astype(bool)
    return jnp.where(real & (spans >= 0), jnp.where(spans < 2.0**30, spans, 2.0**30), 0), real


def _totals(spans: Float[Array, "*batch tokens"]) -> UInt32[Array, "*batch"]:
    def row(span: Array) -> Array:
        return rounded_running_sum(span, jnp.ceil).max(initial=0)

    return over_batch(row, spans.ndim - 1)(lax.stop_gradient(spans))


def _tokens(encodings: Array, durations: Array, mask: Array | None, axis: int) -> _Tokens:
    batch = durations.ndim - 1

    def row(x: Array, span: Array, is_real: Array) -> _Tokens:
        x = jnp.moveaxis(widened(x), axis - batch, 0)
        centres = (jnp.cumsum(span) - span / 2).astype(x.dtype)
        # What lies under the mask may be NaN, and a weight of 0 would not hide it.
        x = jnp.where(jnp.expand_dims(is_real, range(1, x.ndim)), x, 0)
        return _Tokens(x, centres, is_real, _totals(span))

    return over_batch(row, batch)(encodings, *_spans(durations, mask))


def _attend(tokens: _Tokens, delta: Real[Array, ""], frames: UInt32[Array, " frames"]) -> Array:
    """`(*batch, frames, ...)`."""
    dtype = tokens.values.dtype

    def row(tokens: _Tokens) -> Array:
        lowest = jnp.finfo(dtype).min
        energy = -delta.astype(dtype) * (frames.astype(dtype)[:, None] - tokens.centres) ** 2
        energy = jnp.where(tokens.real, jnp.maximum(energy, lowest / 2), lowest)
        weights = jnp.exp(energy - lax.stop_gradient(energy.max(1, keepdims=True, initial=lowest)))
        weights = weights / weights.sum(1, keepdims=True)
        mixed = jnp.einsum("ft,t...->f...", weights, tokens.values, precision=lax.Precision.HIGHEST)
        return jnp.where(jnp.expand_dims(frames < tokens.total, range(1, mixed.ndim)), mixed, 0)

    return over_batch(row, tokens.total.ndim)(tokens)


def expand(
    encodings: Array, durations: Array, delta: Array, mask: Array | None, length: int, axis: int
) -> tuple[Array]:
    tokens = _tokens(encodings, durations, mask, axis)
    frames = _attend(tokens, delta, jnp.arange(length, dtype=jnp.uint32))
    return (jnp.moveaxis(frames, durations.ndim - 1, axis).astype(encodings.dtype),)


@functools.cache
def with_lengths(kernel: Callable[..., tuple[Array]]) -> Callable[..., tuple[Array, Array]]:
    """`kernel`, and each row's length. One more array caps those, or if it is None, `length`."""

    def both(encodings: Array, durations: Array, delta: Array, mask: Any, *rest: Any) -> Any:
        *arrays, most, length, last = rest
        (frames,) = kernel(encodings, durations, delta, mask, *arrays, length, last)
        total = _totals(_spans(durations, mask)[0])
        lengths = jnp.minimum(total, jnp.uint32(length) if most is None else most)
        return frames, lengths.astype(index_dtype())

    return both


def expand_in_chunks(
    encodings: Array,
    durations: Array,
    delta: Array,
    mask: Array | None,
    sizes: Int[Array, " rank"],
    length: int,
    rows: int,
) -> tuple[Float[Array, "rows ..."]]:
    """The frames within the true `sizes` of a padded batch, as the first rows of a table.

    It makes a few frames of every example at a time, so the padded result is never held whole.
    """
    axis, step = len(sizes) - 1, -(-length // _CHUNKS)
    tokens = _tokens(encodings, durations, mask, axis)
    series = unpadded_rows(list(sizes[:-1]), encodings.shape[:axis])[..., None]

    def write(i: Array, table: Array) -> Array:
        frames = i * step + jnp.arange(step, dtype=jnp.int32)
        chunk = jnp.moveaxis(
            _attend(tokens, delta, frames.astype(jnp.uint32)), durations.ndim - 1, axis
        )
        real = (series >= 0) & (frames < sizes[-1])
        return put(table, series * sizes[-1] + frames, chunk.astype(table.dtype), real)

    table = jnp.zeros((rows, *encodings.shape[axis + 1 :]), encodings.dtype)
    return (lax.fori_loop(jnp.int32(0), jnp.int32(_CHUNKS), write, table),)
