"""One draw from one row: Gumbel-max, and rejection sampling for top-p.

Noise is addressed by its round and class, so a seed draws the same class whichever step settles it.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from interop._extend import by_platform
from xops._kernels import take
from xops._sampling import filters
from xops._sampling.blocks import (
    NO_CLASS,
    Cut,
    Row,
    block_maxima,
    block_width,
    has_mass,
    members,
    real,
)
from xops._sampling.filters import Prepared
from xops._sampling.random import Stream
from xops._sampling.rows import ROUNDS, Options, Steps, choose, varying_like

BAD, UNSETTLED = -1, -2
"""In place of a class: the row cannot be drawn from, or needs a step that has not been taken."""


def _scores(weights: Array, noise: Array, greedy: Array) -> Array:
    return jnp.where(greedy, jnp.sign(weights), weights / noise.astype(weights.dtype))


def _winner(scores: Array, ids: Array) -> Array:
    """The id with the largest score, and among ties the lowest."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return choose((a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])), a, b)

    def in_one_launch() -> Array:
        start = (jnp.array(-jnp.inf, scores.dtype), jnp.int32(NO_CLASS))
        return lax.reduce((scores, varying_like(scores, ids)), start, better, (0,))[1]

    # The CPU does not vectorise a reduction of pairs.
    return by_platform(
        cpu=lambda: jnp.where(scores == scores.max(), ids, NO_CLASS).min(), default=in_one_launch
    )


def gumbel_max(
    row: Row, masses: Array, cut: Cut | None, stream: Stream, greedy: Array, round: Array | int = 0
) -> Array:
    """A class up to `cut`, given the masses of all blocks.

    The largest `weight / exponential` wins: first among the blocks, and then within the winner.
    That takes little noise, and forms no running sum in which a rare class would lose digits.
    """
    blocks = lax.iota(jnp.int32, len(masses))
    block = blocks[0]
    if len(blocks) > 1:
        block = _winner(_scores(masses, stream.exponential(2 * round, blocks), greedy), blocks)
    ids = members(block, block_width(row.classes))
    weights = row.weigh(row.at(ids), ids, cut)
    drawn = _winner(_scores(weights, stream.exponential(2 * round + 1, ids), greedy), ids)
    return jnp.where(has_mass(masses), drawn, BAD)


def from_shortlist(x: Array, options: Options, stream: Stream, probs: bool, steps: Steps) -> Array:
    """`gumbel_max` among the likeliest classes alone, which needs no second pass over the row."""
    prepared = filters.prepare(x, options, probs)
    row, (ids, values, kept, settled, is_close) = prepared.row, filters.shortlist(prepared)
    if steps.rounds and not steps.branches:
        # For the same options, a call that cannot be retried has the search and no shortlist.
        settled &= ~is_close
    weights = row.weigh(values, ids, filters.min_p_cut(row, options.min_p))
    weights, blocks = jnp.where(kept, weights, 0), ids // block_width(row.classes)
    # The mass of each class's block. A GPU's scatter adds in any order, and a seed would then not
    # always repeat its draw. The CPU would hold all the pairs in memory.
    masses = by_platform(
        cpu=lambda: take(jnp.zeros_like(prepared.maxima).at[blocks].add(weights), blocks),
        default=lambda: jnp.where(blocks == blocks[:, None], weights, 0).sum(1),
    )
    block = _winner(_scores(masses, stream.exponential(0, blocks), prepared.greedy), blocks)
    weights = jnp.where(blocks == block, weights, 0)
    drawn = _winner(_scores(weights, stream.exponential(1, ids), prepared.greedy), ids)
    return jnp.where(prepared.valid, jnp.where(settled, drawn, UNSETTLED), BAD)


class _Round(NamedTuple):
    number: Array
    cut: Cut
    masses: Array
    drawn: Array
    likelier: Array
    """The mass of the classes that are likelier than `drawn`. Before the first draw, infinite."""


