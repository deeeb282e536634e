"""The kernel of `categorical`: opens each row's random stream, draws, and reports on bad rows."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from interop._extend import by_platform
from xops._kernels import index_dtype, regrouped
from xops._sampling import filters, many, single
from xops._sampling.blocks import LONG_ROW, block_width, real
from xops._sampling.random import SeedForm, Seeds, Stream, open_streams
from xops._sampling.ranking import first_maximum
from xops._sampling.rows import Options, Steps, each_row, in_whole_blocks
from xops._sampling.single import BAD, UNSETTLED


class Draws(NamedTuple):
    samples: int | None = None
    replace: bool = True
    method: str = "iid"


def _draw_one(x: Array, options: Options, streams: Stream, probs: bool, steps: Steps) -> Array:
    is_plain = not probs and all(option is None for option in options[1:])

    def with_no_filter() -> Array:
        return each_row(functools.partial(single.in_one_pass, steps=steps), x, options, streams)

    def step_by_step() -> Array:
        drawn = jnp.full(x.shape[:-1], UNSETTLED, jnp.int32)
        rest = functools.partial(single.from_whole_row, probs=probs, steps=steps)
        may_stop = steps if options.has_cut else None
        if options.top_k is None or not steps.shortlist:
            return each_row(rest, x, options, streams, drawn, may_stop=may_stop)
        first = functools.partial(single.from_shortlist, probs=probs, steps=steps)
        drawn = each_row(first, x, options, streams)
        if not (steps.rounds or steps.search):
            return drawn
        return steps.when(
            drawn == UNSETTLED,
            lambda: each_row(rest, x, options, streams, drawn, may_stop=may_stop),
            drawn,
        )

    if not (is_plain and steps.branches and x.shape[-1] >= LONG_ROW):
        return step_by_step()
    return by_platform(cpu=with_no_filter, default=step_by_step)


def _draw_many(
    x: Array, options: Options, stream: Stream, probs: bool, steps: Steps, draws: Draws
) -> Array:
    classes, count = x.shape[0], draws.samples
    assert count is not None
    prepared = filters.prepare(x, options, probs, logarithms=not draws.replace)
    (row, maxima, options, greedy, valid), cut = prepared, filters.find_cut(prepared, steps)
    if not draws.replace:
        return jnp.where(valid & ~greedy, many.gumbel_top_k(row, cut, stream, count), BAD)
    width = block_width(classes)
    if draws.method == "iid" and count * (classes // width + width) <= 2 * classes:
        draw = functools.partial(single.gumbel_max, row, row.masses(cut), cut, stream, greedy)
        drawn = jax.vmap(draw)(lax.iota(jnp.int32, count))
    else:
        drawn = many.inverse_cdf(row, cut, stream, count, draws.method, steps)
        if options.temperature is not None:
            drawn = jnp.where(greedy & (drawn >= 0), first_maximum(row, maxima), drawn)
    return jnp.where(valid, drawn, BAD)


def draw(
    x: Array,
    options: Options,
    seeds: Seeds,
    form: SeedForm,
    probs: bool,
    steps: Steps,
    draws: Draws,
) -> Int[Array, "..."]:
    (x, options), batch, steps = lax.stop_gradient((x, options)), x.shape[:-1], steps.for_data(x)
    shape = batch if draws.samples is None else (*batch, draws.samples)
    if 0 in (*x.shape, *shape) or (not draws.replace and (draws.samples or 1) > x.shape[-1]):
        return jnp.full(shape, BAD, index_dtype())
    streams = open_streams(seeds, form, batch)
    if draws.samples in (None, 1):
        drawn = _draw_one(in_whole_blocks(x, probs), options, streams, probs, steps)
    else:
        # The way to draw many depends on the row's length, which must then stay as it is.
        one_row = functools.partial(_draw_many, probs=probs, steps=steps, draws=draws)
        drawn = each_row(one_row, x, options, streams, may_stop=steps)
    return drawn.reshape(shape).astype(index_dtype())


def probability_tolerance(dtype: jnp.dtype) -> float:
    return max(1e-3, 2 * float(jnp.finfo(dtype).eps))


class Status(NamedTuple):
    """What a checked call reads in its one wait."""

    bad_row: int
    """The first, or -1."""
    looks_like_probabilities: bool
    is_misused: bool
    """Whether an argument other than the data holds a bad value."""
    is_unsettled: bool


def survey(x: Array, drawn: Array, probs: bool, misused: Array | bool = False) -> Int[Array, "4"]:
    """A `Status` for the draws from `x`."""
    if 0 in drawn.shape:
        return jnp.array([-1, 0, misused, 0], jnp.int32)
    drawn = drawn.reshape(math.prod(x.shape[:-1]), -1)
    rows = lax.broadcasted_iota(jnp.int32, drawn.shape, 0)
    # One reduction finds the first bad row, or else whether any is unsettled.
    first = jnp.where(drawn == BAD, rows, len(drawn) + (drawn != UNSETTLED)).min()
    suspect = jnp.array(False)
    if not probs and not (type(x.shape[-1]) is int and x.shape[-1] < 3):
        row = real(x[(0,) * (x.ndim - 1)])
        total = jnp.where((row >= 0) & (row <= 1), row, 2).sum()
        suspect = jnp.abs(total - 1) <= 2 * probability_tolerance(x.dtype)
    bad_row = jnp.where(first < len(drawn), first, -1)
    return jnp.array([bad_row, suspect, misused, first == len(drawn)], jnp.int32)


def categorical(x: Array, *rest: Any) -> tuple[Array, ...]:
    """The draws, and with `check` a status."""
    *arrays, form, probs, steps, draws, check = rest
    options, seeds = regrouped(arrays, Options, Seeds)
    samples = draw(x, options, seeds, form, probs, steps, draws)
    return (samples, survey(x, samples, probs)) if check else (samples,)
