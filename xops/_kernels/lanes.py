"""The quickest passes over one row of logits, which go by lanes.

Lane `i` of a block holds its classes `i`, `i + 16` and so on. Combining a lane is arithmetic on
slices, which XLA turns into one loop that keeps to registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops._kernels.common import exactly, take, take_runs
from xops._kernels.weights import Row, block_width, largest, real

_LANES = 16


def _fold(blocks: Array, fn: Callable[[Array], Array], combine: Any) -> Array:
    """`fn(blocks)` combined down each lane, with NaN as +inf."""
    count, width = blocks.shape
    depth = 1 if width % _LANES else width // _LANES

    def layer(blocks: Array, i: int) -> Array:
        return lax.index_in_dim(blocks.reshape(count, depth, -1), i, 1, keepdims=False)

    layers = (exactly(functools.partial(layer, i=i), (blocks,)) for i in range(depth))
    lanes = functools.reduce(combine, (fn(real(values)) for values in layers))
    # The comparison also keeps XLA's library of reductions from taking the loop apart.
    return jnp.where(lanes == lanes, lanes, jnp.inf)


def _by_blocks(x: Array, reduce: Callable[[Array], Array]) -> Array:
    width = block_width(x.shape[0])
    whole = x.shape[0] // width * width
    parts = [x[:whole]]
    if whole < x.shape[0]:
        parts.append(jnp.pad(x[whole:], (0, -x.shape[0] % width), constant_values=-jnp.inf))
    found = jnp.concatenate([reduce(part.reshape(-1, width)) for part in parts])
    # A later reduction would be merged with this one, and repeat it.
    return lax.optimization_barrier(found)


def masses(row: Row) -> Array:
    """As `row.masses()`, with +inf for NaN.

    It takes a quarter less time but longer to compile, and so serves only a pass that is nearly
    the whole call.
    """
    return _by_blocks(row.values, lambda blocks: _fold(blocks, row.weigh, lax.add).sum(1))


def maxima(x: Array) -> Array:
    """As `block_maxima`, with +inf for a block that holds NaN."""

    def in_order(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    def reduce(blocks: Array) -> Array:
        lanes = _fold(blocks, real, lax.max)
        # XLA keeps a reduction of integers in the same loop, but writes floats out first.
        bits = lax.bitcast_convert_type(lanes, np.dtype(f"i{lanes.dtype.itemsize}"))
        return lax.bitcast_convert_type(in_order(in_order(bits).max(1)), lanes.dtype)

    return _by_blocks(x, reduce)


def _read_blocks(row: Row, blocks: Array) -> tuple[Array, Array]:
    """The values of these blocks, and how early each starts: the last does, so that it fits."""
    width = block_width(row.classes)
    starts = jnp.minimum(blocks * width, row.classes - width)
    early = blocks * width - starts

    def gather_whole(values: Array, blocks: Array) -> Array:
        return take(values.reshape(-1, width), blocks)

    if row.classes % width == 0:
        return real(exactly(gather_whole, (row.values,), blocks)), early
    repeated = lax.iota(jnp.int32, width) < early[:, None]
    values = exactly(functools.partial(take_runs, count=width), (row.values,), starts)
    return jnp.where(repeated, -jnp.inf, real(values)), early


def likeliest(row: Row, block_maxima: Array, size: int) -> tuple[Array, Array, Array]:
    """The best `size` blocks, the best `size` values in order, and each one's place among those.

    The k best classes lie in the k blocks with the best maxima, and there in the k best lanes.
    """

    def best_of(values: Array, floor: Array) -> tuple[Array, Array]:
        # What cannot make the list would only churn the heap of top_k: twice the time.
        return largest(jnp.where(values < floor, -jnp.inf, values).ravel(), min(size, row.classes))

    blocks, floor = lax.iota(jnp.int32, len(block_maxima)), jnp.full_like(row.top, -jnp.inf)
    if len(blocks) > size:
        best, blocks = largest(block_maxima, size)
        floor = best[-1]
    pool, early = _read_blocks(row, blocks)
    homes, width = lax.iota(jnp.int32, len(blocks)), pool.shape[1]
    if pool.size > 32 * size:
        best, lanes = best_of(_fold(pool, real, lax.max), floor)
        homes, floor = lanes // _LANES, best[-1]
        firsts = take(blocks, homes) * width + (lanes - take(early, homes)) % _LANES
        pool = row.at(firsts[:, None] + jnp.arange(0, width, _LANES, dtype=jnp.int32))
    best, places = best_of(pool, floor)
    return blocks, best, take(homes, places // pool.shape[1])
