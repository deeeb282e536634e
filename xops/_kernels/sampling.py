"""The sampler's kernel, which picks the way to draw from each row, and the checks of its draws."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import cumulative, filters, lanes, race, wide
from xops._kernels.batch import LONG_ROW, each_row
from xops._kernels.common import index_dtype
from xops._kernels.control import Pace
from xops._kernels.filters import Options
from xops._kernels.noise import Stream, open_stream
from xops._kernels.preparing import Input, first_maximum, prepare
from xops._kernels.weights import (
    Row,
    block_maxima,
    block_width,
    real,
    sharpness_of,
)


class Draws(NamedTuple):
    samples: int | None
    replace: bool
    method: str
    seed_in_words: bool
    step_in_words: bool


def _draw_unfiltered(x: Array, options: Options, stream: Stream, pace: Pace) -> Array:
    """One pass over a long row, not two: the first block's maximum stands in for the row's."""
    assert options.temperature is not None
    guess = Row(x, real(x[: block_width(x.shape[0])]).max(), sharpness_of(options.temperature))

    def measure() -> tuple[Array, Array]:
        row = dataclasses.replace(guess, top=block_maxima(x).max())
        return row.top, row.masses()

    masses = lanes.masses(guess)
    # Larger exponents would round more coarsely.
    top, masses = pace.when(~(masses.sum() < 1e15), measure, (guess.top, masses))
    row = dataclasses.replace(guess, top=top)
    drawn = race.race(row, masses, None, stream, options.temperature == 0)
    return jnp.where(options.are_valid(), drawn, -1)


def _draw_row(
    x: Array, options: Options, stream: Stream, given: Input, draws: Draws, pace: Pace
) -> Array:
    classes, count = x.shape[0], draws.samples
    single = count in (None, 1)
    plain = not given.probs and all(option is None for option in options[1:])
    if single and plain and classes >= LONG_ROW and not pace.lockstep:
        return _draw_unfiltered(x, options, stream, pace)
    row, maxima, options, greedy, valid = prepare(
        x, options, given.probs, not (single or draws.replace)
    )
    if count is None or count == 1:
        drawn = race.filtered(row, maxima, options, stream, greedy, given, pace)
        return jnp.where(valid, drawn, -1)

    cut = filters.exact_cut(row, maxima, options, given.shortlist, pace)
    width = block_width(classes)
    if not draws.replace:
        return jnp.where(valid & ~greedy, race.distinct(row, cut, stream, count, pace), -1)
    if draws.method == "iid" and count * (classes // width + width) <= 2 * classes:
        masses, turns = row.masses(cut), jnp.arange(count, dtype=jnp.int32)
        drawn = jax.vmap(lambda turn: race.race(row, masses, cut, stream, greedy, turn))(turns)
    else:
        drawn = cumulative.draw(row, cut, stream, count, draws.method, pace)
        if options.temperature is not None:
            drawn = jnp.where(greedy & (drawn >= 0), first_maximum(row, maxima), drawn)
    return jnp.where(valid, drawn, -1)


def _words(x: Array, in_words: bool) -> wide.Wide:
    if not in_words:
        return wide.from_integer(x)
    x = x.astype(jnp.uint32)
    if x.shape[-1] == 4:
        x = x[..., :2] ^ (x[..., 2:] * 3)
    return wide.Wide(x[..., 0], x[..., 1])


def categorical(x: Array, seed: Array, step: Array, *rest: Any) -> tuple[Array]:
    *options, given, draws = rest
    x, options = lax.stop_gradient((x, options))
    batch = x.shape[:-1]
    shape = batch if draws.samples is None else (*batch, draws.samples)
    if 0 in (*x.shape, *shape) or (not draws.replace and (draws.samples or 1) > x.shape[-1]):
        return (jnp.full(shape, -1, index_dtype()),)
    seeds = _words(seed, draws.seed_in_words)
    # One seed gives each row a stream of its own. A seed for each row knows nothing of its place.
    rows = jnp.zeros(batch, jnp.uint32)
    if not seeds.low.ndim:
        rows = jnp.arange(math.prod(batch), dtype=jnp.uint32).reshape(batch)
    streams = open_stream(seeds, _words(step, draws.step_in_words), rows)
    streams = jax.tree.map(lambda word: jnp.broadcast_to(word, batch), streams)

    def one(x: Array, options: Options, stream: Stream, pace: Pace) -> Array:
        return _draw_row(x, options, stream, given, draws, pace)

    # The way to draw many depends on the row's length, which must then stay as it is.
    nothing = given.nothing if draws.samples in (None, 1) else None
    drawn = each_row(one, x, Options(*options), nothing, streams)
    return (drawn.reshape(shape).astype(index_dtype()),)


def survey(x: Array, samples: Array) -> tuple[Array, Array]:
    """Whether any row failed, and whether the first classes could be probabilities."""
    head = real(x[..., :8])
    return jnp.any(samples < 0), jnp.all((head >= 0) & (head <= 1))


def look_like_probabilities(x: Array, tolerance: float) -> tuple[Array]:
    x = real(x)
    rows = jnp.all((x >= 0) & (x <= 1), -1) & (jnp.abs(x.sum(-1) - 1) <= tolerance)
    return (jnp.all(rows) & jnp.any((x > 0).sum(-1) > 1),)
