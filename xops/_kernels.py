"""What the kernels of several ops share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def index_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def is_narrow_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4


def widened(x: Array) -> Array:
    """`x` in a type that is fit to add up in."""
    return x.astype(jnp.float32) if is_narrow_float(x.dtype) else x


def over_batch(fn: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """`fn` mapped over leading axes. Unlike flattening them, this keeps their sharding."""
    for _ in range(axes):
        fn = jax.vmap(fn)
    return fn


def take(x: Array, index: Array, axis: int = 0) -> Array:
    return jnp.take(x, index, axis, mode="clip")


def take_runs(flat: Array, starts: Array, count: int) -> Array:
    """`count` elements from each of `starts`. A run that would not fit is moved until it does."""

    def run(start: Array) -> Array:
        return lax.dynamic_slice_in_dim(flat, start, count, allow_negative_indices=False)

    return over_batch(run, starts.ndim)(starts)


def exactly(move: Callable[..., Array], data: tuple[Array, ...], *index: Any) -> Array:
    """`move(*data, *index)`, for a function that only moves `data`, with every bit kept.

    XLA moves narrow floats by way of float32, which changes NaNs. So they go as integers, and
    their gradients add up in float32.
    """
    if is_narrow_float(data[0].dtype):
        return _move_bits(move, data, index)
    return move(*data, *index)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _move_bits(move: Callable[..., Array], data: tuple[Array, ...], index: Any) -> Array:
    dtype = data[0].dtype
    bits = [lax.bitcast_convert_type(x, np.dtype(f"u{dtype.itemsize}")) for x in data]
    return lax.bitcast_convert_type(move(*bits, *index), dtype)


@_move_bits.defjvp
def _move_tangents(move: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    data, index = primals
    moved = move(*map(widened, tangents[0]), *index)
    return _move_bits(move, data, index), moved.astype(data[0].dtype)


def is_sharded(x: Any) -> bool:
    """Whether the compiler will split a traced array over devices. Not so inside `shard_map`."""
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))
