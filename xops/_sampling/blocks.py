"""One row's weights, and their sums and maxima over blocks of classes.

XLA on the CPU has a fast path for sums of plain arithmetic, three to ten times the speed of one
with a comparison inside. So masks here are arithmetic too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops._kernels import exactly, take, take_runs, widened

# Wider blocks make the draw of a block cheaper, and the search for top-k candidates dearer.
WIDEST = 128
_UNSPLIT = 32


def block_width(classes: int) -> int:
    if classes <= _UNSPLIT:
        return classes
    return min(WIDEST, 1 << ((classes - 1).bit_length() // 2))


def _over_blocks(x: Array, fn: Callable[[Array], Array], start: float, combine: Any) -> Array:
    width = block_width(x.shape[0])
    padding = [(0, -x.shape[0] % width)]

    def by_windows(values: Array) -> Array:
        # After a reshape, XLA on the CPU writes the values to memory first: twice the time.
        return lax.reduce_window(values, start, combine, (width,), (width,), padding)

    def by_rows(values: Array) -> Array:
        blocks = jnp.pad(values, padding, constant_values=start).reshape(-1, width)
        # Merged with this one, a later reduction would read the whole row again.
        return lax.optimization_barrier(blocks.sum(1) if combine is lax.add else blocks.max(1))

    return lax.platform_dependent(fn(real(x)), cpu=by_windows, default=by_rows)


def block_sums(x: Array, fn: Callable[[Array], Array]) -> Array:
    return _over_blocks(x, fn, 0.0, lax.add)


def block_maxima(x: Array) -> Array:
    """These may pass over a NaN."""
    return _over_blocks(x, real, -jnp.inf, lax.max)


def block_classes(blocks: Array, classes: int) -> Array:
    width = block_width(classes)
    return blocks[..., None] * width + jnp.arange(width, dtype=jnp.int32)


def largest(x: Array, count: int) -> tuple[Array, Array]:
    # Merged with a later slice, top_k turns into a full sort: 50 times the time. One barrier for
    # both results aborts XLA inside shard_map.
    values, places = lax.top_k(x, count)
    return lax.optimization_barrier(values), lax.optimization_barrier(places)


def has_mass(masses: Array) -> Array:
    total = masses.sum()
    return (total > 0) & (total < jnp.inf)


def at_least(x: Array, threshold: Array) -> Array:
    """1 where `x >= threshold`, and else 0. Values under 1e-38 apart count as equal."""
    limits = jnp.finfo(x.dtype)
    return jnp.maximum(jnp.minimum(x - jnp.maximum(threshold, limits.min), 0) * limits.max + 1, 0)


def just_above(x: Array) -> Array:
    return jnp.maximum(jnp.nextafter(x, jnp.inf), x + 4 * jnp.finfo(x.dtype).tiny)


def invert_temperature(temperature: Array) -> Array:
    limits = jnp.finfo(temperature.dtype)
    return jnp.clip(1 / jnp.maximum(temperature, limits.tiny), limits.tiny, limits.max)


def logits_of(probs: Array, row_max: Array) -> Array:
    """Relative to the largest weight, near which the logarithm would otherwise lose digits."""
    tiny = jnp.log(jnp.finfo(probs.dtype).tiny)
    return jnp.maximum(
        jnp.log(probs / row_max), jnp.minimum(jnp.log(probs) - jnp.log(row_max), tiny)
    )


def real(x: Array) -> Array:
    return widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Row:
    """Logits, or plain weights if `inverse_temperature` is None. A value of `max` has weight 1."""

    values: Array
    max: Array
    inverse_temperature: Array | None

    @property
    def classes(self) -> int:
        return self.values.shape[0]

    def at(self, classes: Array) -> Array:
        """Values, with those past the end as classes of no weight."""
        nothing = 0 if self.inverse_temperature is None else -jnp.inf
        return jnp.where(
            classes < self.classes, real(exactly(take, (self.values,), classes)), nothing
        )

    def weigh(self, values: Array, threshold: Array | None = None) -> Array:
        values = real(values)
        if self.inverse_temperature is None:
            return values / self.max
        weights = jnp.exp((values - self.max) * self.inverse_temperature)
        return weights if threshold is None else weights * at_least(values, threshold)

    def masses(self, threshold: Array | None = None) -> Array:
        return block_sums(self.values, lambda values: self.weigh(values, threshold))


# Lane `i` of a block holds its classes `i`, `i + 16` and so on. Combining a lane is arithmetic on
# slices, which XLA turns into one loop that keeps to registers.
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


def _by_blocks(x: Array, reduce: Callable[[Array], Array], nothing: float = -jnp.inf) -> Array:
    width = block_width(x.shape[0])
    whole = x.shape[0] // width * width
    parts = [x[:whole]]
    if whole < x.shape[0]:
        parts.append(jnp.pad(x[whole:], (0, -x.shape[0] % width), constant_values=nothing))
    found = jnp.concatenate([reduce(part.reshape(-1, width)) for part in parts])
    # A later reduction would be merged with this one, and repeat it.
    return lax.optimization_barrier(found)


def sums_by_lanes(x: Array, fn: Callable[[Array], Array], nothing: float = -jnp.inf) -> Array:
    """As `block_sums`, with +inf for NaN. `fn` may compare, and must take `nothing` to 0.

    It takes a quarter less time but longer to compile, and so serves only a pass that is much of
    the call.
    """
    return _by_blocks(x, lambda blocks: _fold(blocks, fn, lax.add).sum(1), nothing)


def maxima_by_lanes(x: Array) -> Array:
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


def likeliest(
    row: Row, block_maxima: Array, size: int, by_lanes: bool
) -> tuple[Array, Array, Array]:
    """The best `size` blocks, the best `size` values in order, and each one's place among those.

    The k best classes lie in the k blocks with the best maxima, and there in the k best lanes.
    """
    count = min(size, row.classes)

    def best_of(values: Array, threshold: Array) -> tuple[Array, Array]:
        # What cannot make the list would only churn the heap of top_k: twice the time.
        return largest(jnp.where(values < threshold, -jnp.inf, values).ravel(), count)

    blocks, threshold = lax.iota(jnp.int32, len(block_maxima)), jnp.full_like(row.max, -jnp.inf)
    if len(blocks) > size:
        best, blocks = largest(block_maxima, size)
        threshold = best[-1]
    pool, early = _read_blocks(row, blocks)
    block_of, width = None, pool.shape[1]
    if by_lanes and pool.size > 32 * size:
        best, lanes = best_of(_fold(pool, real, lax.max), threshold)
        block_of, threshold = lanes // _LANES, best[-1]
        firsts = take(blocks, block_of) * width + (lanes - take(early, block_of)) % _LANES
        pool = row.at(firsts[:, None] + jnp.arange(0, width, _LANES, dtype=jnp.int32))
    best, places = best_of(pool, threshold) if by_lanes else largest(pool.ravel(), count)
    places = lax.div(places, jnp.int32(pool.shape[1]))
    return blocks, best, places if block_of is None else take(block_of, places)
