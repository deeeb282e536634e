"""Work that only some rows need."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


class Pace(NamedTuple):
    """Rows on a mesh go in `lockstep`: to agree on whether to go on would take a collective."""

    lockstep: bool

    def repeat(self, more: Callable[[T], Array], step: Callable[[T], T], state: T, most: int) -> T:
        if not self.lockstep:
            return lax.while_loop(more, step, state)
        return lax.fori_loop(0, most, lambda _, s: _choose(more(s), step(s), s), state)

    def when(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        if self.lockstep:
            return _choose(needed, compute(), otherwise)
        otherwise = varying_like(needed, otherwise)
        return lax.cond(
            _anyone(needed), lambda: _choose(needed, compute(), otherwise), lambda: otherwise
        )


@jax.custom_batching.custom_vmap
def _anyone(truth: Array) -> Array:
    """One truth for a whole vmap, the caller's too. On a batched one, a cond runs both sides."""
    return truth


@_anyone.def_vmap
def _anyone_of(size: int, batched: list[bool], truths: Array) -> tuple[Array, bool]:
    return _anyone(truths.any()), False


def _choose(truth: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(truth, x, y), a, b)


def varying_like(x: Array, state: T) -> T:
    """`state`, marked as differing over the same `shard_map` axes as `x`, as a loop demands."""
    return _choose(x == x, state, state)


def row_by_row(fn: Callable[..., Any], batch: tuple[int, ...], *args: Any) -> Any:
    """`fn` on one row after another on the CPU, so that each stays in cache and stops early."""
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(batch) :]), args)
    results = lax.platform_dependent(
        flat,
        cpu=lambda rows: lax.map(lambda row: fn(*row), rows),
        default=lambda rows: jax.vmap(fn)(*rows),
    )
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)
