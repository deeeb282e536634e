"""A row's likeliest classes, with no sort. Among equal values the lower id comes first.

The best `k` classes lie in the `k` groups of neighbours with the best maxima. So a row is narrowed
to `k` blocks, those to `k` groups of 8, and those to `k` classes.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from interop._extend import by_platform
from xops._kernels import is_sharded, take
from xops._sampling.blocks import NO_CLASS, Row, block_width, members

SHORTLIST = 64
"""Up to this many classes, a GPU ranks by comparing all with all, and calls no library."""

_GROUP = 8
_MOST_COMPARED = 1280


def likeliest(row: Row, maxima: Float[Array, " blocks"], count: int) -> Int[Array, " count"]:
    """The ids of the best `count` classes, or of all if there are fewer, the likeliest first."""
    size, count = block_width(row.classes), min(count, row.classes)
    floor = jnp.full_like(row.max, -jnp.inf)
    groups, floor = _best_groups(maxima, lax.iota(jnp.int32, len(maxima)), count, floor)
    if len(groups) * size > _GROUP * count and size > _GROUP and not size % _GROUP:
        values = row.in_groups(groups, size).reshape(-1, _GROUP)
        # The CPU does not vectorise a reduction over so few.
        maxima = by_platform(
            cpu=lambda: functools.reduce(lax.max, values.T), default=lambda: values.max(1)
        )
        groups, size = members(groups, size // _GROUP).ravel(), _GROUP
        groups, floor = _best_groups(maxima, groups, count, floor)
    values, ids = row.in_groups(groups, size).ravel(), members(groups, size).ravel()
    return _best(values, ids, count, floor, in_order=True)[0]


def _best_groups(maxima: Array, groups: Array, count: int, floor: Array) -> tuple[Array, Array]:
    return (groups, floor) if len(groups) <= count else _best(maxima, groups, count, floor, False)


def _best(
    values: Array, ids: Array, count: int, floor: Array, in_order: bool
) -> tuple[Array, Array]:
    """The ids of the best `count` values, none of which is below `floor`, and a higher floor.

    They are `in_order` of their values, or else in the order that this function needs of `ids`.
    """

    def by_library() -> tuple[Array, Array]:
        # top_k prefers the earlier of two equals, so `ids` must ascend. It puts 0.0 before -0.0.
        # What is below the floor would only churn its heap: twice the time.
        candidates = jnp.where(values < floor, -jnp.inf, jnp.where(values == 0, 0, values))
        # Merged with a later slice, top_k turns into a full sort: 50 times the time. One barrier
        # for both results aborts XLA inside shard_map.
        best, positions = map(lax.optimization_barrier, lax.top_k(candidates, count))
        return take(ids, positions if in_order else jnp.sort(positions)), best[-1]

    def by_comparing() -> tuple[Array, Array]:
        return _by_comparing(values, ids, count), floor

    if is_sharded(values):
        # XLA shards a sort by its batch, but gathers every row for top_k.
        return lax.sort((-jnp.where(values == 0, 0, values), ids), num_keys=2)[1][:count], floor
    if count > SHORTLIST:
        return by_library()
    return by_platform(cpu=by_library, default=by_comparing)


def _by_comparing(values: Array, ids: Array, count: int) -> Array:
    if len(values) > _MOST_COMPARED:
        # Only the blocks of a very long row are so many, and their ids are their positions.
        padded = jnp.pad(values, (0, -len(values) % 16), constant_values=-jnp.inf)
        maxima = padded.reshape(-1, 16).max(1)
        ids = members(_by_comparing(maxima, lax.iota(jnp.int32, len(maxima)), count), 16).ravel()
        values = take(padded, ids)
    values = lax.optimization_barrier(values)
    precedes = (values > values[:, None]) | ((values == values[:, None]) & (ids < ids[:, None]))
    ranks = lax.optimization_barrier(precedes.sum(1, jnp.int32))
    wanted = ranks == lax.iota(jnp.int32, count)[:, None]
    return lax.optimization_barrier(jnp.where(wanted, ids, NO_CLASS).min(1))


def first_maximum(row: Row, maxima: Array) -> Array:
    ids = members(lax.argmax(maxima, 0, jnp.int32), block_width(row.classes))
    return ids[0] + lax.argmax(row.at(ids), 0, jnp.int32)
