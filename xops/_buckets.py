"""Rounds sizes up to buckets, so that ragged batches share a few compiled programs.

A plan marks each array whose size varies, as a `Table` or as `Padded`, and `pack` turns that into
a call whose shapes are those of the buckets. The true sizes go to the kernel as values. A result
is the leading part of its bucket.

An array in the caller's memory enters its bucket with no copy, as two overlapping views: its first
rows and its last, each the largest power of two that fits. Only this module knows of them.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from interop._extend import (
    ALIGNMENT,
    KNOWN,
    Array,
    Buffer,
    Call,
    Kernel,
    Planned,
    Route,
    Shape,
    Spec,
    aligned_copy,
    aligned_empty,
    bounded,
    pooled_rows,
    rehearsed,
    run_on_cpu,
    shareable,
)
from xops._kernels import exactly, is_narrow_float, take, take_runs

# The buckets between two powers of two, in sixteenths of the lower.
FINEST = (18, 20, 22, 24, 26, 28, 30, 32)
FINE = (20, 26, 32)
COARSE = (24, 32)
OCTAVES = (32,)

MOST_ROWS = 1 << 29
"""Indices are int32, and a bucket may be twice its contents. Larger calls get exact programs."""
LARGE = 16 << 20
"""The bytes from which a result's surplus costs more than further programs."""
_SPARE = 256 << 10
"""The bytes by which even the smallest result may be rounded up."""
# Narrow floats go as their bits, or XLA's CPU compiler would first widen the whole of a view.
_BITS = {dtype: np.dtype(f"u{dtype.itemsize}") for dtype in KNOWN if is_narrow_float(dtype)}


