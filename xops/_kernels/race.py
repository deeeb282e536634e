"""Draws from one row by a race: the class with the largest `weight / exponential` wins.

Blocks race first, by their mass, and then the classes of the winning block. That takes one pass
over the row and little noise. No running sum is formed, so a rare class loses no digits.
"""

import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import filters
from xops._kernels.control import Pace, varying_like
from xops._kernels.filters import Options
from xops._kernels.noise import Stream
from xops._kernels.weights import Row, block_classes, block_sums, just_above, largest, real

# Each round of top-p discards a uniform share of the mass, so that 48 are too few less than once
# in 10**14 draws, even if one class in 100,000 is kept. Only rows in lockstep stop there.
_MOST_ROUNDS = 48
_NOBODY = 2**31 - 1


def _winner(weights: Array, names: Array, noise: Array, greedy: Array) -> Array:
    scores = jnp.where(greedy, jnp.sign(weights), weights / noise.astype(weights.dtype))
    return jnp.where(scores == scores.max(), names, _NOBODY).min()


def race(
    row: Row,
    masses: Array,
    floor: Array | None,
    stream: Stream,
    greedy: Array,
    turn: Array | int = 0,
    blocks: Array | None = None,
) -> Array:
    """A class from `floor` up, given the masses of all blocks or of `blocks`. -1 for a bad row."""
    if blocks is None:
        blocks = jnp.arange(masses.shape[0], dtype=jnp.int32)
    block = blocks[0]
    if blocks.shape[0] > 1:
        block = _winner(masses, blocks, stream.exponential(2 * turn, blocks), greedy)
    classes = block_classes(block, row.classes)
    weights = row.weigh(row.at(classes), floor)
    drawn = _winner(weights, classes, stream.exponential(2 * turn + 1, classes), greedy)
    return jnp.where(has_mass(masses), drawn, -1)


def has_mass(masses: Array) -> Array:
    total = masses.sum()
    return (total > 0) & (total < jnp.inf)


def nucleus(
    row: Row, floor: Array | None, top_p: Array, stream: Stream, greedy: Array, pace: Pace
) -> Array:
    """Top-p with no sort: draw, weigh what is likelier, and if that is too much, draw from it."""
    masses = row.masses()
    goal = jnp.where(top_p < 1, masses.sum() * top_p * (1 - filters.SLACK), jnp.inf)
    masses, floor = (masses, filters.no_cut(row)) if floor is None else (row.masses(floor), floor)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, turn, floor, masses, _ = state
        drawn = race(row, masses, floor, stream, greedy, turn)
        floor = just_above(row.at(drawn))
        masses = row.masses(floor)
        likelier = masses.sum()
        return (drawn >= 0) & (likelier >= goal) & (likelier > 0), turn + 1, floor, masses, drawn

    state = (jnp.array(True), jnp.int32(0), floor, masses, jnp.int32(-1))
    state = varying_like(goal + stream.key.low.astype(goal.dtype) + floor, state)
    return pace.repeat(lambda state: state[0], attempt, state, _MOST_ROUNDS)[-1]


def filtered(
    row: Row,
    maxima: Array,
    options: Options,
    stream: Stream,
    greedy: Array,
    size: int,
    pace: Pace,
) -> Array:
    """One draw. Its course depends on this row's options alone, whatever its neighbours ask for."""
    floor, top_k, top_p = filters.min_p_cut(row, options.min_p), options.top_k, options.top_p

    def from_all(floor: Array | None, top_p: Array | None) -> Array:
        if top_p is None:
            return race(row, row.masses(floor), floor, stream, greedy)
        return nucleus(row, floor, top_p, stream, greedy, pace)

    if top_k is None:
        return from_all(floor, top_p)
    lowest = filters.no_cut(row) if floor is None else floor

    def by_search(needed: Array) -> Array:
        cut = filters.searched_cut(row, options, needed & (top_k > 0), pace)
        alone = None if top_p is None else jnp.where(top_k > 0, 1, top_p)
        return from_all(jnp.maximum(cut, lowest), alone)

    if pace.lockstep:
        return by_search(jnp.array(True))
    listed = filters.shortlist(row, maxima, options, size)
    cut = jnp.maximum(listed.cut, lowest)
    drawn = race(row, row.weigh(listed.values, cut).sum(1), cut, stream, greedy, 0, listed.blocks)
    # The shortlist has not seen a NaN elsewhere in the row.
    drawn = jnp.where(jnp.isnan(block_sums(real(row.values) - row.top).sum()), -1, drawn)
    return pace.when(~listed.settled, lambda: by_search(~listed.settled), drawn)


def distinct(row: Row, floor: Array | None, stream: Stream, count: int, pace: Pace) -> Array:
    """The first `count` to finish a race of all classes, or -1 if there are too few."""
    assert row.sharpness is not None
    classes = jnp.arange(row.classes, dtype=jnp.int32)
    values = real(row.values)
    allowed = values > -jnp.inf if floor is None else (values > -jnp.inf) & (values >= floor)
    # In logarithms, so that weights too small for a float still finish in order.
    logs = jnp.maximum((values - row.top) * row.sharpness, jnp.finfo(values.dtype).min)
    luck = -jnp.log(stream.exponential(0, classes)).astype(values.dtype)
    scores = jnp.where(allowed, logs + luck, -jnp.inf)

    def by_sorting() -> Array:
        lost = luck - (scores - logs)
        return lax.sort((-scores, -lost, classes), num_keys=2)[2][:count]

    if pace.lockstep or 16 * count > row.classes:
        drawn = by_sorting()
    else:
        best, drawn = largest(scores, count)
        # Far below the top, rounding swallows the noise, and ties would go to the lower class.
        drawn = pace.when(best[-1] < -256, by_sorting, drawn)
    enough = jnp.sum(allowed, dtype=jnp.int32) >= count
    return jnp.where(enough & has_mass(row.masses()), drawn, -1)
