"""The sampler's kernels: they lay out a batch's rows, and pick the way to draw from each."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from interop._mesh import is_spread
from xops._kernels import cumulative, filters, race, wide
from xops._kernels.common import index_dtype, over_batch
from xops._kernels.control import Pace, row_by_row
from xops._kernels.filters import Options
from xops._kernels.noise import Stream, open_stream
from xops._kernels.weights import (
    WIDEST,
    Row,
    at_least,
    block_maxima,
    block_sums,
    block_width,
    logits_of,
    real,
    sharpness_of,
)

# From here a pass over a row costs more than the steps around it.
_LONG_ROW = 8192


class Input(NamedTuple):
    """What is fixed about the data when a kernel is compiled."""

    probs: bool
    shortlist: int
    """The most that `top_k` can be without a search."""

    @property
    def nothing(self) -> float:
        return 0.0 if self.probs else -math.inf


class Draws(NamedTuple):
    samples: int | None
    replace: bool
    method: str
    seed_in_words: bool
    step_in_words: bool


def _row_options(options: Options, x: Array) -> Options:
    """The options in the types that the kernels compute in, one for each row."""
    dtype, batch = jax.eval_shape(real, x).dtype, x.shape[:-1]
    top_k = options.top_k
    if top_k is not None:
        # With every class kept, top-k is off.
        top_k = jnp.where(real(top_k) >= x.shape[-1], 0, jnp.maximum(real(top_k), -1))
        top_k = jnp.where(top_k > 0, options.top_k.astype(jnp.int32), top_k.astype(jnp.int32))  # type: ignore[union-attr]
    cast = Options(*(None if o is None else o.astype(dtype) for o in options))._replace(top_k=top_k)
    return jax.tree.map(lambda option: jnp.broadcast_to(option, batch), cast)


class _Prepared(NamedTuple):
    row: Row
    maxima: Array
    options: Options
    greedy: Array
    valid: Array


def _prepare(x: Array, options: Options, probs: bool, logarithms: bool = False) -> _Prepared:
    maxima, valid = block_maxima(x), options.are_valid()
    top = maxima.max()
    if probs:
        # XLA divides by way of a reciprocal, which must not be subnormal.
        top = jnp.minimum(top, jnp.finfo(top.dtype).max / 16)
        valid &= block_sums(x, lambda p: jnp.minimum(p, 0)).sum() >= 0
        if not logarithms and all(option is None for option in options):
            return _Prepared(Row(x, top, None), maxima, options, jnp.array(False), valid)
        valid &= (top > 0) & (Row(x, top, None).masses().sum() < jnp.inf)
        x = logits_of(real(x), top)
        maxima = block_maxima(x)
        top = maxima.max()
    temperature = jnp.ones_like(top) if options.temperature is None else options.temperature
    greedy = temperature == 0
    if options.top_k is not None:
        # The shortlist is the quickest way to the maximum too.
        options = options._replace(top_k=jnp.where(greedy, 1, options.top_k))
    return _Prepared(Row(x, top, sharpness_of(temperature)), maxima, options, greedy, valid)


def _draw_unfiltered(x: Array, options: Options, stream: Stream, pace: Pace) -> Array:
    """One pass over a long row, not two: the first block's maximum stands in for the row's."""
    assert options.temperature is not None
    guess = Row(x, real(x[: block_width(x.shape[0])]).max(), sharpness_of(options.temperature))

    def measure() -> tuple[Array, Array]:
        row = dataclasses.replace(guess, top=block_maxima(x).max())
        return row.top, row.masses()

    masses = guess.masses()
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
    if single and plain and classes >= _LONG_ROW and not pace.lockstep:
        return _draw_unfiltered(x, options, stream, pace)
    row, maxima, options, greedy, valid = _prepare(
        x, options, given.probs, not (single or draws.replace)
    )
    if count is None or count == 1:
        if options.top_k is not None and not pace.lockstep:
            # Top-k reads only the best blocks, and so would miss a NaN in another. The barrier
            # keeps XLA from writing out a float32 copy of half-precision logits: twice the time.
            broken = jnp.isnan(block_sums(lax.optimization_barrier(row.values), real))
            # Tied to the maxima, this pass does not compete with top-k for the threads.
            maxima, valid = jnp.where(broken, jnp.inf, maxima), valid & ~broken.any()
        drawn = race.filtered(row, maxima, options, stream, greedy, given.shortlist, pace)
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
            drawn = jnp.where(greedy & (drawn >= 0), _first_maximum(row, maxima), drawn)
    return jnp.where(valid, drawn, -1)


def _first_maximum(row: Row, maxima: Array) -> Array:
    width = block_width(row.classes)
    start = lax.argmax(maxima, 0, jnp.int32) * width
    return start + lax.argmax(row.at(start + jnp.arange(width, dtype=jnp.int32)), 0, jnp.int32)


def _in_whole_blocks(x: Array, nothing: float) -> Array:
    """Pads long rows on a mesh, so that no block straddles two devices in any later pass."""
    if not is_spread(x) or block_width(x.shape[-1]) < WIDEST:
        return x
    extra = -x.shape[-1] % (WIDEST * jax.typeof(x).sharding.mesh.size)
    return jnp.pad(real(x), [(0, 0)] * (x.ndim - 1) + [(0, extra)], constant_values=nothing)


def _each_row(
    fn: Callable[..., Any], x: Array, options: Options, nothing: float | None, *rest: Any
) -> Any:
    """`fn(row, options, *rest, pace)` over the batch. Rows may be padded with `nothing`."""
    pace, batch = Pace(is_spread(x)), x.shape[:-1]

    def one(*args: Any) -> Any:
        return fn(*args, pace)

    args = (x if nothing is None else _in_whole_blocks(x, nothing), _row_options(options, x), *rest)
    searches = options.top_p is not None and options.top_k is None
    if searches and batch and x.shape[-1] >= _LONG_ROW and not pace.lockstep:
        return row_by_row(one, batch, *args)
    return over_batch(one, len(batch))(*args)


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
    drawn = _each_row(one, x, Options(*options), nothing, streams)
    return (drawn.reshape(shape).astype(index_dtype()),)


def _kept(x: Array, options: Options, given: Input, pace: Pace) -> tuple[_Prepared, Array]:
    """A row without gradients, and its cut."""
    prepared = _prepare(*lax.stop_gradient((x, options)), given.probs)
    cut = filters.exact_cut(prepared.row, prepared.maxima, prepared.options, given.shortlist, pace)
    return prepared, filters.no_cut(prepared.row) if cut is None else cut


def filter_logits(x: Array, *rest: Any) -> tuple[Array]:
    *options, given = rest
    if 0 in x.shape:
        return (real(x),)

    def one(x: Array, options: Options, pace: Pace) -> Array:
        (row, maxima, _, greedy, valid), cut = _kept(x, options, given, pace)
        x, classes = real(x), jnp.arange(row.classes, dtype=jnp.int32)
        dropped = jnp.where(greedy, classes != _first_maximum(row, maxima), x < cut)
        dropped = (dropped & (x < jnp.inf)) | (x == -jnp.inf)
        # -inf must not reach the division, or the temperature's gradient is NaN.
        assert options.temperature is not None
        scaled = jnp.where(dropped, 0, x) / jnp.where(greedy, 1, options.temperature)
        return jnp.where(valid, jnp.where(dropped, -jnp.inf, scaled), jnp.nan)

    return (_each_row(one, x, Options(*options), given.nothing)[..., : x.shape[-1]],)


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
            return (
                weights if filters_are_off else weights * at_least(lax.stop_gradient(values), cut)
            )

        total = block_sums(x, weigh).sum()
        found = jnp.where(greedy, 0, (x[drawn] - top) / temperature - jnp.log(total))
        return jnp.where(good, found, jnp.nan)

    return (_each_row(one, x, Options(*options), given.nothing, samples),)


def survey(x: Array, samples: Array) -> tuple[Array, Array]:
    """Whether any row failed, and whether the first classes could be probabilities."""
    head = real(x[..., :8])
    return jnp.any(samples < 0), jnp.all((head >= 0) & (head <= 1))


def look_like_probabilities(x: Array, tolerance: float) -> tuple[Array]:
    x = real(x)
    rows = jnp.all((x >= 0) & (x <= 1), -1) & (jnp.abs(x.sum(-1) - 1) <= tolerance)
    return (jnp.all(rows) & jnp.any((x > 0).sum(-1) > 1),)