def _by_rejection(
    prepared: Prepared, stream: Stream, steps: Steps, needed: Array
) -> tuple[Array, Array]:
    """Top-p with no sort: draw, weigh what is likelier, and if that is too much, draw from it.

    Returns the last class drawn, and whether the search must decide if it is kept.
    """
    row, _, (_, _, top_p, min_p), greedy, _ = prepared
    cut = filters.min_p_cut(row, min_p)
    masses = row.masses(cut)
    if top_p is None:
        return gumbel_max(row, masses, cut, stream, greedy), jnp.array(False)
    total = (masses if cut is None else row.masses()).sum()
    goal = jnp.where(top_p < 1, filters.top_p_goal(total, top_p), jnp.inf)

    def is_rejected(last: _Round) -> Array:
        return (last.likelier >= goal) & (last.likelier > 0)

    def attempt(last: _Round) -> _Round:
        drawn = gumbel_max(row, last.masses, last.cut, stream, greedy, last.number)
        cut = Cut(row.at(drawn), drawn - 1)
        masses = row.masses(cut)
        likelier = jnp.where(drawn >= 0, masses.sum(), 0)
        found = choose(is_rejected(last), (drawn, likelier), (last.drawn, last.likelier))
        return _Round(last.number + 1, cut, masses, *found)

    likelier = jnp.where(needed, jnp.inf, jnp.zeros_like(goal))
    last = _Round(jnp.int32(0), cut or filters.keep_all(row), masses, jnp.int32(BAD), likelier)
    last = varying_like(goal + stream.key.low.astype(goal.dtype) + last.cut.value, last)
    if steps.branches:
        last = lax.while_loop(lambda r: is_rejected(r) & (r.number < steps.rounds), attempt, last)
    elif steps.rounds == ROUNDS:
        last = lax.fori_loop(0, ROUNDS, lambda _, r: attempt(r), last)
    else:
        for _ in range(steps.rounds):  # A loop would take launches of its own.
            last = attempt(last)
    return last.drawn, last.likelier > goal * (1 - filters.DOUBT)


def from_whole_row(
    x: Array, options: Options, stream: Stream, drawn: Array, probs: bool, steps: Steps
) -> Array:
    """Settles a row that is still `UNSETTLED`, as far as `steps` go."""
    prepared = filters.prepare(x, options, probs)
    row, _, (_, top_k, _, min_p), greedy, valid = prepared
    drawn = jnp.where(valid, drawn, BAD)
    has_no_top_k = jnp.array(True) if top_k is None else top_k <= 0
    is_open = drawn == UNSETTLED
    needed = is_open & has_no_top_k
    by_rejection = functools.partial(_by_rejection, prepared, stream, steps, needed)
    if top_k is None:
        drawn, is_open = choose(needed, by_rejection(), (drawn, is_open))
    elif steps.rounds:
        drawn, is_open = steps.when(needed, by_rejection, (drawn, is_open))
    if not steps.search or not options.has_cut:
        return jnp.where(is_open, UNSETTLED, drawn)

    def by_search() -> Array:
        cut = filters.search(prepared, steps, is_open)
        cut = cut.stricter(filters.min_p_cut(row, min_p))
        round = jnp.where(has_no_top_k, ROUNDS, 0).astype(jnp.int32)
        afresh = gumbel_max(row, row.masses(cut), cut, stream, greedy, round)
        # A class that was in doubt must stand if it is kept, or it would lose its share.
        return jnp.where((drawn >= 0) & cut.keeps(row.at(drawn), drawn), drawn, afresh)

    return steps.when(is_open, by_search, drawn)


def in_one_pass(x: Array, options: Options, stream: Stream, steps: Steps) -> Array:
    """For long rows of logits on the CPU, with no filter: half the passes, but a branch.

    The first block's maximum stands in for the row's, unless that gives far too much mass.
    """
    assert options.temperature is not None
    first_max = real(x[: block_width(x.shape[0])]).max()
    guess = Row(x, first_max, filters.invert_temperature(options.temperature))

    def measure() -> tuple[Array, Array]:
        row = dataclasses.replace(guess, max=block_maxima(x).max())
        return row.max, row.masses()

    masses = guess.masses()
    # Larger exponents would round more coarsely.
    row_max, masses = steps.when(~(masses.sum() < 1e15), measure, (guess.max, masses))
    row = dataclasses.replace(guess, max=row_max)
    drawn = gumbel_max(row, masses, None, stream, options.temperature == 0)
    return jnp.where(options.are_valid(), drawn, BAD)
