"""One row's weights, and their sums over blocks of classes.

XLA on the CPU has a fast path for sums of plain arithmetic, three to ten times the speed of one
with a comparison inside. So masks here are arithmetic too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from xops._kernels.common import exactly, take, widened

# Wider blocks make the first race cheaper, and the top-k shortlist longer.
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
        return blocks.sum(1) if combine is lax.add else blocks.max(1)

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


def at_least(x: Array, floor: Array) -> Array:
    """1 where `x >= floor`, and else 0. Values under 1e-38 apart count as equal."""
    limits = jnp.finfo(x.dtype)
    return jnp.maximum(jnp.minimum(x - jnp.maximum(floor, limits.min), 0) * limits.max + 1, 0)


def just_above(x: Array) -> Array:
    return jnp.maximum(jnp.nextafter(x, jnp.inf), x + 4 * jnp.finfo(x.dtype).tiny)


def sharpness_of(temperature: Array) -> Array:
    limits = jnp.finfo(temperature.dtype)
    return jnp.clip(1 / jnp.maximum(temperature, limits.tiny), limits.tiny, limits.max)


def logits_of(probs: Array, top: Array) -> Array:
    """Relative to the largest weight, near which the logarithm would otherwise lose digits."""
    tiny = jnp.log(jnp.finfo(probs.dtype).tiny)
    return jnp.maximum(jnp.log(probs / top), jnp.minimum(jnp.log(probs) - jnp.log(top), tiny))


def real(x: Array) -> Array:
    return widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Row:
    """Logits, or plain weights if `sharpness` is None. A value of `top` has weight 1."""

    values: Array
    top: Array
    sharpness: Array | None

    @property
    def classes(self) -> int:
        return self.values.shape[0]

    def at(self, classes: Array) -> Array:
        """Values, with those past the end as classes of no weight."""
        nothing = 0 if self.sharpness is None else -jnp.inf
        return jnp.where(
            classes < self.classes, real(exactly(take, (self.values,), classes)), nothing
        )

    def weigh(self, values: Array, floor: Array | None = None) -> Array:
        values = real(values)
        if self.sharpness is None:
            return values / self.top
        weights = jnp.exp((values - self.top) * self.sharpness)
        return weights if floor is None else weights * at_least(values, floor)

    def masses(self, floor: Array | None = None) -> Array:
        return block_sums(self.values, lambda values: self.weigh(values, floor))
