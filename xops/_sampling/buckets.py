"""Rounds a batch up to a bucket, so that a server's changing batch shares a few programs."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from interop._extend import (
    Array,
    Buffer,
    Call,
    Shape,
    Spec,
    aligned_empty,
    bounded,
    is_inexact,
    pull_back,
    row_windows,
)
from xops._buckets import FINE, FINEST, OCTAVES, bucket
from xops._sampling.bucket_kernels import Padding, on_padded

FIRST_ROW = -1
"""The rank that marks the place of a batch's first row."""

_MANY_ROWS = 256
# Above this, a padded copy costs more than a program of the batch's own size.
_MOST_BYTES = 1 << 30

_padding = bounded(1024)(Padding)


@dataclasses.dataclass(slots=True)
class Batch:
    """A call whose rows do not affect each other. Its last static argument turns its check on."""

    call: Call
    data: Array
    shape: Shape
    ranks: Sequence[int]
    """For each array, the axes that it has for one row. Any before those run over the batch."""
    results: Sequence[tuple[Shape, np.dtype]]
    """For one row."""
    lengths: dict[int, int] = dataclasses.field(default_factory=dict)
    """By an array's position, the bucket of its first axis after the batch's."""
    has_ragged_result: bool = False
    """Whether the first result has such an axis too."""
    is_copied: bool = False
    """Whether the kernel works on a copy of the data."""


@bounded(4096)
def rows_bucket(count: int, on_host: bool) -> int:
    """From 1 to 256 rows there are 19 programs. On a device, a power of two has one of its own."""
    if count > _MANY_ROWS:
        return bucket(count, FINEST)
    if on_host:
        return bucket(count, FINE if count > 8 else OCTAVES)
    return bucket(count, (22, 32) if count > 32 else OCTAVES)


def _pad_on_host(x: np.ndarray, shape: Shape) -> np.ndarray:
    """As `bucket_kernels` does."""
    if x.shape == shape:
        return x
    padded, count = aligned_empty(shape, x.dtype), len(x)
    if x.shape[1:] == shape[1:]:
        padded[:count] = x
    else:
        padded[:count, : x.shape[1]] = x
        padded[:count, x.shape[1] :] = -1 if x.dtype.kind == "i" else x[:, -1:]
    padded[count:] = padded[count - 1]
    return padded


def reshaped(x: Array, shape: Shape) -> Array:
    if x.shape == shape:
        return x
    if type(x) is not Buffer:
        return Spec(shape, x.dtype) if isinstance(x, Spec) else x.reshape(shape)
    return dataclasses.replace(row_windows(x, 1, x.dtype)[0], shape=shape, ndim=len(shape))


def flattened(x: np.ndarray, batch: Shape, rank: int) -> np.ndarray:
    """With one axis for the batch, of length 1 if all rows share the values."""
    lead, row = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
    if lead != batch and math.prod(lead) > 1:
        x, lead = np.broadcast_to(x, batch + row), batch
    return x.reshape(math.prod(lead), *row)


def in_buckets(batch: Batch) -> Call | None:
    """The call on a padded batch, or None if it needs a program of its own size."""
    call, data, count = batch.call, batch.data, math.prod(batch.shape)
    on_host = type(data) is np.ndarray
    size = rows_bucket(count, on_host)
    # A device batch of 44 rows comes as two windows, as one of 43 does, and so shares its program.
    is_whole = size == count and (on_host or count > _MANY_ROWS or not count & (count - 1))
    if is_whole and not (batch.shape[1:] or batch.lengths):
        return call
    if not 0 < math.prod(data.shape) * data.dtype.itemsize <= _MOST_BYTES:
        return None
    sizes: list[int] = []
    operands: list[Any] = []
    paddings: list[Padding | None] = []
    for i, x in enumerate(call.arrays):
        rank = batch.ranks[i]
        paddings += [None]
        if (
            x is None
            or rank == FIRST_ROW
            or (x.ndim <= rank and i not in batch.lengths and batch.shape)
        ):
            operands += [x]
            continue
        rank = rank if rank < x.ndim else x.ndim
        lead, row = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
        rows = 1 if lead != batch.shape and math.prod(lead) == 1 else count
        length = (batch.lengths[i],) if i in batch.lengths else ()
        shape = (size if rows == count else 1, *length, *row[bool(length) :])
        if 0 in row:
            operands += [np.full(shape, -1).astype(x.dtype)]
        elif type(x) is not Buffer:
            operands += [_pad_on_host(flattened(x, batch.shape, rank), shape)]
        elif lead != batch.shape and rows > 1:
            return None
        elif shape == (rows, *row) and (is_whole or rows == 1):
            operands += [reshaped(x, shape)]
        else:
            columns = row[0] if length else 1
            first, last, end = row_windows(x, rows * columns, x.dtype)
            operands += [first, last]
            sizes += [end, rows, columns]
            paddings[i] = _padding(shape, bool(length))
    results = []
    for row, dtype in batch.results:
        results += [(batch.shape + row, dtype)]
    if batch.has_ragged_result:
        sizes += [count, *batch.results[0][0]]
    if not sizes:
        return Call(
            call.kernel, tuple(operands), call.static, results, call.check, tuning=call.tuning
        )
    static = (call.kernel, call.static, tuple(paddings), batch.has_ragged_result)
    arrays = (np.array(sizes, np.int32), *operands)
    return Call(on_padded, arrays, static, results, call.check, tuning=call.tuning)


def gradient_in_buckets(describe: Callable[[Any], Batch]) -> Callable[..., Call | None]:
    """An `eager_vjp` for the data alone: an option that all rows share would count the padding."""

    def plan(args: Any, wanted: Sequence[str], cotangents: Sequence[Array]) -> Call | None:
        if tuple(wanted) != args._fields[:1]:
            return None
        batch = describe(args)
        ranks = [len(row) for row, dtype in batch.results if is_inexact(dtype)]
        return in_buckets(
            dataclasses.replace(
                batch,
                call=pull_back(batch.call, (0,), cotangents),
                ranks=(*ranks, *batch.ranks),
                results=[(batch.data.shape[-1:], batch.data.dtype)],
                lengths={i + len(ranks): size for i, size in batch.lengths.items()},
            )
        )

    return plan
