"""The sampler's kernel: Gumbel-max, rejection sampling, Gumbel-top-k and the inverse CDF."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from xops import _u64 as u64
from xops._kernels import index_dtype, take
from xops._sampling import filters
from xops._sampling.batching import LONG_ROW, Control, Options, each_row, varying_like
from xops._sampling.blocks import (
    Row,
    block_classes,
    block_maxima,
    block_width,
    invert_temperature,
    just_above,
    largest,
    masses_by_lanes,
    real,
)
from xops._sampling.distribution import logprobs
from xops._sampling.filters import Input, first_maximum, prepare
from xops._sampling.random import Stream, as_u64, open_stream
from xops._u64 import U64

# Each round of top-p discards a uniform share of the mass. Eight leave one row in 10**7 to the
# search at p = 0.5, and one in 400 at p = 0.1.
_ROUNDS = 8
_NOBODY = 2**31 - 1
_SCALE_BITS = 30


def _winner(weights: Array, names: Array, noise: Array, greedy: Array) -> Array:
    scores = jnp.where(greedy, jnp.sign(weights), weights / noise.astype(weights.dtype))
    return jnp.where(scores == scores.max(), names, _NOBODY).min()


def _gumbel_max(
    row: Row,
    masses: Array,
    threshold: Array | None,
    stream: Stream,
    greedy: Array,
    turn: Array | int = 0,
    blocks: Array | None = None,
) -> Array:
    """A class from `threshold` up, given the masses of all blocks or of `blocks`. -1 for a bad row.

    The largest `weight / exponential` wins: first among the blocks, and then within the winner.
    That takes little noise, and forms no running sum in which a rare class would lose digits.
    """
    if blocks is None:
        blocks = jnp.arange(masses.shape[0], dtype=jnp.int32)
    block = blocks[0]
    if blocks.shape[0] > 1:
        block = _winner(masses, blocks, stream.exponential(2 * turn, blocks), greedy)
    classes = block_classes(block, row.classes)
    weights = row.weigh(row.at(classes), threshold)
    drawn = _winner(weights, classes, stream.exponential(2 * turn + 1, classes), greedy)
    return jnp.where(_has_mass(masses), drawn, -1)


def _has_mass(masses: Array) -> Array:
    total = masses.sum()
    return (total > 0) & (total < jnp.inf)


def _rejection_sample(
    row: Row, threshold: Array | None, top_p: Array, stream: Stream, greedy: Array, control: Control
) -> tuple[Array, Array]:
    """Top-p with no sort: draw, weigh what is likelier, and if that is too much, draw from it.

    Gives the last class drawn, and whether even that one was outside the nucleus.
    """
    masses = row.masses()
    goal = jnp.where(top_p < 1, masses.sum() * top_p * (1 - filters.SLACK), jnp.inf)
    if threshold is None:
        threshold = filters.no_threshold(row)
    else:
        masses = row.masses(threshold)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        turn, threshold, masses, _, _ = state
        drawn = _gumbel_max(row, masses, threshold, stream, greedy, turn)
        threshold = just_above(row.at(drawn))
        masses = row.masses(threshold)
        likelier = masses.sum()
        rejected = (drawn >= 0) & (likelier >= goal) & (likelier > 0)
        return turn + 1, threshold, masses, drawn, rejected

    state: tuple[Array, ...] = (jnp.int32(0), threshold, masses, jnp.int32(-1), jnp.array(True))
    state = varying_like(goal + stream.key.low.astype(goal.dtype) + threshold, state)
    *_, drawn, outside = control.repeat(lambda s: s[-1] & (s[0] < _ROUNDS), attempt, state, _ROUNDS)
    return drawn, outside


def _draw_one(
    row: Row,
    maxima: Array,
    options: Options,
    stream: Stream,
    greedy: Array,
    given: Input,
    control: Control,
) -> Array:
    """One draw. Its course depends on this row's options alone, whatever its neighbours ask for."""
    by_min_p = filters.min_p_threshold(row, options.min_p)
    top_k, top_p = options.top_k, options.top_p
    if top_k is None and top_p is None:
        return _gumbel_max(row, row.masses(by_min_p), by_min_p, stream, greedy)
    lowest = filters.no_threshold(row) if by_min_p is None else by_min_p
    drawn, pending, turn = jnp.int32(-1), jnp.array(True), jnp.int32(0)
    if top_k is not None and not control.in_lockstep:
        candidates = filters.top_candidates(row, maxima, options, given.candidates)
        threshold, pending = jnp.maximum(candidates.threshold, lowest), ~candidates.settled
        drawn = _gumbel_max(
            row, candidates.masses(row, threshold), threshold, stream, greedy, 0, candidates.blocks
        )
    if top_p is not None and top_k is None:
        drawn, pending = _rejection_sample(row, by_min_p, top_p, stream, greedy, control)
        turn += _ROUNDS
    elif top_p is not None and top_k is not None and not given.all_top_k:
        drawn, pending = control.when(
            top_k <= 0,
            lambda: _rejection_sample(row, by_min_p, top_p, stream, greedy, control),
            (drawn, pending),
        )
        turn = jnp.where(top_k <= 0, _ROUNDS, turn)

    def by_search() -> Array:
        threshold = jnp.maximum(filters.bisect_threshold(row, options, pending, control), lowest)
        return _gumbel_max(row, row.masses(threshold), threshold, stream, greedy, turn)

    return control.when(pending, by_search, drawn)


