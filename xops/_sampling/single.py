"""One draw from one row: Gumbel-max, and rejection sampling for top-p.

The noise is addressed by turn and class, so a seed draws the same class by any of these routes.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from xops._sampling import filters
from xops._sampling.batching import LONG_ROW, Control, Input, Options, choose, varying_like
from xops._sampling.blocks import (
    Row,
    block_classes,
    block_maxima,
    block_width,
    has_mass,
    invert_temperature,
    just_above,
    real,
    sums_by_lanes,
)
from xops._sampling.filters import Prepared, prepare
from xops._sampling.random import Stream

# Each round of top-p discards a uniform share of the mass. Eight leave one row in 10**7 to the
# search at p = 0.5, and one in 400 at p = 0.1.
_ROUNDS = 8
# A GPU makes this many before it asks whether to go on. They leave one row in 200 at p = 0.9.
_ROUNDS_AHEAD = 2
_NOBODY = 2**31 - 1


def _winner(weights: Array, names: Array, noise: Array, greedy: Array, control: Control) -> Array:
    """The name with the largest `weight / noise`, and among ties the lowest."""
    scores = jnp.where(greedy, jnp.sign(weights), weights / noise.astype(weights.dtype))
    if not control.on_gpu:
        return jnp.where(scores == scores.max(), names, _NOBODY).min()

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return choose((a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])), a, b)

    # One launch. The CPU does not vectorise a reduction of pairs.
    start = (jnp.array(-jnp.inf, scores.dtype), jnp.int32(_NOBODY))
    return lax.reduce((scores, varying_like(scores, names)), start, better, (0,))[1]


def gumbel_max(
    row: Row,
    masses: Array,
    threshold: Array | None,
    stream: Stream,
    greedy: Array,
    control: Control,
    turn: Array | int = 0,
    blocks: Array | None = None,
    noise: Array | None = None,
) -> Array:
    """A class from `threshold` up, given the masses of all blocks or of `blocks`. -1 for a bad row.

    The largest `weight / exponential` wins: first among the blocks, and then within the winner.
    That takes little noise, and forms no running sum in which a rare class would lose digits.
    """
    if blocks is None:
        blocks = jnp.arange(masses.shape[0], dtype=jnp.int32)
    block = blocks[0]
    if blocks.shape[0] > 1:
        noise = stream.exponential(2 * turn, blocks) if noise is None else noise
        block = _winner(masses, blocks, noise, greedy, control)
    classes = block_classes(block, row.classes)
    weights = row.weigh(row.at(classes), threshold)
    drawn = _winner(weights, classes, stream.exponential(2 * turn + 1, classes), greedy, control)
    return jnp.where(has_mass(masses), drawn, -1)


class _Round(NamedTuple):
    turn: Array
    threshold: Array
    masses: Array
    drawn: Array
    rejected: Array


def _rejection_sample(
    prepared: Prepared, by_min_p: Array | None, wanted: Array, stream: Stream, control: Control
) -> tuple[Array, Array]:
    """Top-p with no sort: draw, weigh what is likelier, and if that is too much, draw from it.

    Gives the last class drawn, and whether even that one was outside the nucleus.
    """
    row, top_p, greedy = prepared.row, prepared.options.top_p, prepared.greedy
    assert top_p is not None
    masses, threshold = row.masses(), filters.no_threshold(row)
    goal = jnp.where(top_p < 1, masses.sum() * top_p * (1 - filters.SLACK), jnp.inf)
    if by_min_p is not None:
        masses, threshold = row.masses(by_min_p), by_min_p

    def attempt(last: _Round, noise: Array | None = None) -> _Round:
        drawn = gumbel_max(
            row, last.masses, last.threshold, stream, greedy, control, last.turn, noise=noise
        )
        threshold = just_above(row.at(drawn))
        masses = row.masses(threshold)
        likelier = masses.sum()
        rejected = last.rejected & (drawn >= 0) & (likelier >= goal) & (likelier > 0)
        drawn = jnp.where(last.rejected, drawn, last.drawn)
        return _Round(last.turn + 1, threshold, masses, drawn, rejected)

    last = _Round(jnp.int32(0), threshold, masses, jnp.int32(-1), wanted)
    last = varying_like(goal + stream.key.low.astype(goal.dtype) + threshold, last)
    if not control.on_gpu:
        last = control.repeat(lambda r: r.rejected & (r.turn < _ROUNDS), attempt, last, _ROUNDS)
        return last.drawn, last.rejected
    # One launch makes the blocks' noise for the rounds that ask the host nothing.
    turns = 2 * lax.iota(jnp.int32, _ROUNDS_AHEAD)[:, None]
    for noise in lax.optimization_barrier(
        stream.exponential(turns, lax.iota(jnp.int32, len(masses)))
    ):
        last = attempt(last, noise)
    # It goes on to the end, so that no second branch is needed for the search.
    last = lax.while_loop(lambda r: r.rejected, attempt, last)
    return last.drawn, last.rejected


def _draw_filtered(prepared: Prepared, stream: Stream, given: Input, control: Control) -> Array:
    """Its course depends on this row's options alone, whatever its neighbours ask for."""
    row, maxima, options, greedy, _ = prepared
    top_k, top_p = options.top_k, options.top_p
    by_min_p = filters.min_p_threshold(row, options.min_p)
    lowest = filters.no_threshold(row) if by_min_p is None else by_min_p
    is_off = jnp.array(True) if top_k is None else top_k <= 0
    straight = control.without_waits()

    def draw(threshold: Array | None, turn: Array | int = 0) -> Array:
        return gumbel_max(row, row.masses(threshold), threshold, stream, greedy, control, turn)

    def from_whole_row() -> tuple[Array, Array]:
        if top_p is None:
            return draw(by_min_p), ~is_off
        return _rejection_sample(prepared, by_min_p, is_off, stream, control)

    def from_candidates() -> tuple[Array, Array]:
        candidates = filters.top_candidates(row, maxima, options, given.candidates, control)
        threshold = jnp.maximum(candidates.threshold, lowest)
        masses = candidates.masses(row, threshold, control)
        drawn = gumbel_max(row, masses, threshold, stream, greedy, control, 0, candidates.blocks)
        return drawn, ~candidates.settled

    def by_search() -> Array:
        """For a long run of ties or of rejections, or a large top-k."""
        turn = 0 if top_p is None else jnp.where(is_off, _ROUNDS, 0).astype(jnp.int32)
        threshold = filters.bisect_threshold(row, options, pending, straight)
        return draw(jnp.maximum(threshold, lowest), turn)

    if top_k is None:
        drawn, pending = from_whole_row()
        if top_p is None or control.on_gpu:
            return drawn
    else:
        drawn, pending = jnp.int32(-1), jnp.array(True)
        if not control.on_mesh:
            drawn, pending = from_candidates()
        if not given.all_top_k:
            drawn, pending = straight.when(is_off, from_whole_row, (drawn, pending))
    return control.when(pending, by_search, drawn)


