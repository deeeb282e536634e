"""Maps a kernel for one row over a batch, and says which steps of the sampler it holds."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from interop._extend import by_platform
from xops._kernels import is_sharded, over_batch
from xops._sampling.blocks import LONG_ROW, WIDEST, block_width, real

T = TypeVar("T")

ROUNDS = 8
"""Each round of top-p's rejection sampling discards a uniform share of the mass. Eight leave one
row in 10**7 to the search at p = 0.5, and one in 400 at p = 0.1."""


class Options(NamedTuple):
    """One row's options. None is off for every row, and leaves its work out of the program."""

    temperature: Array | None
    top_k: Array | None
    top_p: Array | None
    min_p: Array | None

    @property
    def has_cut(self) -> bool:
        """Whether there is a top-k or a top-p."""
        return self.top_k is not None or self.top_p is not None

    def are_valid(self) -> Array:
        valid = jnp.array(True)
        if self.temperature is not None:
            valid &= (self.temperature >= 0) & jnp.isfinite(self.temperature)
        if self.top_k is not None:
            valid &= self.top_k >= -1
        for share in (self.top_p, self.min_p):
            if share is not None:
                valid &= (share >= 0) & (share <= 1)
        return valid


class Steps(NamedTuple):
    """The steps that a program holds. Each settles the rows that it can, and all agree.

    1. A `shortlist` of the 64 likeliest classes settles a top-k up to that.
    2. `rounds` of rejection sampling settle nearly every draw that has no top-k.
    3. A `search` for the last class that is kept settles any row.
    """

    shortlist: bool = True
    rounds: int = ROUNDS
    search: bool = True
    branches: bool = True
    """Whether to skip what no row needs. Otherwise every row takes every step."""

    def for_data(self, x: Array) -> "Steps":
        """On a mesh, to agree on a branch would take a collective."""
        return (
            self._replace(shortlist=False, search=True, branches=False) if is_sharded(x) else self
        )

    def repeat(self, more: Callable[[T], Array], step: Callable[[T], T], state: T, most: int) -> T:
        if self.branches:
            return lax.while_loop(more, step, state)
        return lax.fori_loop(0, most, lambda _, s: choose(more(s), step(s), s), state)

    def when(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        if not self.branches:
            return choose(needed, compute(), otherwise)
        otherwise = varying_like(needed, otherwise)
        return lax.cond(
            _anyone(needed.any()), lambda: choose(needed, compute(), otherwise), lambda: otherwise
        )


@jax.custom_batching.custom_vmap
def _anyone(condition: Array) -> Array:
    """One condition for a whole vmap, the caller's too. On a batched one, cond runs both sides."""
    return condition


@_anyone.def_vmap
def _anyone_of(size: int, batched: list[bool], conditions: Array) -> tuple[Array, bool]:
    return _anyone(conditions.any()), False


def choose(condition: Array, a: T, b: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def varying_like(x: Array, state: T) -> T:
    """`state`, marked as differing over the same `shard_map` axes as `x`, as a loop demands."""
    return choose(x == x, state, state)


def _row_options(options: Options, x: Array) -> Options:
    """The options in the types that the kernels compute in: scalars, or one for each row."""
    dtype, batch = jax.eval_shape(real, x).dtype, x.shape[:-1]
    top_k = options.top_k
    if top_k is not None:
        # At -1, or with every class kept, top-k is off.
        exact = jnp.where(real(top_k) < -1, -2, jnp.maximum(top_k.astype(jnp.int32), 0))
        top_k = jnp.where(real(top_k) >= x.shape[-1], 0, exact)
    cast = Options(*(None if o is None else o.astype(dtype) for o in options))._replace(top_k=top_k)
    return jax.tree.map(lambda o: jnp.broadcast_to(o, batch) if o.ndim else o, cast)


def in_whole_blocks(x: Array, probs: bool = False) -> Array:
    """Pads long rows on a mesh, so that no block straddles two devices in any later pass."""
    if not is_sharded(x) or block_width(x.shape[-1]) < WIDEST:
        return x
    extra = -x.shape[-1] % (WIDEST * jax.typeof(x).sharding.mesh.size)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, extra)]
    return jnp.pad(real(x), padding, constant_values=0 if probs else -jnp.inf)


def _stored(row: Array) -> Array:
    """`row`, written to so that XLA stores it. A pass that slices it out itself is not vectorised,
    and takes eight times as long.
    """
    return lax.dynamic_update_slice(row, lax.optimization_barrier(row[:1]), (0,))


def each_row(
    fn: Callable[..., T], x: Array, options: Options, *rest: Any, may_stop: Steps | None = None
) -> T:
    """`fn(row, options, *rest)` over the batch. Give its steps if a row `may_stop` early."""
    batch = x.shape[:-1]
    leaves, tree = jax.tree.flatten((x, _row_options(options, x), *rest))
    # A scalar stays out of the map, or it would be spread over the rows for each branch.
    mapped = [leaf if leaf.ndim else None for leaf in leaves]

    def one(own: list[Array | None]) -> T:
        joined = (b if a is None else a for a, b in zip(own, leaves, strict=True))
        return fn(*jax.tree.unflatten(tree, joined))

    def together() -> T:
        return over_batch(one, len(batch))(mapped)

    def one_by_one() -> T:
        """For the CPU, so that each row stays in cache and stops early."""
        rows = jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(batch) :]), mapped)
        results = lax.map(lambda own: one([_stored(own[0]), *own[1:]]), rows)
        return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), results)

    if not (may_stop and may_stop.branches and batch and x.shape[-1] >= LONG_ROW):
        return together()
    return by_platform(cpu=one_by_one, default=together)
