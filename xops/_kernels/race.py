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
from xops._kernels.preparing import Input
from xops._kernels.weights import Row, block_classes, just_above, largest, real

# Each round of top-p discards a uniform share of the mass. Eight leave one row in 10**7 to the
# search at p = 0.5, and one in 400 at p = 0.1.
_ROUNDS = 8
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


def _nucleus(
    row: Row, floor: Array | None, top_p: Array, stream: Stream, greedy: Array, pace: Pace
) -> tuple[Array, Array]:
    """Top-p with no sort: draw, weigh what is likelier, and if that is too much, draw from it.

    Gives the last class drawn, and whether even that one was outside the nucleus.
    """
    masses = row.masses()
    goal = jnp.where(top_p < 1, masses.sum() * top_p * (1 - filters.SLACK), jnp.inf)
    masses, floor = (masses, filters.no_cut(row)) if floor is None else (row.masses(floor), floor)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        turn, floor, masses, _, _ = state
        drawn = race(row, masses, floor, stream, greedy, turn)
        floor = just_above(row.at(drawn))
        masses = row.masses(floor)
        likelier = masses.sum()
        return turn + 1, floor, masses, drawn, (drawn >= 0) & (likelier >= goal) & (likelier > 0)

    state: tuple[Array, ...] = (jnp.int32(0), floor, masses, jnp.int32(-1), jnp.array(True))
    state = varying_like(goal + stream.key.low.astype(goal.dtype) + floor, state)
    *_, drawn, outside = pace.repeat(lambda s: s[-1] & (s[0] < _ROUNDS), attempt, state, _ROUNDS)
    return drawn, outside


def filtered(
    row: Row,
    maxima: Array,
    options: Options,
    stream: Stream,
    greedy: Array,
    given: Input,
    pace: Pace,
) -> Array:
    """One draw. Its course depends on this row's options alone, whatever its neighbours ask for."""
    floor, top_k, top_p = filters.min_p_cut(row, options.min_p), options.top_k, options.top_p
    if top_k is None and top_p is None:
        return race(row, row.masses(floor), floor, stream, greedy)
    lowest = filters.no_cut(row) if floor is None else floor
    drawn, pending, turn = jnp.int32(-1), jnp.array(True), jnp.int32(0)
    if top_k is not None and not pace.lockstep:
        listed = filters.shortlist(row, maxima, options, given.shortlist)
        cut, pending = jnp.maximum(listed.cut, lowest), ~listed.settled
        drawn = race(row, listed.masses(row, cut), cut, stream, greedy, 0, listed.blocks)
    if top_p is not None and top_k is None:
        (drawn, pending), turn = _nucleus(row, floor, top_p, stream, greedy, pace), turn + _ROUNDS
    elif top_p is not None and top_k is not None and not given.all_top_k:
        drawn, pending = pace.when(
            top_k <= 0, lambda: _nucleus(row, floor, top_p, stream, greedy, pace), (drawn, pending)
        )
        turn = jnp.where(top_k <= 0, _ROUNDS, turn)

    def by_search() -> Array:
        cut = jnp.maximum(filters.searched_cut(row, options, pending, pace), lowest)
        return race(row, row.masses(cut), cut, stream, greedy, turn)

    return pace.when(pending, by_search, drawn)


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
