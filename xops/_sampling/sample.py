"""The sampler's kernel: opens each row's random stream, draws, and reports on bad rows."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from xops._kernels import index_dtype, regrouped
from xops._sampling import filters, many
from xops._sampling.batching import Control, Input, Options, each_row
from xops._sampling.blocks import block_width, real
from xops._sampling.distribution import logprobs
from xops._sampling.filters import first_maximum, prepare
from xops._sampling.random import SeedForm, Seeds, Stream, open_streams
from xops._sampling.single import draw_one, gumbel_max


class Draws(NamedTuple):
    samples: int | None
    replace: bool
    method: str


def _draw_row(
    x: Array, options: Options, stream: Stream, given: Input, draws: Draws, control: Control
) -> Array:
    classes, count = x.shape[0], draws.samples
    if count is None or count == 1:
        return draw_one(x, options, stream, given, control)
    row, maxima, options, greedy, valid = prepare(
        x, options, given.probs, control, logarithms=not draws.replace
    )
    threshold = filters.find_threshold(row, maxima, options, given, control)
    if not draws.replace:
        drawn = many.gumbel_top_k(row, threshold, stream, count, control)
        return jnp.where(valid & ~greedy, drawn, -1)
    width = block_width(classes)
    if draws.method == "iid" and count * (classes // width + width) <= 2 * classes:
        masses = row.masses(threshold)

        def draw(turn: Array) -> Array:
            return gumbel_max(row, masses, threshold, stream, greedy, control, turn)

        drawn = jax.vmap(draw)(jnp.arange(count, dtype=jnp.int32))
    else:
        drawn = many.inverse_cdf(row, threshold, stream, count, draws.method, control)
        if options.temperature is not None:
            drawn = jnp.where(greedy & (drawn >= 0), first_maximum(row, maxima), drawn)
    return jnp.where(valid, drawn, -1)


def _draw(
    x: Array, options: Options, seeds: Seeds, form: SeedForm, given: Input, draws: Draws
) -> Int[Array, "..."]:
    x, options = lax.stop_gradient((x, options))
    batch = x.shape[:-1]
    shape = batch if draws.samples is None else (*batch, draws.samples)
    if 0 in (*x.shape, *shape) or (not draws.replace and (draws.samples or 1) > x.shape[-1]):
        return jnp.full(shape, -1, index_dtype())

    def one(x: Array, options: Options, stream: Stream, control: Control) -> Array:
        return _draw_row(x, options, stream, given, draws, control)

    # The way to draw many depends on the row's length, which must then stay as it is.
    may_pad = draws.samples in (None, 1)
    drawn = each_row(one, x, options, given, open_streams(seeds, form, batch), may_pad=may_pad)
    return drawn.reshape(shape).astype(index_dtype())


def probability_tolerance(dtype: Any) -> float:
    return max(1e-3, 2 * float(jnp.finfo(dtype).eps))


def survey(x: Array, failed: Array, probs: bool, misused: Any = False) -> Int[Array, "3"]:
    """The first row that failed or -1; whether the first row of logits looks like probabilities;
    and whether another argument holds a bad value.
    """
    if 0 in failed.shape:
        return jnp.array([-1, 0, misused], jnp.int32)
    failed = failed.reshape(math.prod(x.shape[:-1]), -1).any(1)
    suspect = jnp.array(False)
    if not probs and not (type(x.shape[-1]) is int and x.shape[-1] < 3):
        row = real(x[(0,) * (x.ndim - 1)])
        total = jnp.where((row >= 0) & (row <= 1), row, 2).sum()
        suspect = jnp.abs(total - 1) <= 2 * probability_tolerance(x.dtype)
    return jnp.array([jnp.where(failed.any(), failed.argmax(), -1), suspect, misused], jnp.int32)


def categorical(x: Array, *rest: Any) -> tuple[Array, ...]:
    """The draws; if asked for, their log-probabilities; and with `check`, a status."""
    *arrays, form, given, draws, with_logprobs, check = rest
    options, seeds = regrouped(arrays, Options, Seeds)
    samples = _draw(x, options, seeds, form, given, draws)
    results = (samples, *(logprobs(x, *options, samples, given) if with_logprobs else ()))
    return (*results, survey(x, samples < 0, given.probs)) if check else results