def _draw_in_one_pass(x: Array, options: Options, stream: Stream, control: Control) -> Array:
    """With no filter, the first block's maximum stands in for the row's. It takes a branch."""
    assert options.temperature is not None
    guess = Row(
        x, real(x[: block_width(x.shape[0])]).max(), invert_temperature(options.temperature)
    )

    def measure() -> tuple[Array, Array]:
        row = dataclasses.replace(guess, max=block_maxima(x).max())
        return row.max, row.masses()

    masses = sums_by_lanes(x, guess.weigh)
    # Larger exponents would round more coarsely.
    row_max, masses = control.when(~(masses.sum() < 1e15), measure, (guess.max, masses))
    row = dataclasses.replace(guess, max=row_max)
    drawn = gumbel_max(row, masses, None, stream, options.temperature == 0, control)
    return jnp.where(options.are_valid(), drawn, -1)


def draw_one(x: Array, options: Options, stream: Stream, given: Input, control: Control) -> Array:
    """A class, or -1 for a bad row."""
    plain = not given.probs and all(option is None for option in options[1:])
    if plain and x.shape[0] >= LONG_ROW and not (control.on_mesh or control.on_gpu):
        return _draw_in_one_pass(x, options, stream, control)
    prepared = prepare(x, options, given.probs, control)
    return jnp.where(prepared.valid, _draw_filtered(prepared, stream, given, control), -1)