def _gumbel_top_k(
    row: Row, threshold: Array | None, stream: Stream, count: int, control: Control
) -> Array:
    """`count` distinct classes in order of drawing, or -1 if there are too few."""
    assert row.inverse_temperature is not None
    classes = jnp.arange(row.classes, dtype=jnp.int32)
    values = real(row.values)
    allowed = (
        values > -jnp.inf if threshold is None else (values > -jnp.inf) & (values >= threshold)
    )
    # In logarithms, so that weights too small for a float still come in order.
    logs = jnp.maximum((values - row.max) * row.inverse_temperature, jnp.finfo(values.dtype).min)
    noise = -jnp.log(stream.exponential(0, classes)).astype(values.dtype)
    scores = jnp.where(allowed, logs + noise, -jnp.inf)

    def by_sorting() -> Array:
        lost = noise - (scores - logs)
        return lax.sort((-scores, -lost, classes), num_keys=2)[2][:count]

    if control.in_lockstep or 16 * count > row.classes:
        drawn = by_sorting()
    else:
        best, drawn = largest(scores, count)
        # Far below the row_max, rounding swallows the noise, and ties would go to the lower class.
        drawn = control.when(best[-1] < -256, by_sorting, drawn)
    enough = jnp.sum(allowed, dtype=jnp.int32) >= count
    return jnp.where(enough & _has_mass(row.masses()), drawn, -1)


