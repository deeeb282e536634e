"""Top-k, top-p and min-p on one row. Each keeps the classes from some threshold up.

A threshold keeps ties by its nature, and is found without sorting the row.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops._sampling.batching import Control, Options, varying_like
from xops._sampling.blocks import (
    Row,
    at_least,
    block_maxima,
    block_sums,
    block_width,
    invert_temperature,
    likeliest,
    logits_of,
    maxima_by_lanes,
    real,
)

SLACK = 5e-7
"""Top-p and min-p count as reached within this share, so that 0.5 + 0.3 reaches 0.8."""


def no_threshold(row: Row) -> Array:
    return jnp.full_like(row.max, -jnp.inf)


def min_p_threshold(row: Row, min_p: Array | None) -> Array | None:
    if min_p is None or row.inverse_temperature is None:
        return None
    return row.max + (jnp.log(min_p) - SLACK) / row.inverse_temperature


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


def bisect_threshold(row: Row, options: Options, needed: Array, control: Control) -> Array:
    """The threshold of top-k and top-p by bisection: one pass over the row for each bit."""
    threshold, top_k, top_p = no_threshold(row), options.top_k, options.top_p

    def by_count(top_k: Array) -> Array:
        def enough(trial: Array) -> Array:
            counts = block_sums(row.values, lambda values: at_least(values, trial))
            return counts.astype(jnp.int32).sum(dtype=jnp.int32) >= top_k

        return _largest_passing(enough, row.max)

    def by_mass(top_p: Array) -> Array:
        goal = row.masses(threshold).sum() * top_p * (1 - SLACK)
        found = _largest_passing(lambda trial: row.masses(trial).sum() >= goal, row.max)
        return jnp.clip(found, threshold, row.max)

    if top_k is not None:
        threshold = control.when(
            needed & (top_k > 0), functools.partial(by_count, top_k), threshold
        )
    if top_p is not None:
        threshold = control.when(needed & (top_p < 1), functools.partial(by_mass, top_p), threshold)
    return threshold


class Candidates(NamedTuple):
    """The likeliest classes, and their blocks. If `settled`, they hold all from `threshold` up."""

    blocks: Array
    values: Array
    block_of: Array
    """For each of `values`, its block's place in `blocks`."""
    threshold: Array
    settled: Array

    def masses(self, row: Row, threshold: Array) -> Array:
        def by_scatter(weights: Array, block_of: Array) -> Array:
            return jnp.zeros_like(weights, shape=self.blocks.shape).at[block_of].add(weights)

        def by_mask(weights: Array, block_of: Array) -> Array:
            # A GPU's scatter adds in any order, and a seed would then not always repeat its draw.
            return jnp.where(
                block_of == lax.iota(jnp.int32, len(self.blocks))[:, None], weights, 0
            ).sum(1)

        weights = row.weigh(self.values, threshold)
        return lax.platform_dependent(weights, self.block_of, cpu=by_scatter, default=by_mask)


def top_candidates(row: Row, maxima: Array, options: Options, size: int) -> Candidates:
    """Top-k, and top-p after it."""
    top_k, top_p = options.top_k, options.top_p
    assert top_k is not None
    blocks, best, block_of = likeliest(row, maxima, size)
    threshold = best[jnp.clip(top_k, 1, best.shape[0]) - 1]
    # Ties may go on past the end of the list.
    complete = (best[-1] < threshold) | (best[-1] == -jnp.inf) | (size >= row.classes)
    if top_p is not None:
        weights = row.weigh(best, threshold)
        likelier = jnp.cumsum(weights) - weights
        kept = (likelier < weights.sum() * top_p * (1 - SLACK)) | (top_p >= 1)
        threshold = jnp.maximum(threshold, jnp.where(kept, best, best[0]).min())
    return Candidates(blocks, best, block_of, threshold, (top_k > 0) & complete)


def find_threshold(
    row: Row, maxima: Array, options: Options, size: int, control: Control
) -> Array | None:
    """The lowest value that all three filters keep. None if there are none."""
    by_min_p = min_p_threshold(row, options.min_p)
    if options.top_k is None and options.top_p is None:
        return by_min_p
    if options.top_k is None or control.in_lockstep:
        threshold = bisect_threshold(row, options, jnp.array(True), control)
    else:
        candidates = top_candidates(row, maxima, options, size)
        threshold = bisect_threshold(row, options, ~candidates.settled, control)
        threshold = jnp.where(candidates.settled, candidates.threshold, threshold)
    return threshold if by_min_p is None else jnp.maximum(threshold, by_min_p)


class Input(NamedTuple):
    """What is fixed about the data when a kernel is compiled."""

    probs: bool
    candidates: int
    """The most that `top_k` can be without a search."""
    all_top_k: bool
    """Whether top-k is known to be on in every row, which spares a third of the compile."""

    @property
    def nothing(self) -> float:
        return 0.0 if self.probs else -math.inf


class Prepared(NamedTuple):
    row: Row
    maxima: Array
    options: Options
    greedy: Array
    valid: Array


def prepare(
    x: Array, options: Options, probs: bool, logarithms: bool = False, strict: bool = False
) -> Prepared:
    """If `strict`, a row of logits that holds NaN has a maximum of +inf."""
    valid = options.are_valid()
    if probs:
        maxima = block_maxima(x)
        # XLA divides by way of a reciprocal, which must not be subnormal.
        row_max = jnp.minimum(maxima.max(), jnp.finfo(maxima.dtype).max / 16)
        valid &= block_sums(x, lambda p: jnp.minimum(p, 0)).sum() >= 0
        if not logarithms and all(option is None for option in options):
            return Prepared(Row(x, row_max, None), maxima, options, jnp.array(False), valid)
        valid &= (row_max > 0) & (Row(x, row_max, None).masses().sum() < jnp.inf)
        x = logits_of(real(x), row_max)
    # Top-k reads only the best blocks, and so would miss a NaN in another.
    maxima = maxima_by_lanes(x) if strict or options.top_k is not None else block_maxima(x)
    row_max = maxima.max()
    temperature = jnp.ones_like(row_max) if options.temperature is None else options.temperature
    greedy = temperature == 0
    if options.top_k is not None:
        # The candidates are the quickest way to the maximum too.
        options = options._replace(top_k=jnp.where(greedy, 1, options.top_k))
    return Prepared(
        Row(x, row_max, invert_temperature(temperature)), maxima, options, greedy, valid
    )


def first_maximum(row: Row, maxima: Array) -> Array:
    width = block_width(row.classes)
    start = lax.argmax(maxima, 0, jnp.int32) * width
    return start + lax.argmax(row.at(start + jnp.arange(width, dtype=jnp.int32)), 0, jnp.int32)
