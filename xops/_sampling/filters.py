"""Top-k, top-p and min-p on one row. Each keeps the classes up to a `Cut`, found with no sort."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from interop._extend import by_platform
from xops._kernels import is_sharded, take
from xops._sampling.blocks import (
    LONG_ROW,
    NO_CLASS,
    Cut,
    Row,
    block_maxima,
    block_sums,
    block_width,
    members,
    real,
)
from xops._sampling.ranking import SHORTLIST, first_maximum, likeliest
from xops._sampling.rows import Options, Steps, choose, varying_like

SLACK = 5e-7
"""Top-p and min-p count as reached within this share, so that 0.5 + 0.3 reaches 0.8."""

DOUBT = 1e-5
"""Each step adds up masses in its own order. Within this share of top-p's goal they may disagree,
so the search decides. Otherwise a class could be drawn that `logprobs` counts as dropped."""

# With 4, XLA writes the weights to memory at each pass.
_BITS_A_PASS = 3


class Prepared(NamedTuple):
    row: Row
    maxima: Array
    options: Options
    greedy: Array
    valid: Array


def invert_temperature(temperature: Array) -> Array:
    limits = jnp.finfo(temperature.dtype)
    return jnp.clip(1 / jnp.maximum(temperature, limits.tiny), limits.tiny, limits.max)


def _logits_of(probs: Array, row_max: Array) -> Array:
    """Relative to the largest weight, near which the logarithm would otherwise lose digits."""
    tiny = jnp.log(jnp.finfo(probs.dtype).tiny)
    return jnp.maximum(
        jnp.log(probs / row_max), jnp.minimum(jnp.log(probs) - jnp.log(row_max), tiny)
    )


def prepare(x: Array, options: Options, probs: bool, logarithms: bool = False) -> Prepared:
    """Without gradients. A row of logits that holds NaN has a maximum of +inf."""
    x, options = lax.stop_gradient((x, options))
    valid, maxima = options.are_valid(), block_maxima(x)
    if probs:
        # XLA divides by way of a reciprocal, which must not be subnormal.
        row_max = jnp.minimum(maxima.max(), jnp.finfo(maxima.dtype).max / 16)
        valid &= block_sums(x, lambda p, ids: jnp.minimum(p, 0), 0).sum() == 0
        if not logarithms and all(option is None for option in options):
            return Prepared(Row(x, row_max, None), maxima, options, jnp.array(False), valid)
        valid &= (row_max > 0) & (Row(x, row_max, None).masses().sum() < jnp.inf)
        x = _logits_of(real(x), row_max)
        maxima = block_maxima(x)
    row_max = maxima.max()
    temperature = jnp.ones_like(row_max) if options.temperature is None else options.temperature
    greedy = temperature == 0
    if options.top_k is not None:
        # The shortlist is the quickest way to the maximum too.
        options = options._replace(top_k=jnp.where(greedy, 1, options.top_k))
    row = Row(x, row_max, invert_temperature(temperature))
    return Prepared(row, maxima, options, greedy, valid & jnp.isfinite(row_max))


def keep_all(row: Row) -> Cut:
    return Cut.from_value(jnp.full_like(row.max, -jnp.inf))


def min_p_cut(row: Row, min_p: Array | None) -> Cut | None:
    if min_p is None or row.inverse_temperature is None:
        return None
    return Cut.from_value(row.max + (jnp.log(min_p) - SLACK) / row.inverse_temperature)


def top_p_goal(total: Array, top_p: Array) -> Array:
    """Top-p keeps a class if the mass of the likelier ones is less than this."""
    return total * top_p * (1 - SLACK)


class Shortlist(NamedTuple):
    ids: Int[Array, " size"]
    values: Float[Array, " size"]
    kept: Bool[Array, " size"]
    """By top-k and top-p: some leading part of the list."""
    settled: Bool[Array, ""]
    """Whether they keep nothing else."""
    is_close: Bool[Array, ""]
    """Whether top-p's edge is in `DOUBT`."""

    @property
    def cut(self) -> Cut:
        last = self.kept.sum(dtype=jnp.int32) - 1
        return Cut(take(self.values, last), take(self.ids, last))