def _positions(stream: Stream, count: int, method: str) -> U64:
    """Where the draws fall, as fractions of 2**64."""
    draws = jnp.arange(count, dtype=jnp.uint32)
    uniform = stream.bits(0, jnp.zeros(1, jnp.uint32) if method == "systematic" else draws)
    if method == "iid":
        return uniform
    stratum = u64.constant((2**64 - 1) // count)
    start = u64.product(draws, stratum.low)
    start = U64(start.high + draws * stratum.high, start.low)
    return u64.add(start, u64.fraction_of(uniform, stratum))


def _passed(ends: U64, targets: U64, control: Control) -> Array:
    """How many of the ascending `ends` each target has reached. The last is above them all."""
    bits = (ends.high.shape[0] - 1).bit_length()
    # A table of where each value of the leading bits starts saves most of the binary search.
    shift = max(_SCALE_BITS - bits, 0)
    cells = (ends.high >> shift).astype(jnp.int32) + 1
    starts = jnp.zeros((1 << bits) + (1 << bits >> 10) + 3, jnp.int32)
    starts = jnp.cumsum(starts.at[cells].add(1, indices_are_sorted=True), dtype=jnp.int32)
    cell = (targets.high >> shift).astype(jnp.int32)
    count = take(starts, cell)
    widest = (take(starts, cell + 1) - count).max()

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, step = state
        end = U64(*(take(word, count + step - 1) for word in ends))
        return jnp.where(u64.less(targets, end), count, count + step), step >> 1

    step = jnp.where(widest > 0, 1 << (31 - lax.clz(widest)), 0)
    return control.repeat(lambda state: state[1] > 0, halve, (count, step), bits + 1)[0]


def _inverse_cdf(
    row: Row, threshold: Array | None, stream: Stream, count: int, method: str, control: Control
) -> Array:
    """Many draws, from a running sum in 62-bit fixed point: float32 stops at 2**24 terms."""
    masses = row.masses(threshold)
    shares = row.weigh(row.values, threshold) * (2.0**_SCALE_BITS / masses.sum())
    ends = u64.running_sum(u64.from_float(shares))
    targets = u64.fraction_of(_positions(stream, count, method), U64(ends.high[-1], ends.low[-1]))
    return jnp.where(_has_mass(masses), _passed(ends, targets, control), -1)


class Draws(NamedTuple):
    samples: int | None
    replace: bool
    method: str
    seed_in_words: bool
    step_in_words: bool


def _draw_unfiltered(x: Array, options: Options, stream: Stream, control: Control) -> Array:
    """One pass over a long row, not two: the first block's maximum stands in for the row's."""
    assert options.temperature is not None
    guess = Row(
        x, real(x[: block_width(x.shape[0])]).max(), invert_temperature(options.temperature)
    )

    def measure() -> tuple[Array, Array]:
        row = dataclasses.replace(guess, max=block_maxima(x).max())
        return row.max, row.masses()

    masses = masses_by_lanes(guess)
    # Larger exponents would round more coarsely.
    row_max, masses = control.when(~(masses.sum() < 1e15), measure, (guess.max, masses))
    row = dataclasses.replace(guess, max=row_max)
    drawn = _gumbel_max(row, masses, None, stream, options.temperature == 0)
    return jnp.where(options.are_valid(), drawn, -1)


def _draw_row(
    x: Array, options: Options, stream: Stream, given: Input, draws: Draws, control: Control
) -> Array:
    classes, count = x.shape[0], draws.samples
    single = count in (None, 1)
    plain = not given.probs and all(option is None for option in options[1:])
    if single and plain and classes >= LONG_ROW and not control.in_lockstep:
        return _draw_unfiltered(x, options, stream, control)
    row, maxima, options, greedy, valid = prepare(
        x, options, given.probs, not (single or draws.replace)
    )
    if count is None or count == 1:
        drawn = _draw_one(row, maxima, options, stream, greedy, given, control)
        return jnp.where(valid, drawn, -1)

    threshold = filters.find_threshold(row, maxima, options, given.candidates, control)
    width = block_width(classes)
    if not draws.replace:
        return jnp.where(valid & ~greedy, _gumbel_top_k(row, threshold, stream, count, control), -1)
    if draws.method == "iid" and count * (classes // width + width) <= 2 * classes:
        masses, turns = row.masses(threshold), jnp.arange(count, dtype=jnp.int32)
        drawn = jax.vmap(lambda turn: _gumbel_max(row, masses, threshold, stream, greedy, turn))(
            turns
        )
    else:
        drawn = _inverse_cdf(row, threshold, stream, count, draws.method, control)
        if options.temperature is not None:
            drawn = jnp.where(greedy & (drawn >= 0), first_maximum(row, maxima), drawn)
    return jnp.where(valid, drawn, -1)


def _draw(
    x: Array,
    seed: Array,
    step: Array,
    first_row: Array | None,
    options: Options,
    given: Input,
    draws: Draws,
) -> Int[Array, "..."]:
    x, options = lax.stop_gradient((x, options))
    batch = x.shape[:-1]
    shape = batch if draws.samples is None else (*batch, draws.samples)
    if 0 in (*x.shape, *shape) or (not draws.replace and (draws.samples or 1) > x.shape[-1]):
        return jnp.full(shape, -1, index_dtype())
    seeds = as_u64(seed, draws.seed_in_words)
    # One seed gives each row a stream of its own. A seed for each row knows nothing of its place.
    rows = jnp.zeros(batch, jnp.uint32)
    if not seeds.low.ndim:
        rows = jnp.arange(math.prod(batch), dtype=jnp.uint32).reshape(batch)
        rows = rows if first_row is None else rows + first_row
    streams = open_stream(seeds, as_u64(step, draws.step_in_words), rows)
    streams = jax.tree.map(lambda word: jnp.broadcast_to(word, batch), streams)

    def one(x: Array, options: Options, stream: Stream, control: Control) -> Array:
        return _draw_row(x, options, stream, given, draws, control)

    # The way to draw many depends on the row's length, which must then stay as it is.
    nothing = given.nothing if draws.samples in (None, 1) else None
    drawn = each_row(one, x, options, nothing, streams)
    return drawn.reshape(shape).astype(index_dtype())


def probability_tolerance(dtype: Any) -> float:
    return max(1e-3, 2 * float(jnp.finfo(dtype).eps))


def survey(x: Array, samples: Array, probs: bool) -> Int[Array, "2"]:
    """The first bad row or -1, and whether the first row of logits looks like probabilities."""
    if 0 in samples.shape:
        return jnp.array([-1, 0], jnp.int32)
    failed = (samples < 0).reshape(math.prod(x.shape[:-1]), -1).any(1)
    suspect = jnp.array(False)
    if not probs and not (type(x.shape[-1]) is int and x.shape[-1] < 3):
        row = real(x[(0,) * (x.ndim - 1)])
        total = jnp.where((row >= 0) & (row <= 1), row, 2).sum()
        suspect = jnp.abs(total - 1) <= 2 * probability_tolerance(x.dtype)
    return jnp.stack([jnp.where(failed.any(), failed.argmax(), -1), suspect]).astype(jnp.int32)


def categorical(
    x: Array, seed: Array, step: Array, first_row: Array | None, *rest: Any
) -> tuple[Array, ...]:
    """The draws; if asked for, their log-probabilities; and with `check`, a status."""
    *options, given, draws, with_logprobs, check = rest
    samples = _draw(x, seed, step, first_row, Options(*options), given, draws)
    results = (samples, *(logprobs(x, *options, samples, given) if with_logprobs else ()))
    return (*results, survey(x, samples, given.probs)) if check else results
