"""The filtered distribution itself: its logits, and the log-probabilities of draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import take_often
from xops._sampling.batching import Control, Options, each_row
from xops._sampling.blocks import Row, at_least, block_sums, real
from xops._sampling.filters import dropped_classes, threshold_of


def filter_logits(x: Array, *rest: Any) -> tuple[Array]:
    *options, given = rest
    if 0 in x.shape:
        return (real(x),)

    def one(x: Array, options: Options, control: Control) -> Array:
        prepared, threshold = threshold_of(x, options, given, control, strict=True)
        (row, _, _, greedy, valid), x = prepared, real(x)
        dropped = dropped_classes(prepared, threshold)
        # A row with NaN or +inf stays as it is, for the sampler to refuse.
        broken = row.max == jnp.inf
        dropped = (dropped & ~broken) | (x == -jnp.inf)
        assert options.temperature is not None
        # -inf must not reach the division, or the temperature's gradient is NaN.
        scaled = jnp.where(dropped, 0, x) / jnp.where(greedy | broken, 1, options.temperature)
        return jnp.where(valid, jnp.where(dropped, -jnp.inf, scaled), jnp.nan)

    return (each_row(one, x, Options(*options), given)[..., : x.shape[-1]],)


def _at(x: Array, drawn: Array) -> Array:
    if drawn.size < 4096:
        return x[drawn]
    # One class may take all the draws, and then its gradient is their sum.
    return take_often(x.astype(jax.dtypes.canonicalize_dtype(jnp.float64)), drawn).astype(x.dtype)


def logprobs(x: Array, *rest: Any) -> tuple[Array]:
    """The log-probabilities of `samples` under the filtered distribution. NaN for -1."""
    *options, samples, given = rest
    if 0 in (*x.shape, *samples.shape):
        return (jnp.full(samples.shape, jnp.nan, jax.eval_shape(real, x).dtype),)

    def one(x: Array, options: Options, drawn: Array, control: Control) -> Array:
        (row, _, _, greedy, _), threshold = threshold_of(x, options, given, control)
        good = jnp.all(drawn >= 0)
        # A bad row's NaN must not spread to the gradients of what it shares with other rows.
        x, row_max = jnp.where(good, real(x), 1), jnp.where(good, row.max, 1)
        if row.inverse_temperature is None:
            total = Row(x, row_max, None).masses().sum()
            return jnp.where(
                good, jnp.log(_at(x, drawn)) - jnp.log(row_max) - jnp.log(total), jnp.nan
            )
        if given.probs:
            logs = jnp.log(jnp.where(x > 0, x, 1))
            x = jnp.where(good, row.values, 1) + (logs - lax.stop_gradient(logs))
        temperature = 1 if options.temperature is None else options.temperature
        temperature = jnp.where(greedy | ~good, 1, temperature)
        # Rounding at the very edge of top-p must not disown a class that was drawn.
        threshold = lax.stop_gradient(jnp.minimum(jnp.where(good, threshold, 0), x[drawn].min()))
        inverse_temperature, filters_are_off = 1 / temperature, all(o is None for o in options[1:])

        def weigh(values: Array) -> Array:
            # -inf must not meet the temperature: its gradient would be NaN.
            gaps = jnp.maximum(values - row_max, jnp.finfo(values.dtype).min)
            weights = jnp.where(values > -jnp.inf, jnp.exp(gaps * inverse_temperature), 0)
            if filters_are_off:
                return weights
            return weights * at_least(lax.stop_gradient(values), threshold)

        total = block_sums(x, weigh).sum()
        found = jnp.where(greedy, 0, (_at(x, drawn) - row_max) / temperature - jnp.log(total))
        return jnp.where(good, found, jnp.nan)

    return (each_row(one, x, Options(*options), given, samples),)