def shortlist(prepared: Prepared, mass: Array | None = None) -> Shortlist:
    """Top-k, and top-p after it. Given the row's `mass`, also a top-p alone that keeps only few."""
    row, maxima, (_, top_k, top_p, _), *_ = prepared
    ids, top_k = likeliest(row, maxima, SHORTLIST), jnp.int32(0) if top_k is None else top_k
    values, rank = row.at(ids), lax.iota(jnp.int32, len(ids))
    kept, settled = (rank < top_k) | (top_k <= 0), (top_k > 0) & (top_k <= len(ids))
    is_close = jnp.array(False)
    if top_p is not None:
        weights = jnp.where(kept, row.weigh(values, ids), 0)
        total = weights.sum() if mass is None else jnp.where(top_k > 0, weights.sum(), mass)
        # One launch, where a running sum takes three. The CPU would hold all the pairs in memory.
        before = by_platform(
            cpu=lambda: jnp.cumsum(weights) - weights,
            default=lambda: jnp.where(rank < rank[:, None], weights, 0).sum(1),
        )
        goal = top_p_goal(total, top_p)
        kept &= (before < goal) | (rank == 0) | (top_p >= 1)
        is_close = (jnp.abs(before - goal) < goal * DOUBT).any() & (top_p < 1)
    if mass is not None:
        settled |= (top_k <= 0) & (~kept[-1] | (len(ids) == row.classes)) & ~is_close
    return Shortlist(ids, values, kept, settled, is_close)


