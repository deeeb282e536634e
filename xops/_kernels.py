"""What the kernels of several ops share."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, Shaped


def index_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def is_narrow_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4


def widened(x: Array) -> Array:
    """`x` in a type that is fit to add up in."""
    return x.astype(jnp.float32) if is_narrow_float(x.dtype) else x


def put(table: Array, rows: Int[Array, "*shape"], values: Any, real: Array) -> Array:
    """`table` with `values` in those of `rows` that are `real`, which must be distinct."""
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
    return jnp.take(x, index, axis, mode="clip")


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


class Rows(NamedTuple):
    """A table of `count` rows as two windows of one size: its first rows, and its last."""

    first: Shaped[Array, "window width"]
    last: Shaped[Array, "window width"]
    count: Int[Array, ""] | int  # type: ignore[assignment]

    def take(self, rows: Int[Array, "*shape"]) -> Shaped[Array, "*shape width"]:
        """A row outside the table gives any other."""
        window = len(self.first)
        late = take(self.last, rows - (self.count - window))
        return jnp.where(rows[..., None] < window, take(self.first, rows), late)

    def split(self, parts: int) -> "Rows":
        """The same table with each row cut into `parts` rows."""
        first, last = (x.reshape(len(x) * parts, -1) for x in (self.first, self.last))
        return Rows(first, last, self.count * parts)


def vector(first: Array, last: Array | None, count: Array, size: int) -> Shaped[Array, " size"]:
    """Elements that the host has padded, or that come as two windows, with anything after them."""
    if last is None:
        return first
    return Rows(first, last, count).take(lax.iota(jnp.int32, size))[:, 0]


def unpadded_rows(sizes: Sequence[Array], shape: Sequence[int]) -> Int[Array, "*shape"]:
    """For each place in a padded `shape`, its row-major place among the true `sizes`, or -1."""
    rows, inside = jnp.int32(0), jnp.bool_(True)
    for axis, size in enumerate(sizes):
        index = lax.broadcasted_iota(jnp.int32, shape, axis)
        rows, inside = rows * size + index, inside & (index < size)
    return jnp.where(inside, rows, -1)


def pad(table: Rows, sizes: Sequence[Array], shape: Sequence[int]) -> Array:
    """A table whose rows run over axes of `sizes`, with zeros added up to `shape`."""
    rows = unpadded_rows(sizes, shape[: len(sizes)])
    zero = jnp.zeros((), table.first.dtype)
    return jnp.where(rows[..., None] < 0, zero, table.take(rows)).reshape(shape)


def unpad(x: Array, sizes: Sequence[Array], count: int) -> Shaped[Array, "count width"]:
    """The part of `x` within `sizes` on its leading axes, as the first rows of a table."""
    rest, source, stride = lax.iota(jnp.int32, count), jnp.int32(0), 1
    for size, bucket in reversed(list(zip(sizes, x.shape))):  # noqa: B905
        source += lax.rem(rest, size) * stride
        rest, stride = lax.div(rest, size), stride * bucket
    return take(x.reshape(stride, -1), source)