@bounded(4096)
def bucket(size: int, steps: tuple[int, ...] = FINE, least: int = 1) -> int:
    if size <= least:
        return least
    lower = 1 << ((size - 1).bit_length() - 1)
    return next(lower * step // 16 for step in steps if lower * step >= size * 16)


def result_bucket(size: int, bytes_each: int, steps: tuple[int, ...], least: int) -> int:
    """The bucket of a result of `size` rows. It has at least `least`, if those fit in 256 KB."""
    nbytes = size * bytes_each
    steps = FINEST if nbytes >= LARGE else OCTAVES if nbytes <= _SPARE else steps
    return bucket(size, steps, least if least * bytes_each <= _SPARE else 1)


def table_bucket(count: int) -> int:
    """A size above `count` that is the same for all tables that share a program."""
    return 1 << count.bit_length()


class Table(NamedTuple):
    """An array of `size * group` rows, where `size` varies. The kernel gets it as `Rows`."""

    array: Array
    size: int
    group: int = 1


class Padded(NamedTuple):
    """An array that is read as `shape`. The kernel gets it as a JAX array of `padded_shape`."""

    array: Array
    shape: Shape
    padded_shape: Shape
    fills: tuple[int | None, ...]
    """What each leading axis is padded with; None repeats its last entry. The rest do not vary."""


def padded(x: Array | None, buckets: dict[int, int], fill: int | None = 0) -> Padded | None:
    """`x` with some axes grown to their buckets."""
    if x is None or not buckets:
        return x
    shape = tuple([buckets.get(axis, size) for axis, size in enumerate(x.shape)])
    return Padded(x, x.shape, shape, (fill,) * (max(buckets) + 1))


def reshaped(x: Array, shape: Shape) -> Array:
    """`x.reshape(shape)` for whatever a plan may see."""
    if x.shape == shape:
        return x
    if type(x) is not Buffer:
        return Spec(shape, x.dtype) if isinstance(x, Spec) else x.reshape(shape)
    x = x if x.strides is None else x.row_major_copy()
    return x.view(x.address, shape, x.dtype)


class Rows(NamedTuple):
    """A table inside a kernel. `Rows(x)` has the rows of an ordinary array."""

    first: jax.Array
    last: jax.Array | None = None
    last_start: jax.Array | int = 0
    convert: Callable[[jax.Array], jax.Array] | None = None
    """Applied to the rows that are read. Views of the caller's memory are not converted whole."""

    @property
    def array(self) -> jax.Array | None:
        """The whole table, if it is an ordinary array."""
        return self.first if self.convert is None else None

    @property
    def dtype(self) -> np.dtype:
        return jax.eval_shape(self._converted, self.first).dtype

    @property
    def width(self) -> int:
        return math.prod(self.first.shape[1:])

    def take(self, index: jax.Array) -> jax.Array:
        """Out-of-range indices are clamped, so the caller must mask their rows."""
        rows = exactly(take, (self.first,), index)
        if self.last is not None:
            late = take(self.last, index - self.last_start)
            rows = jnp.where(index[..., None] < len(self.first), rows, late)
        return self._converted(rows)

    def leading(self, shape: Shape) -> jax.Array:
        """The first rows, arranged in `shape`. Those past the table's end must be masked."""
        return self.take(jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape))

    def map(self, fn: Callable[[jax.Array], jax.Array]) -> "Rows":
        """With `fn` applied to each element."""
        if self.convert is None:
            return Rows(fn(self.first))
        return self._replace(convert=lambda rows: fn(self._converted(rows)))

    def split(self, starts: jax.Array, counts: jax.Array) -> list[tuple["Rows", Any, Any]]:
        """Cuts runs of rows into parts that lie in one piece of memory, and are quicker to read."""
        if self.last is None:
            return [(self, starts, counts)]
        early = jnp.clip(len(self.first) - starts, 0, counts)
        first, last = (Rows(view, convert=self.convert) for view in (self.first, self.last))
        return [(first, starts, early), (last, starts + early - self.last_start, counts - early)]

    def slices(self, starts: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """For a part from `split`: up to `size` rows around each start, and their indices."""
        size = min(size, len(self.first))
        starts = jnp.clip(starts, 0, len(self.first) - size)
        index = starts[:, None] + lax.iota(jnp.int32, size)
        return self._converted(take_runs(self.first, starts, size)), index

    def _converted(self, rows: jax.Array) -> jax.Array:
        return rows if self.convert is None else self.convert(rows)


def pack(call: Call, crops: Sequence[Shape] = ()) -> Call:
    """A call whose arrays may also be `Table`s, `Padded` or ints, as one of plain arrays.

    For each result that the kernel returns padded, `crops` has the true sizes of its leading axes.
    """
    sizes: list[int] = []
    arrays: list[Array] = []
    readers = []
    for value in call.arrays:
        if type(value) is int:
            sizes.append(value)
            readers.append(_SIZE)
        elif type(value) is Table:
            readers.append(_pack_table(value, sizes, arrays))
        elif type(value) is Padded:
            readers.append(_pack_padded(value, sizes, arrays))
        else:
            arrays.append(value)
            readers.append(_ARRAY)
    cuts = []
    for crop, (shape, dtype) in zip(crops, call.results or (), strict=False):
        # With one axis to crop, the result already is the leading part of its bucket.
        crop = crop if len(crop) > 1 else ()
        row_bytes = math.prod(shape) // math.prod(crop) * dtype.itemsize
        room = result_bucket(math.prod(crop), row_bytes, OCTAVES, 256) if crop else 0
        cuts.append((len(crop), room))
        sizes.extend(crop)
    if not sizes:
        return call._replace(arrays=tuple(arrays))
    layout = (tuple(readers), tuple(cuts))
    return call._replace(
        kernel=_Unpacking(call.kernel, *layout),
        arrays=(np.array(sizes, np.int32), *arrays),
        deterministic=_Unpacking(call.deterministic, *layout) if call.deterministic else None,
    )


def pack_and_crop(call: Call, crops: Sequence[Shape], route: Route) -> Planned:
    """`pack`, but NumPy crops host results: 83 ms against 190 for a (B, C, L) of 70 MB."""
    if route is not Route.HOST:
        return pack(call, crops)
    assert call.results is not None
    results = run_on_cpu(pack(call._replace(results=None)))
    return [_cropped(x, shape) for x, (shape, _) in zip(results, call.results, strict=True)]


def _cropped(x: np.ndarray, shape: Shape) -> np.ndarray:
    part = x[tuple(map(slice, shape))] if shape else x
    if part.flags.c_contiguous:
        return part
    copy = pooled_rows(part.size, bucket(part.size, FINEST), (), x.dtype).reshape(shape)
    copy[...] = part
    return copy


class _Reader(NamedTuple):
    """How a program finds one of its kernel's arguments among its own."""

    kind: str
    dtype: np.dtype | None = None
    group: int = 1
    padded_shape: Shape = ()
    fills: tuple[int | None, ...] = ()


_SIZE, _ARRAY = _Reader("size"), _Reader("array")


def _pack_table(table: Table, sizes: list[int], arrays: list[Array]) -> _Reader:
    first, last, last_start = _two_views(table.array, table.size)
    arrays.extend((first, last))
    sizes.append(last_start * table.group)
    return _Reader("table", table.array.dtype, table.group)


def _pack_padded(value: Padded, sizes: list[int], arrays: list[Array]) -> _Reader:
    x, shape, padded_shape, fills = value
    if type(x) is not Buffer:
        arrays.append(_pad_on_host(x.reshape(shape), padded_shape, fills))
        return _ARRAY
    count = math.prod(shape[: len(fills)])
    if shape == padded_shape and count.bit_count() == 1:
        # Any other count goes as two views even when it fills its bucket, to share their program.
        arrays.append(reshaped(x, shape))
        return _ARRAY
    _pack_table(Table(x, count), sizes, arrays)
    sizes.extend(shape[: len(fills)])
    return _Reader("padded", x.dtype, 1, padded_shape, fills)


def _two_views(x: Array, count: int) -> tuple[Array, Array, int]:
    """The first and the last rows of `x`, and the row at which the last begin."""
    dtype = _BITS.get(x.dtype, x.dtype)
    size = table_bucket(count) // 2
    if type(x) is not Buffer:
        x = shareable(x) if x.flags.c_contiguous else aligned_copy(x)
        rows = x.reshape(count, -1).view(dtype)
        return rows[:size], rows[-size:], count - size
    if x.strides is not None or x.address % dtype.itemsize:
        x = x.row_major_copy()
    row_bytes = math.prod(x.shape) // count * dtype.itemsize
    if not ALIGNMENT % row_bytes:
        # Count the rows up to the next aligned address, so that the last view is aligned too. They
        # share a cache line with the tensor's end, so reading them cannot fault.
        count += -(x.address + count * row_bytes) % ALIGNMENT // row_bytes
        if count > 2 * size or count * row_bytes <= ALIGNMENT:
            size = table_bucket(count) // 2
    shape = (size, row_bytes // dtype.itemsize)
    first = x.view(x.address, shape, dtype)
    if size == count:
        return first, first, 0
    step = row_bytes if ALIGNMENT % row_bytes else 0
    return first, x.view(x.address + (count - size) * row_bytes, shape, dtype, step), count - size


def _pad_on_host(x: np.ndarray, shape: Shape, fills: Sequence[int | None]) -> np.ndarray:
    if x.shape == shape:
        return x
    result = aligned_empty(shape, x.dtype)
    if rehearsed.get() is not None:
        return result
    result[tuple(map(slice, x.shape))] = x
    for axis, fill in reversed(list(enumerate(fills))):
        before, size = tuple(map(slice, x.shape[:axis])), x.shape[axis]
        if size < shape[axis]:
            last = result[(*before, slice(size - 1, size))]
            result[(*before, slice(size, None))] = last if fill is None else fill
    return result


@dataclasses.dataclass(unsafe_hash=True)
class _Unpacking:
    """Undoes `pack` inside the program, around a kernel."""

    kernel: Kernel
    readers: tuple[_Reader, ...]
    cuts: tuple[tuple[int, int], ...]
    """For each result, how many of its axes to crop, and the bucket of what is left of them."""

    def __call__(self, all_sizes: jax.Array, *rest: Any) -> tuple[jax.Array, ...]:
        sizes, arrays = iter(all_sizes), iter(rest)
        arguments = [_unpack_one(reader, sizes, arrays) for reader in self.readers]
        # What is left of `rest` is the call's static arguments.
        results = list(self.kernel(*arguments, *arrays))
        for i, (rank, count) in enumerate(self.cuts):
            if rank:
                results[i] = _crop(results[i], list(itertools.islice(sizes, rank)), count)
        return tuple(results)


def _unpack_one(reader: _Reader, sizes: Iterator[jax.Array], arrays: Iterator[Any]) -> Any:
    if reader.kind == "size":
        return next(sizes)
    if reader.kind == "array":
        return next(arrays)
    first, last = (x.reshape(len(x) * reader.group, -1) for x in itertools.islice(arrays, 2))
    rows = Rows(first, last, next(sizes), lambda bits: bits.view(reader.dtype))
    if reader.kind == "table":
        return rows
    return _pad(rows, [next(sizes) for _ in reader.fills], reader.padded_shape, reader.fills)


def _pad(
    rows: Rows, sizes: Sequence[jax.Array], shape: Shape, fills: Sequence[int | None]
) -> jax.Array:
    indices = [lax.broadcasted_iota(jnp.int32, shape[: len(sizes)], i) for i in range(len(sizes))]
    source = jnp.int32(0)
    for index, size in zip(indices, sizes, strict=True):
        source = source * size + jnp.minimum(index, size - 1)
    x = rows.take(source)
    for index, size, fill in zip(indices, sizes, fills, strict=True):
        if fill is not None:
            x = x.astype(jnp.int64) if fill < 0 and x.dtype.kind == "u" else x
            x = jnp.where(index[..., None] < size, x, jnp.asarray(fill, x.dtype))
    return x.reshape(shape)


def _crop(x: jax.Array, sizes: Sequence[jax.Array], count: int) -> jax.Array:
    """The part of `x` within `sizes` on its leading axes, as the first of `count` rows."""
    rest, source, stride = lax.iota(jnp.int32, count), jnp.int32(0), 1
    for size, padded_size in reversed(list(zip(sizes, x.shape, strict=False))):
        source += lax.rem(rest, size) * stride
        rest, stride = lax.div(rest, size), stride * padded_size
    return take(x.reshape(stride, -1), source)
