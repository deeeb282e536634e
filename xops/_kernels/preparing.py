"""Reads one row and its options into what every way of drawing starts from."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import lanes
from xops._kernels.filters import Options
from xops._kernels.weights import (
    Row,
    block_maxima,
    block_sums,
    block_width,
    logits_of,
    real,
    sharpness_of,
)


class Input(NamedTuple):
    """What is fixed about the data when a kernel is compiled."""

    probs: bool
    shortlist: int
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
    """If `strict`, a row of logits that holds NaN has a top of +inf."""
    valid = options.are_valid()
    if probs:
        maxima = block_maxima(x)
        # XLA divides by way of a reciprocal, which must not be subnormal.
        top = jnp.minimum(maxima.max(), jnp.finfo(maxima.dtype).max / 16)
        valid &= block_sums(x, lambda p: jnp.minimum(p, 0)).sum() >= 0
        if not logarithms and all(option is None for option in options):
            return Prepared(Row(x, top, None), maxima, options, jnp.array(False), valid)
        valid &= (top > 0) & (Row(x, top, None).masses().sum() < jnp.inf)
        x = logits_of(real(x), top)
    # Top-k reads only the best blocks, and so would miss a NaN in another.
    maxima = lanes.maxima(x) if strict or options.top_k is not None else block_maxima(x)
    top = maxima.max()
    temperature = jnp.ones_like(top) if options.temperature is None else options.temperature
    greedy = temperature == 0
    if options.top_k is not None:
        # The shortlist is the quickest way to the maximum too.
        options = options._replace(top_k=jnp.where(greedy, 1, options.top_k))
    return Prepared(Row(x, top, sharpness_of(temperature)), maxima, options, greedy, valid)


def first_maximum(row: Row, maxima: Array) -> Array:
    width = block_width(row.classes)
    start = lax.argmax(maxima, 0, jnp.int32) * width
    return start + lax.argmax(row.at(start + jnp.arange(width, dtype=jnp.int32)), 0, jnp.int32)
