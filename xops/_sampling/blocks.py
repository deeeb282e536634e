"""One row's weights, and their sums and maxima over blocks of neighbouring classes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from interop._extend import by_platform
from xops._kernels import exactly, is_sharded, take, widened

# Wider blocks make the draw of a block cheaper, and the search for the likeliest classes dearer.
WIDEST = 128
LONG_ROW = 8192
"""From here a pass over a row costs more than the steps around it."""
NO_CLASS = 2**31 - 1
"""An id after all others."""

_UNSPLIT = 32
_VECTOR = 16

Term = Callable[[Array, Array], Array]
"""From classes' values and ids to what is added up."""


def real(x: Array) -> Array:
    return widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def block_width(classes: int) -> int:
    if classes <= _UNSPLIT:
        return classes
    return min(WIDEST, 1 << ((classes - 1).bit_length() // 2))


def members(groups: Int[Array, "*groups"], size: int) -> Int[Array, "*groups size"]:
    """The ids in each group of `size` neighbours."""
    return groups[..., None] * size + lax.iota(jnp.int32, size)


class Cut(NamedTuple):
    """The last class that a filter keeps. Among equal values, the lower id is the likelier."""

    value: Float[Array, ""]
    id: Int[Array, ""]

    @staticmethod
    def from_value(value: Array) -> "Cut":
        """Keeps all that reach `value`."""
        return Cut(value, jnp.full_like(value, NO_CLASS, jnp.int32))

    def keeps(self, values: Array, ids: Array) -> Bool[Array, "..."]:
        return (values > self.value) | ((values == self.value) & (ids <= self.id))

    def stricter(self, other: "Cut | None") -> "Cut":
        if other is None:
            return self
        is_other = self.keeps(*other)
        return Cut(*(jnp.where(is_other, b, a) for a, b in zip(self, other, strict=True)))


@dataclasses.dataclass(frozen=True)
class Row:
    """Logits, or plain weights if `inverse_temperature` is None. A value of `max` has weight 1."""

    values: Array
    max: Array
    inverse_temperature: Array | None

    @property
    def classes(self) -> int:
        return self.values.shape[0]

    @property
    def nothing(self) -> float:
        """The value of a class of no weight."""
        return 0.0 if self.inverse_temperature is None else -jnp.inf

    def at(self, ids: Array) -> Array:
        values = real(exactly(take, (self.values,), ids))
        return jnp.where(ids < self.classes, values, self.nothing)

    def in_groups(self, groups: Array, size: int) -> Array:
        """The values of `members(groups, size)`."""
        if self.classes % size or is_sharded(self.values):
            return self.at(members(groups, size))
        return real(exactly(take, (self.values.reshape(-1, size),), groups))

    def weigh(self, values: Array, ids: Array | None, cut: Cut | None = None) -> Array:
        if self.inverse_temperature is None:
            return values / self.max
        # A greedy row's gaps are scaled twice, so that even the smallest leaves no weight.
        limits = jnp.finfo(values.dtype)
        is_greedy = self.inverse_temperature >= 1 / limits.tiny
        again = jnp.where(is_greedy, self.inverse_temperature, 1)
        # The clamp keeps XLA from multiplying two constant factors first, which would overflow.
        gaps = jnp.maximum((values - self.max) * self.inverse_temperature, limits.min)
        weights = jnp.exp(gaps * again)
        return (
            weights if cut is None or ids is None else jnp.where(cut.keeps(values, ids), weights, 0)
        )

    def masses(self, cut: Cut | None = None) -> Float[Array, " blocks"]:
        return block_sums(self.values, functools.partial(self.weigh, cut=cut), self.nothing)


def has_mass(masses: Array) -> Array:
    total = masses.sum()
    return (total > 0) & (total < jnp.inf)


def block_sums(x: Array, term: Term, nothing: float = -jnp.inf) -> Float[Array, " blocks"]:
    """`term` must take `nothing` to 0. A block with NaN sums to NaN or +inf."""
    return _over_blocks(x, term, nothing, lax.add)


def block_maxima(x: Array) -> Float[Array, " blocks"]:
    """+inf for a block that holds NaN."""
    return _over_blocks(x, lambda values, ids: values, -jnp.inf, lax.max)


def _nan_as_inf(x: Array) -> Array:
    return jnp.where(x == x, x, jnp.inf)


def _over_blocks(x: Array, term: Term, nothing: float, combine: Callable[..., Array]) -> Array:
    width = block_width(len(x))

    def plainly(first: int = 0) -> Array:
        """From block `first` on."""
        rest = jnp.pad(real(x[first * width :]), (0, -len(x) % width), constant_values=nothing)
        blocks = rest.reshape(-1, width)
        terms = term(blocks, members(first + lax.iota(jnp.int32, len(blocks)), width))
        return terms.sum(1) if combine is lax.add else _nan_as_inf(terms).max(1)

    def by_vectors() -> Array:
        whole = len(x) // width
        found = _by_vectors(x, whole, width, term, combine)
        return found if len(x) == whole * width else jnp.concatenate([found, plainly(whole)])

    is_plain = len(x) <= _UNSPLIT or width % _VECTOR or is_sharded(x)
    found = plainly() if is_plain else by_platform(cpu=by_vectors, default=plainly)
    # Merged with this one, a later reduction would read the whole row again.
    return lax.optimization_barrier(found)


def _by_vectors(
    x: Array, count: int, width: int, term: Term, combine: Callable[..., Array]
) -> Array:
    """For the CPU, where a reduction with a comparison inside takes three to ten times as long.

    Each block's vectors of 16 are combined by arithmetic on slices, which XLA keeps in registers.
    """
    ids = members(lax.iota(jnp.int32, count) * (width // _VECTOR), _VECTOR)

    def vector(x: Array, i: int) -> Array:
        blocks = x[: count * width].reshape(count, -1, _VECTOR)
        return lax.index_in_dim(blocks, i, 1, keepdims=False)

    def terms(i: int) -> Array:
        return term(real(exactly(functools.partial(vector, i=i), (x,))), ids + i * _VECTOR)

    # The comparison also keeps XLA's library of reductions from taking the loop apart.
    combined = _nan_as_inf(functools.reduce(combine, map(terms, range(width // _VECTOR))))
    if combine is lax.add:
        return combined.sum(1)

    def in_order(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    # XLA keeps a reduction of integers in the same loop, but writes floats out first.
    bits = lax.bitcast_convert_type(combined, np.dtype(f"i{combined.dtype.itemsize}"))
    return lax.bitcast_convert_type(in_order(in_order(bits).max(1)), combined.dtype)
