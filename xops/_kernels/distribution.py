"""The filtered distribution itself: its logits, and the log-probabilities of draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import filters
from xops._kernels.batch import each_row
from xops._kernels.control import Pace
from xops._kernels.filters import Options
from xops._kernels.preparing import Input, Prepared, first_maximum, prepare
from xops._kernels.weights import (
    Row,
    at_least,
    block_sums,
    real,
)


def _kept(
    x: Array, options: Options, given: Input, pace: Pace, strict: bool = False
) -> tuple[Prepared, Array]:
    """A row without gradients, and its cut."""
    prepared = prepare(*lax.stop_gradient((x, options)), given.probs, strict=strict)
    cut = filters.exact_cut(prepared.row, prepared.maxima, prepared.options, given.shortlist, pace)
    return prepared, filters.no_cut(prepared.row) if cut is None else cut


def filter_logits(x: Array, *rest: Any) -> tuple[Array]:
    *options, given = rest
    if 0 in x.shape:
        return (real(x),)

    def one(x: Array, options: Options, pace: Pace) -> Array:
        (row, maxima, _, greedy, valid), cut = _kept(x, options, given, pace, strict=True)
        x, classes = real(x), jnp.arange(row.classes, dtype=jnp.int32)
        dropped = jnp.where(greedy, classes != first_maximum(row, maxima), x < cut)
        # A row with NaN or +inf stays as it is, for the sampler to refuse.
        broken = row.top == jnp.inf
        dropped = (dropped & ~broken) | (x == -jnp.inf)
        assert options.temperature is not None
        # -inf must not reach the division, or the temperature's gradient is NaN.
        scaled = jnp.where(dropped, 0, x) / jnp.where(greedy | broken, 1, options.temperature)
        return jnp.where(valid, jnp.where(dropped, -jnp.inf, scaled), jnp.nan)

    return (each_row(one, x, Options(*options), given.nothing)[..., : x.shape[-1]],)


def logprobs(x: Array, samples: Array, *rest: Any) -> tuple[Array]:
    """The log-probabilities of `samples` under the filtered distribution. NaN for -1."""
    *options, given = rest
    if 0 in (*x.shape, *samples.shape):
        return (jnp.full(samples.shape, jnp.nan, jax.eval_shape(real, x).dtype),)

    def one(x: Array, options: Options, drawn: Array, pace: Pace) -> Array:
        (row, _, _, greedy, _), cut = _kept(x, options, given, pace)
        good = jnp.all(drawn >= 0)
        # A bad row's NaN must not spread to the gradients of what it shares with other rows.
        x, top = jnp.where(good, real(x), 1), jnp.where(good, row.top, 1)
        if row.sharpness is None:
            total = Row(x, top, None).masses().sum()
            return jnp.where(good, jnp.log(x[drawn]) - jnp.log(top) - jnp.log(total), jnp.nan)
        if given.probs:
            logs = jnp.log(jnp.where(x > 0, x, 1))
            x = jnp.where(good, row.values, 1) + (logs - lax.stop_gradient(logs))
        temperature = 1 if options.temperature is None else options.temperature
        temperature = jnp.where(greedy | ~good, 1, temperature)
        # Rounding at the very edge of top-p must not disown a class that was drawn.
        cut = lax.stop_gradient(jnp.minimum(jnp.where(good, cut, 0), x[drawn].min()))
        sharpness, filters_are_off = 1 / temperature, all(o is None for o in options[1:])

        def weigh(values: Array) -> Array:
            weights = jnp.exp(jnp.maximum(values - top, -1e30) * sharpness)
            if filters_are_off:
                return weights
            return weights * at_least(lax.stop_gradient(values), cut)

        total = block_sums(x, weigh).sum()
        found = jnp.where(greedy, 0, (x[drawn] - top) / temperature - jnp.log(total))
        return jnp.where(good, found, jnp.nan)

    return (each_row(one, x, Options(*options), given.nothing, samples),)
