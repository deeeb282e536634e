"""Top-k, top-p and min-p on one row. Each keeps the classes from some threshold up.

A threshold keeps ties by its nature, and is found without sorting the row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops._kernels import take
from xops._sampling.batching import LONG_ROW, Control, Input, Options, varying_like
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


def _largest_passing(passes: Callable[[Array], Array], row: Row, digit: int) -> Array:
    """The largest float that passes, or -inf, found `digit` bits at a time.

    `passes` takes a vector of trials. Whatever is below one that passes must pass too.
    """
    dtype = row.max.dtype
    width = 8 * dtype.itemsize
    word = np.dtype(f"u{dtype.itemsize}").type
    sign = word(1 << (width - 1))
    # The bits below those of a narrow float tell no two of its values apart.
    spare = jnp.finfo(dtype).nmant - jnp.finfo(row.values.dtype).nmant

    def to_float(rank: Array) -> Array:
        return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), dtype)

    def refine(turn: Array, rank: Array) -> Array:
        shift = jnp.maximum(width - digit * (turn + 1), 0).astype(word)
        ranks = rank + (jnp.arange(1, 1 << digit, dtype=word) << shift)
        trials = to_float(ranks)
        return jnp.where(jnp.isfinite(trials) & passes(trials), ranks, rank).max()

    start = varying_like(passes(row.max[None])[0], jnp.asarray(word(0)))
    found = to_float(lax.fori_loop(0, -(-(width - spare) // digit), refine, start))
    # Subnormals compare as 0 on some devices and not on others.
    found = jnp.where(jnp.abs(found) < 2 * jnp.finfo(dtype).tiny, 0, found)
    return jnp.where(jnp.isfinite(found), found, -jnp.inf)


def _totals_from(values: Array, trials: Array, amounts: Array) -> Array:
    """For each of `trials`, the sum of `amounts` where `values` reach it. A GPU reads them once."""
    terms = [jnp.where(real(values) >= trial, amounts, 0) for trial in trials]
    zeros = [jnp.zeros((), amounts.dtype)] * len(terms)
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (0,)))


def bisect_threshold(row: Row, options: Options, needed: Array, control: Control) -> Array:
    """The threshold of top-k and top-p by a search: a pass for each bit, or on a GPU for three."""
    threshold, top_k, top_p = no_threshold(row), options.top_k, options.top_p
    digit = 3 if control.on_gpu else 1

    def counts(trials: Array) -> Array:
        if control.on_gpu:
            return _totals_from(row.values, trials, jnp.int32(1))
        sums = block_sums(row.values, lambda values: at_least(values, trials[0]))
        return sums.astype(jnp.int32).sum(dtype=jnp.int32, keepdims=True)

    def masses(trials: Array) -> Array:
        if control.on_gpu:
            # Tied to the trials, the weights are not hoisted out of the loop into a second copy.
            values, _ = lax.optimization_barrier((row.values, trials))
            return _totals_from(values, trials, row.weigh(values))
        return row.masses(trials[0]).sum(keepdims=True)

    def by_count() -> Array:
        assert top_k is not None
        return _largest_passing(lambda trials: counts(trials) >= top_k, row, digit)

    def by_mass() -> Array:
        assert top_p is not None
        goal = masses(jnp.maximum(threshold, jnp.finfo(threshold.dtype).min)[None])[0]
        goal *= top_p * (1 - SLACK)
        found = _largest_passing(lambda trials: masses(trials) >= goal, row, digit)
        return jnp.clip(found, threshold, row.max)

    if top_k is not None:
        threshold = control.when(needed & (top_k > 0), by_count, threshold)
    if top_p is not None:
        threshold = control.when(needed & (top_p < 1), by_mass, threshold)
    return threshold


class Candidates(NamedTuple):
    """The likeliest classes, and their blocks. If `settled`, they hold all from `threshold` up."""

    blocks: Array
    values: Array
    block_of: Array
    """For each of `values`, its block's place in `blocks`."""
    threshold: Array
    settled: Array

    def masses(self, row: Row, threshold: Array, control: Control) -> Array:
        weights = row.weigh(self.values, threshold)
        if not control.on_gpu:
            return jnp.zeros_like(weights, shape=self.blocks.shape).at[self.block_of].add(weights)
        # A GPU's scatter adds in any order, and a seed would then not always repeat its draw.
        places = lax.iota(jnp.int32, len(self.blocks))
        return jnp.where(self.block_of == places[:, None], weights, 0).sum(1)