def _bisect(
    measure: Callable[[Array], Array], goal: Array, bits: range, dtype: np.dtype, like: Array
) -> tuple[Array, Array]:
    """The highest integer whose measure reaches `goal`, or 0, and the measure of the next above it.

    `measure` takes a vector of trials, and must not rise. Each call of it settles one of `bits`, or
    on a GPU several.
    """

    def settling(digit: int) -> tuple[Array, Array]:
        def refine(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (found, above), shift = state, jnp.maximum(bits.stop - digit * (done + 1), 0)
            trials = found | (jnp.arange(1, 1 << digit, dtype=dtype) << shift.astype(dtype))
            measures = measure(trials).astype(goal.dtype)
            short = jnp.where(measures >= goal, 0, measures).max()
            return jnp.where(measures >= goal, trials, found).max(), jnp.maximum(above, short)

        start = varying_like(like + goal, (jnp.zeros((), dtype), jnp.zeros((), goal.dtype)))
        return lax.fori_loop(0, -(-len(bits) // digit), refine, start)

    if is_sharded(like):
        return settling(1)
    return by_platform(cpu=lambda: settling(1), default=lambda: settling(_BITS_A_PASS))


def _highest_value(
    row: Row, amount: Callable[[Array], Array] | None, goal: Array
) -> tuple[Array, Array]:
    """The highest value from which up the classes' `amount`s, or their number, reach `goal`; and
    the total of those above it.
    """
    dtype, unsigned = row.max.dtype, np.dtype(f"u{row.max.dtype.itemsize}")
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    # The bits below those of a narrow float tell no two of its values apart.
    spare = jnp.finfo(dtype).nmant - jnp.finfo(row.values.dtype).nmant

    def to_float(rank: Array) -> Array:
        bits = jnp.where(rank >= sign, rank ^ sign, ~rank)
        return lax.bitcast_convert_type(bits >> spare << spare, dtype)

    def measure(ranks: Array) -> Array:
        return jnp.where(jnp.isfinite(to_float(ranks)), _totals(row, amount, to_float(ranks)), -1)

    rank, above = _bisect(measure, goal, range(spare, 8 * unsigned.itemsize), unsigned, row.max)
    return jnp.where(jnp.isfinite(to_float(rank)), to_float(rank), -jnp.inf), above


def _totals(row: Row, amount: Callable[[Array], Array] | None, trials: Array) -> Array:
    """For each trial, the total amount of the classes that reach it, or else their number."""

    def terms(values: Array, trial: Array) -> Array:
        return jnp.where(values >= trial, amount(values) if amount else jnp.ones_like(values), 0)

    if len(trials) == 1:
        sums = block_sums(row.values, lambda values, ids: terms(values, trials[0]))
        return sums.sum(keepdims=True) if amount else sums.astype(jnp.int32).sum(keepdims=True)
    # Tied to the trials, the amounts are not hoisted out of the loop into a second copy of the row.
    values = real(lax.optimization_barrier((row.values, trials))[0])
    width = block_width(row.classes)
    values = jnp.pad(values, (0, -len(values) % width), constant_values=-jnp.inf).reshape(-1, width)
    each = [terms(values, trial).astype(values.dtype if amount else jnp.int32) for trial in trials]
    zeros = [jnp.zeros((), each[0].dtype)] * len(each)
    # As one reduction, they read the row once.
    sums = lax.reduce(each, zeros, lambda a, b: list(map(lax.add, a, b)), (1,))
    return jnp.stack(lax.optimization_barrier(sums)).sum(1, each[0].dtype)


def count_classes(x: Array, holds: Callable[[Array], Array]) -> Int[Array, " blocks"]:
    """In each block, the number of values for which `holds`. That must not be so for -inf."""
    return block_sums(x, lambda values, ids: holds(values).astype(values.dtype)).astype(jnp.int32)


def _id_of_tie(row: Row, value: Array, number: Array) -> Array:
    """The id of the `number`th class that equals `value`, or a later one if there are fewer."""
    counts = count_classes(row.values, lambda values: values == value)
    blocks = lax.iota(jnp.int32, len(counts))

    def before(block: Array) -> Array:
        return jnp.where(blocks < block[..., None], counts, 0).sum(-1, jnp.int32)

    bits = range((len(counts) - 1).bit_length())
    block, _ = _bisect(lambda trials: -before(trials), 1 - number, bits, blocks.dtype, counts[0])
    ids = members(jnp.minimum(block, len(counts) - 1), block_width(row.classes))
    so_far = jnp.cumsum(row.at(ids) == value, dtype=jnp.int32)
    return ids[0] + (before(block) + so_far < number).sum(dtype=jnp.int32)


def search(prepared: Prepared, steps: Steps, needed: Array) -> Cut:
    """The cut of top-k and top-p. Each takes 32 passes over a float32 row, or 11 on a GPU."""
    row, _, (_, top_k, top_p, _), *_ = prepared
    # The lowest value that is kept, and how many classes of that value are.
    value, ties = keep_all(row)

    def by_count() -> tuple[Array, Array]:
        assert top_k is not None
        found, above = _highest_value(row, None, top_k)
        return found, top_k - above

    def by_mass() -> tuple[Array, Array]:
        assert top_p is not None
        weigh = functools.partial(row.weigh, ids=None)
        total = row.masses(Cut(value, jnp.int32(-1))).sum() + ties * weigh(value)
        goal = top_p_goal(total, top_p)
        found, above = _highest_value(row, weigh, goal)
        found = jnp.minimum(found, row.max)
        wanted = jnp.clip(jnp.ceil((goal - above) / weigh(found)), 1, 2.0**30).astype(jnp.int32)
        wanted = jnp.minimum(wanted, jnp.where(found == value, ties, NO_CLASS))
        # By rounding, all that top-k keeps may fall short of the goal.
        return choose((found < value) | (found == -jnp.inf), (value, ties), (found, wanted))

    if top_k is not None:
        value, ties = steps.when(needed & (top_k > 0), by_count, (value, ties))
    if top_p is not None:
        value, ties = steps.when(needed & (top_p < 1), by_mass, (value, ties))
    return Cut(value, _id_of_tie(row, value, ties))


def find_cut(prepared: Prepared, steps: Steps) -> Cut | None:
    """The last class that all three filters keep. None if there are none."""
    row, _, (_, top_k, top_p, min_p), *_ = prepared
    if top_k is None and top_p is None:
        return min_p_cut(row, min_p)
    if not steps.search:
        return shortlist(prepared).cut.stricter(min_p_cut(row, min_p))
    needed = jnp.logical_or(top_k is not None and top_k > 0, top_p is not None and top_p < 1)
    cut = keep_all(row)
    if steps.shortlist and steps.branches and (top_k is not None or row.classes >= LONG_ROW):
        found = shortlist(prepared, mass=None if top_p is None else row.masses().sum())
        cut, needed = choose(needed, found.cut, cut), needed & ~found.settled
    cut = steps.when(needed, lambda: search(prepared, steps, needed), cut)
    return cut.stricter(min_p_cut(row, min_p))


def final_cut(prepared: Prepared, steps: Steps) -> Cut:
    """The same, at which a greedy row keeps only its first maximum."""
    row, cut = prepared.row, find_cut(prepared, steps) or keep_all(prepared.row)
    return choose(prepared.greedy, Cut(row.max, first_maximum(row, prepared.maxima)), cut)
