"""Lays out a batch of logits or weights as rows, each with its own options."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from interop._mesh import is_spread
from xops._kernels.common import over_batch
from xops._kernels.control import Pace, row_by_row
from xops._kernels.filters import Options
from xops._kernels.weights import (
    WIDEST,
    block_width,
    real,
)

# From here a pass over a row costs more than the steps around it.
LONG_ROW = 8192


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
