"""Maps a kernel for one row over a batch, and skips work that only some rows need."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import is_sharded, over_batch
from xops._sampling.blocks import WIDEST, block_sums, block_width, real, sums_by_lanes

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
            valid &= self.top_k >= -1
        for share in (self.top_p, self.min_p):
            if share is not None:
                valid &= (share >= 0) & (share <= 1)
        return valid


class Input(NamedTuple):
    """What is fixed about the data when a kernel is compiled."""

    probs: bool
    candidates: int
    """The most that `top_k` can be without a search."""
    all_top_k: bool
    """Whether top-k is known to be on in every row, which spares a third of the compile."""
    on_host: bool = False
    """Whether the data is known to lie in host memory, which spares tracing the GPU's form."""

    @property
    def nothing(self) -> float:
        return 0.0 if self.probs else -math.inf


class Control(NamedTuple):
    """Where the rows lie, and so how they loop and branch."""

    on_mesh: bool
    on_gpu: bool
    in_lockstep: bool
    """Every row takes every step. On a mesh, to agree on whether to go on takes a collective."""

    def without_waits(self) -> "Control":
        """At each branch a GPU makes the host wait, unless the program is a CUDA graph."""
        return self._replace(in_lockstep=self.in_lockstep or self.on_gpu)

    def sums(self, x: Array, fn: Callable[[Array], Array], nothing: float = -math.inf) -> Array:
        """One for each block. `fn` must take `nothing` to 0. A NaN may count as +inf."""
        if self.on_gpu or self.on_mesh or len(x) < LONG_ROW:
            return block_sums(x, fn)
        return sums_by_lanes(real(x) if x.dtype.kind in "iub" else x, fn, nothing)

    def row_sum(self, x: Array, fn: Callable[[Array], Array], nothing: float = -math.inf) -> Array:
        return self.sums(x, fn, nothing).sum()

    def repeat(self, more: Callable[[T], Array], step: Callable[[T], T], state: T, most: int) -> T:
        if not self.in_lockstep:
            return lax.while_loop(more, step, state)
        return lax.fori_loop(0, most, lambda _, s: choose(more(s), step(s), s), state)

    def when(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        if self.in_lockstep:
            return choose(needed, compute(), otherwise)
        otherwise = varying_like(needed, otherwise)
        return lax.cond(
            _anyone(needed), lambda: choose(needed, compute(), otherwise), lambda: otherwise
        )


@jax.custom_batching.custom_vmap
def _anyone(truth: Array) -> Array:
    """One truth for a whole vmap, the caller's too. On a batched one, a cond runs both sides."""
    return truth


@_anyone.def_vmap
def _anyone_of(size: int, batched: list[bool], truths: Array) -> tuple[Array, bool]:
    return _anyone(truths.any()), False


def choose(truth: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(truth, x, y), a, b)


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


def in_whole_blocks(x: Array, nothing: float) -> Array:
    """Pads long rows on a mesh, so that no block straddles two devices in any later pass."""
    if not is_sharded(x) or block_width(x.shape[-1]) < WIDEST:
        return x
    extra = -x.shape[-1] % (WIDEST * jax.typeof(x).sharding.mesh.size)
    return jnp.pad(real(x), [(0, 0)] * (x.ndim - 1) + [(0, extra)], constant_values=nothing)


def on_platform(fn: Callable[[Any, Control], T], args: Any, x: Array, given: Input) -> T:
    """`fn(args, control)`, in the form for the device that the program is compiled for."""

    def in_form(on_gpu: bool) -> Callable[[Any], T]:
        return lambda args: fn(args, Control(is_sharded(x), on_gpu, is_sharded(x)))

    if given.on_host or is_sharded(x):
        return in_form(False)(args)
    return lax.platform_dependent(args, cpu=in_form(False), default=in_form(True))


def each_row(
    fn: Callable[..., Any],
    x: Array,
    options: Options,
    given: Input,
    *rest: Any,
    may_pad: bool = True,
) -> Any:
    """`fn(row, options, *rest, control)` over the batch."""
    batch, searches = x.shape[:-1], options.top_p is not None and not given.all_top_k

    def over_rows(args: Any, control: Control) -> Any:
        leaves, tree = jax.tree.flatten(args)
        # A scalar stays out of the map, or it would be spread over the rows for each branch.
        args = [leaf if leaf.ndim else None for leaf in leaves]

        def one(*own: Array | None) -> Any:
            joined = (b if a is None else a for a, b in zip(own, leaves, strict=True))
            return fn(*jax.tree.unflatten(tree, joined), control)

        if (
            control.on_gpu
            or control.on_mesh
            or not (searches and batch and x.shape[-1] >= LONG_ROW)
        ):
            return over_batch(one, len(batch))(*args)
        # One row after another, so that each stays in cache and stops early.
        flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(batch) :]), args)
        results = lax.map(lambda row: one(*row), flat)
        return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), results)

    rows = in_whole_blocks(x, given.nothing) if may_pad else x
    return on_platform(over_rows, (rows, _row_options(options, x), *rest), x, given)