def _sums_before(weights: Array, control: Control) -> Array:
    if not control.on_gpu:
        return jnp.cumsum(weights) - weights
    # One launch, where a running sum takes three.
    places = lax.iota(jnp.int32, len(weights))
    return jnp.where(places < places[:, None], weights, 0).sum(1)


def top_candidates(
    row: Row, maxima: Array, options: Options, size: int, control: Control, mass: Any = None
) -> Candidates:
    """Top-k, and top-p after it. Given the row's `mass`, also a top-p alone that keeps only few."""
    top_k, top_p = jnp.int32(0) if options.top_k is None else options.top_k, options.top_p
    blocks, best, block_of = likeliest(row, maxima, size, by_lanes=not control.on_gpu)
    threshold = jnp.where(top_k > 0, take(best, top_k - 1), -jnp.inf)

    def is_complete(threshold: Array) -> Array:
        """Ties may go on past the end of the list."""
        return (best[-1] < threshold) | (best[-1] == -jnp.inf) | (size >= row.classes)

    settled = (top_k > 0) & is_complete(threshold)
    if top_p is not None:
        weights = row.weigh(best, threshold)
        total = weights.sum() if mass is None else jnp.where(top_k > 0, weights.sum(), mass)
        kept = _sums_before(weights, control) < total * top_p * (1 - SLACK)
        by_top_p = jnp.where(kept, best, best[0]).min()
        threshold = jnp.where(top_p < 1, jnp.maximum(threshold, by_top_p), threshold)
        if mass is not None:
            settled |= (top_k <= 0) & is_complete(threshold)
    return Candidates(blocks, best, block_of, threshold, settled)


def find_threshold(
    row: Row, maxima: Array, options: Options, given: Input, control: Control
) -> Array | None:
    """The lowest value that all three filters keep. None if there are none."""
    by_min_p = min_p_threshold(row, options.min_p)
    if options.top_k is None and options.top_p is None:
        return by_min_p
    if control.on_mesh or (options.top_k is None and row.classes < LONG_ROW):
        threshold = bisect_threshold(row, options, jnp.array(True), control)
    else:
        mass = None if given.all_top_k or options.top_p is None else row.masses().sum()
        candidates = top_candidates(row, maxima, options, given.candidates, control, mass)
        pending, straight = ~candidates.settled, control.without_waits()
        threshold = control.when(
            pending, lambda: bisect_threshold(row, options, pending, straight), candidates.threshold
        )
    return threshold if by_min_p is None else jnp.maximum(threshold, by_min_p)


class Prepared(NamedTuple):
    row: Row
    maxima: Array
    options: Options
    greedy: Array
    valid: Array


def prepare(
    x: Array,
    options: Options,
    probs: bool,
    control: Control,
    logarithms: bool = False,
    strict: bool = False,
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
    if not strict and options.top_k is None:
        maxima = block_maxima(x)
    elif control.on_gpu:
        maxima = block_maxima(jnp.where(x == x, x, jnp.inf))
    else:
        maxima = maxima_by_lanes(x)
    row_max = maxima.max()
    temperature = jnp.ones_like(row_max) if options.temperature is None else options.temperature
    greedy = temperature == 0
    if options.top_k is not None:
        # The candidates are the quickest way to the maximum too.
        options = options._replace(top_k=jnp.where(greedy, 1, options.top_k))
    return Prepared(
        Row(x, row_max, invert_temperature(temperature)), maxima, options, greedy, valid
    )


def threshold_of(
    x: Array, options: Options, given: Input, control: Control, strict: bool = False
) -> tuple[Prepared, Array]:
    """A row without gradients, and its threshold."""
    prepared = prepare(*lax.stop_gradient((x, options)), given.probs, control, strict=strict)
    threshold = find_threshold(prepared.row, prepared.maxima, prepared.options, given, control)
    return prepared, no_threshold(prepared.row) if threshold is None else threshold


def dropped_classes(prepared: Prepared, threshold: Array) -> Array:
    row, classes = prepared.row, jnp.arange(prepared.row.classes, dtype=jnp.int32)
    is_not_first = classes != first_maximum(row, prepared.maxima)
    return jnp.where(prepared.greedy, is_not_first, real(row.values) < threshold)


def first_maximum(row: Row, maxima: Array) -> Array:
    width = block_width(row.classes)
    start = lax.argmax(maxima, 0, jnp.int32) * width
    return start + lax.argmax(row.at(start + jnp.arange(width, dtype=jnp.int32)), 0, jnp.int32)
