"""The filtered distribution itself: its logits, and the log-probabilities of draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import take_often
from xops._sampling.blocks import Cut, Row, block_sums, real
from xops._sampling.filters import final_cut, find_cut, prepare
from xops._sampling.rows import Options, Steps, choose, each_row, in_whole_blocks


def may_stop(options: Options, steps: Steps) -> Steps | None:
    """For `each_row`. With top-k the shortlist settles most rows, which is quicker together."""
    return steps if options.top_p is not None and options.top_k is None else None


def filter_logits(x: Array, *rest: Any) -> tuple[Array]:
    options, steps = Options(*rest[:-1]), rest[-1].for_data(x)
    if 0 in x.shape:
        return (real(x),)

    def one(x: Array, options: Options) -> Array:
        prepared, x = prepare(x, options, probs=False), real(x)
        kept = final_cut(prepared, steps).keeps(x, lax.iota(jnp.int32, len(x)))
        # A row with NaN or +inf stays as it is, for the sampler to refuse.
        broken = prepared.row.max == jnp.inf
        dropped = ~(kept | broken) | (x == -jnp.inf)
        assert options.temperature is not None
        # -inf must not reach the division, or the temperature's gradient is NaN.
        scaled = jnp.where(dropped, 0, x) / jnp.where(
            prepared.greedy | broken, 1, options.temperature
        )
        return jnp.where(options.are_valid(), jnp.where(dropped, -jnp.inf, scaled), jnp.nan)

    filtered = each_row(one, in_whole_blocks(x), options, may_stop=may_stop(options, steps))
    return (filtered[..., : x.shape[-1]],)


def including(cut: Cut, row: Row, drawn: Array) -> Cut:
    """Rounding at the very edge of top-p must not disown a class that was drawn."""
    values = row.at(drawn)
    least = Cut(values.min(), jnp.where(values == values.min(), drawn, -1).max().astype(jnp.int32))
    return choose(cut.keeps(*least), cut, least)


def _at(x: Array, drawn: Array) -> Array:
    if drawn.size < 4096:
        return x[drawn]
    # One class may take all the draws, and then its gradient is their sum.
    return take_often(x.astype(jax.dtypes.canonicalize_dtype(jnp.float64)), drawn).astype(x.dtype)


def logprobs(x: Array, *rest: Any) -> tuple[Array]:
    """The log-probabilities of `samples` under the filtered distribution. NaN for -1."""
    *arrays, samples, probs, steps = rest
    options, steps = Options(*arrays), steps.for_data(x)
    if 0 in (*x.shape, *samples.shape):
        return (jnp.full(samples.shape, jnp.nan, jax.eval_shape(real, x).dtype),)

    def one(x: Array, options: Options, drawn: Array) -> Array:
        prepared, good = prepare(x, options, probs), jnp.all(drawn >= 0)
        row, greedy, cut = prepared.row, prepared.greedy, find_cut(prepared, steps)
        # A bad row's NaN must not spread to the gradients of what it shares with other rows.
        x, row_max = jnp.where(good, real(x), 1), jnp.where(good, row.max, 1)
        if row.inverse_temperature is None:
            total = Row(x, row_max, None).masses().sum()
            return jnp.where(
                good, jnp.log(_at(x, drawn)) - jnp.log(row_max) - jnp.log(total), jnp.nan
            )
        if probs:
            logs = jnp.log(jnp.where(x > 0, x, 1))
            x = jnp.where(good, row.values, 1) + (logs - lax.stop_gradient(logs))
        temperature = 1 if options.temperature is None else options.temperature
        temperature = jnp.where(greedy | ~good, 1, temperature)
        inverse_temperature, cut = 1 / temperature, cut and including(cut, row, drawn)

        def weigh(values: Array, ids: Array) -> Array:
            # -inf must not meet the temperature: its gradient would be NaN.
            gaps = jnp.maximum(values - row_max, jnp.finfo(values.dtype).min)
            kept = (values > -jnp.inf) & (True if cut is None else cut.keeps(values, ids) | ~good)
            return jnp.where(kept, jnp.exp(gaps * inverse_temperature), 0)

        total = block_sums(x, weigh).sum()
        found = jnp.where(greedy, 0, (_at(x, drawn) - row_max) / temperature - jnp.log(total))
        return jnp.where(good, found, jnp.nan)

    rows = in_whole_blocks(x, probs)
    return (each_row(one, rows, options, samples, may_stop=may_stop(options, steps)),)
