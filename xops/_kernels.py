"""What the kernels of several ops share."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, Shaped


def index_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def is_narrow_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4


def fill_value(dtype: np.dtype) -> int | float:
    """What JAX's `mode="fill"` gives."""
    if dtype.kind in "iu":
        return jnp.iinfo(dtype).min if dtype.kind == "i" else jnp.iinfo(dtype).max
    return True if dtype == bool else np.nan


def widened(x: Array) -> Array:
    """`x` in a type that is fit to add up in."""
    return x.astype(jnp.float32) if is_narrow_float(x.dtype) else x


def put(table: Array, rows: Int[Array, "*shape"], values: Any, real: Array) -> Array:
    """`table[rows] = values` wherever `real` is true. Those rows must be distinct."""
    # With every index distinct, even those that are dropped, a GPU needs no atomics.
    outside = len(table) + jnp.arange(rows.size, dtype=rows.dtype).reshape(rows.shape)
    return table.at[jnp.where(real, rows, outside)].set(values, mode="drop", unique_indices=True)


def regrouped(arrays: Sequence[Any], *kinds: Any) -> list[Any]:
    """A call's flat arrays as one named tuple of each of `kinds`."""
    rest = iter(arrays)
    return [kind(*itertools.islice(rest, len(kind._fields))) for kind in kinds]


def over_batch(fn: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """`fn` mapped over leading axes. Unlike flattening them, this keeps their sharding."""
    for _ in range(axes):
        fn = jax.vmap(fn)
    return fn


def take(x: Array, index: Array, axis: int = 0) -> Array:
    """Out-of-range indices are clamped, so the caller must mask their results."""
    if x.shape[axis] == 0:
        return jnp.zeros_like(x, shape=(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    return jnp.take(x, index, axis, mode="clip")


def where_rows(keep: Array, rows: Array, other: Array | int = 0) -> Array:
    """`jnp.where` for a mask over the leading axes, with every bit of `rows` kept."""
    keep = jnp.expand_dims(keep, range(keep.ndim, rows.ndim))
    return exactly(_where, (rows, jnp.asarray(other).astype(rows.dtype)), keep)


def _where(x: Array, other: Array, keep: Array) -> Array:
    return jnp.where(keep, x, other)


def take_often(x: Shaped[Array, " n"], index: Int[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """`x[index]`, for indices that may repeat very often.

    Its gradient is a scatter, whose error grows with the repeats. Read from copies of `x`, which
    XLA never makes, they are spread over partial sums.
    """
    size = x.shape[0]
    copies = min(index.size // 1024, 4 * index.size // size) if type(size) is int else 1
    if copies < 4:
        return take(x, index)
    copy = jnp.arange(index.size, dtype=index.dtype).reshape(index.shape) % copies
    return (
        jnp.broadcast_to(x, (copies, size))
        .at[copy, index]
        .get(mode="clip", wrap_negative_indices=False)
    )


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
