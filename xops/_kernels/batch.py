"""Lays out a batch of logits or weights as rows, each with its own options."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from interop._mesh import is_spread
from xops._kernels import lanes
from xops._kernels.common import over_batch
from xops._kernels.control import Pace, row_by_row
from xops._kernels.filters import Options
from xops._kernels.weights import (
    WIDEST,
    Row,
    block_maxima,
    block_sums,
    block_width,
    logits_of,
    real,
    sharpness_of,
)

# From here a pass over a row costs more than the steps around it.
LONG_ROW = 8192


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


def _row_options(options: Options, x: Array) -> Options:
    """The options in the types that the kernels compute in, one for each row."""
    dtype, batch = jax.eval_shape(real, x).dtype, x.shape[:-1]
    top_k = options.top_k
    if top_k is not None:
        # With every class kept, top-k is off.
        exact = jnp.where(top_k < 0, -1, top_k.astype(jnp.int32))
        top_k = jnp.where(real(top_k) >= x.shape[-1], 0, exact)
    cast = Options(*(None if o is None else o.astype(dtype) for o in options))._replace(top_k=top_k)
    return jax.tree.map(lambda option: jnp.broadcast_to(option, batch), cast)


class Prepared(NamedTuple):
    row: Row
    maxima: Array
    options: Options
    greedy: Array
    valid: Array


def prepare(x: Array, options: Options, probs: bool, logarithms: bool = False) -> Prepared:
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
    maxima = block_maxima(x) if options.top_k is None else lanes.maxima(x)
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


def _in_whole_blocks(x: Array, nothing: float) -> Array:
    """Pads long rows on a mesh, so that no block straddles two devices in any later pass."""
    if not is_spread(x) or block_width(x.shape[-1]) < WIDEST:
        return x
    extra = -x.shape[-1] % (WIDEST * jax.typeof(x).sharding.mesh.size)
    return jnp.pad(real(x), [(0, 0)] * (x.ndim - 1) + [(0, extra)], constant_values=nothing)


def each_row(
    fn: Callable[..., Any], x: Array, options: Options, nothing: float | None, *rest: Any
) -> Any:
    """`fn(row, options, *rest, pace)` over the batch. Rows may be padded with `nothing`."""
    pace, batch = Pace(is_spread(x)), x.shape[:-1]

    def one(*args: Any) -> Any:
        return fn(*args, pace)

    args = (x if nothing is None else _in_whole_blocks(x, nothing), _row_options(options, x), *rest)
    searches = options.top_p is not None and options.top_k is None
    if searches and batch and x.shape[-1] >= LONG_ROW and not pace.lockstep:
        return row_by_row(one, batch, *args)
    return over_batch(one, len(batch))(*args)
