"""Maps a kernel for one row over a batch, and skips work that only some rows need."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import is_sharded, over_batch
from xops._sampling.blocks import WIDEST, block_width, real

T = TypeVar("T")


# From here a pass over a row costs more than the steps around it.
LONG_ROW = 8192


class Options(NamedTuple):
    """One row's options. None is off for every row, and leaves its work out of the program."""

    temperature: Array | None
    top_k: Array | None
    top_p: Array | None
    min_p: Array | None

    def are_valid(self) -> Array:
        valid = jnp.array(True)
        if self.temperature is not None:
            valid &= (self.temperature >= 0) & jnp.isfinite(self.temperature)
        if self.top_k is not None:
            valid &= self.top_k >= 0
        for share in (self.top_p, self.min_p):
            if share is not None:
                valid &= (share >= 0) & (share <= 1)
        return valid


class Control(NamedTuple):
    """Rows on a mesh go `in_lockstep`: to agree on whether to go on would take a collective."""

    in_lockstep: bool

    def repeat(self, more: Callable[[T], Array], step: Callable[[T], T], state: T, most: int) -> T:
        if not self.in_lockstep:
            return lax.while_loop(more, step, state)
        return lax.fori_loop(0, most, lambda _, s: _choose(more(s), step(s), s), state)

    def when(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        if self.in_lockstep:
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


def _in_whole_blocks(x: Array, nothing: float) -> Array:
    """Pads long rows on a mesh, so that no block straddles two devices in any later pass."""
    if not is_sharded(x) or block_width(x.shape[-1]) < WIDEST:
        return x
    extra = -x.shape[-1] % (WIDEST * jax.typeof(x).sharding.mesh.size)
    return jnp.pad(real(x), [(0, 0)] * (x.ndim - 1) + [(0, extra)], constant_values=nothing)


def each_row(
    fn: Callable[..., Any], x: Array, options: Options, nothing: float | None, *rest: Any
) -> Any:
    """`fn(row, options, *rest, control)` over the batch. Rows may be padded with `nothing`."""
    control, batch = Control(is_sharded(x)), x.shape[:-1]

    def one(*args: Any) -> Any:
        return fn(*args, control)

    args = (x if nothing is None else _in_whole_blocks(x, nothing), _row_options(options, x), *rest)
    searches = options.top_p is not None and options.top_k is None
    if searches and batch and x.shape[-1] >= LONG_ROW and not control.in_lockstep:
        return row_by_row(one, batch, *args)
    return over_batch(one, len(batch))(*args)
