"""Top-k, top-p and min-p on one row. Each keeps the classes from some value up: the cut.

A cut keeps ties by its nature, and is found without sorting the row.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops._kernels import lanes
from xops._kernels.control import Pace, varying_like
from xops._kernels.weights import Row, at_least, block_sums

SLACK = 5e-7
"""Top-p and min-p count as reached within this share, so that 0.5 + 0.3 reaches 0.8."""


class Options(NamedTuple):
    """One row's options. None is off for every row, and leaves its work out of the program."""

    temperature: Array | None
    top_k: Array | None
    top_p: Array | None
    min_p: Array | None

    def are_valid(self) -> Array:
        valid = jnp.array(True)
        if self.temperature is not None:
            valid &= (self.temperature >= 0) & jnp.isfinite(self.temperature)
        if self.top_k is not None:
            valid &= self.top_k >= 0
        for share in (self.top_p, self.min_p):
            if share is not None:
                valid &= (share >= 0) & (share <= 1)
        return valid


def no_cut(row: Row) -> Array:
    return jnp.full_like(row.top, -jnp.inf)


def min_p_cut(row: Row, min_p: Array | None) -> Array | None:
    if min_p is None or row.sharpness is None:
        return None
    return row.top + (jnp.log(min_p) - SLACK) / row.sharpness


def _largest_passing(passes: Callable[[Array], Array], like: Array) -> Array:
    """The largest float that passes, or -inf, found bit by bit. Smaller ones must pass too."""
    bits = 8 * like.dtype.itemsize
    word = np.dtype(f"u{like.dtype.itemsize}").type
    sign = word(1 << (bits - 1))

    def to_float(rank: Array) -> Array:
        return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), like.dtype)

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rank, bit = state
        trial = to_float(rank | bit)
        return jnp.where(jnp.isfinite(trial) & passes(trial), rank | bit, rank), bit >> 1

    start = (varying_like(passes(like), jnp.asarray(word(0))), jnp.asarray(sign))
    found = to_float(lax.fori_loop(0, bits, refine, start)[0])
    # Subnormals compare as 0 on some devices and not on others.
    found = jnp.where(jnp.abs(found) < 2 * jnp.finfo(like.dtype).tiny, 0, found)
    return jnp.where(jnp.isfinite(found), found, -jnp.inf)


def searched_cut(row: Row, options: Options, needed: Array, pace: Pace) -> Array:
    """The cut of top-k and top-p by bisection: one pass over the row for each bit."""
    cut, top_k, top_p = no_cut(row), options.top_k, options.top_p

    def by_count(top_k: Array) -> Array:
        def enough(trial: Array) -> Array:
            counts = block_sums(row.values, lambda values: at_least(values, trial))
            return counts.astype(jnp.int32).sum(dtype=jnp.int32) >= top_k

        return _largest_passing(enough, row.top)

    def by_mass(top_p: Array) -> Array:
        goal = row.masses(cut).sum() * top_p * (1 - SLACK)
        found = _largest_passing(lambda trial: row.masses(trial).sum() >= goal, row.top)
        return jnp.clip(found, cut, row.top)

    if top_k is not None:
        cut = pace.when(needed & (top_k > 0), functools.partial(by_count, top_k), cut)
    if top_p is not None:
        cut = pace.when(needed & (top_p < 1), functools.partial(by_mass, top_p), cut)
    return cut


class Shortlist(NamedTuple):
    """The likeliest classes, and their blocks. If `settled`, all from `cut` up are among them."""

    blocks: Array
    values: Array
    homes: Array
    """For each of `values`, its block's place in `blocks`."""
    cut: Array
    settled: Array

    def masses(self, row: Row, floor: Array) -> Array:
        weights = row.weigh(self.values, floor)
        return jnp.zeros_like(weights, shape=self.blocks.shape).at[self.homes].add(weights)


def shortlist(row: Row, maxima: Array, options: Options, size: int) -> Shortlist:
    """Top-k, and top-p after it."""
    top_k, top_p = options.top_k, options.top_p
    assert top_k is not None
    blocks, best, homes = lanes.likeliest(row, maxima, size)
    cut = best[jnp.clip(top_k, 1, best.shape[0]) - 1]
    # Ties may go on past the end of the list.
    complete = (best[-1] < cut) | (best[-1] == -jnp.inf) | (size >= row.classes)
    if top_p is not None:
        weights = row.weigh(best, cut)
        likelier = jnp.cumsum(weights) - weights
        kept = (likelier < weights.sum() * top_p * (1 - SLACK)) | (top_p >= 1)
        cut = jnp.maximum(cut, jnp.where(kept, best, best[0]).min())
    return Shortlist(blocks, best, homes, cut, (top_k > 0) & complete)


def exact_cut(row: Row, maxima: Array, options: Options, size: int, pace: Pace) -> Array | None:
    """The lowest value that all three filters keep. None if there are none."""
    floor = min_p_cut(row, options.min_p)
    if options.top_k is None and options.top_p is None:
        return floor
    if options.top_k is None or pace.lockstep:
        cut = searched_cut(row, options, jnp.array(True), pace)
    else:
        listed = shortlist(row, maxima, options, size)
        cut = searched_cut(row, options, ~listed.settled, pace)
        cut = jnp.where(listed.settled, listed.cut, cut)
    return cut if floor is None else jnp.maximum(cut, floor)
