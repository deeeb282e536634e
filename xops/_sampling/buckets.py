"""Says which sizes of a sampler's call vary, so that a server's batches share a few programs."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from interop._extend import Array, Buffer, Call, Shape, bounded
from xops._buckets import FINE, FINEST, OCTAVES, Padded, bucket, pack

FIRST_ROW = -1
"""In `Batch.ranks`, marks the scalar that holds the number of the call's first row."""

_MANY_ROWS = 256
# Above this, a padded copy costs more than a program of the batch's own size.
_MOST_BYTES = 1 << 30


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
    ragged_results: dict[int, int] = dataclasses.field(default_factory=dict)
    """The same for the results that the kernel returns with such an axis padded."""
    is_copied: bool = False
    """Whether the kernel works on a copy of the data."""
    is_slow_to_compile: bool = False
    """If so, all slices of a batch have one size, so that a call compiles one set of programs."""
    in_stages: Callable[[Call, int], Call] | None = None
    """From the call on padded arrays, and their rows, to the last of several that do the same."""


@bounded(4096)
def rows_bucket(count: int, on_host: bool) -> int:
    """From 1 to 256 rows there are 19 programs. On a device, a power of two has one of its own."""
    if count > _MANY_ROWS:
        return bucket(count, FINEST)
    if on_host:
        return bucket(count, FINE if count > 8 else OCTAVES)
    return bucket(count, (22, 32) if count > 32 else OCTAVES)


def flattened(x: np.ndarray, batch: Shape, rank: int) -> np.ndarray:
    """With one axis for the batch, of length 1 if all rows share the values."""
    lead, row = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
    if lead != batch and math.prod(lead) > 1:
        x, lead = np.broadcast_to(x, batch + row), batch
    return x.reshape(math.prod(lead), *row)


def is_bucketed(batch: Batch) -> bool:
    if not 0 < math.prod(batch.data.shape) * batch.data.dtype.itemsize <= _MOST_BYTES:
        return False
    # An array on a device that is broadcast along some axes of the batch has no flat form.
    return len(batch.shape) < 2 or all(
        math.prod(x.shape[: max(x.ndim - rank, 0)]) in (1, math.prod(batch.shape))
        for x, rank in zip(batch.call.arrays, batch.ranks, strict=True)
        if type(x) is Buffer
    )


def in_buckets(batch: Batch) -> Call:
    """The call on a padded batch, unless it needs a program of its own size."""
    call, data, count = batch.call, batch.data, math.prod(batch.shape)
    size = rows_bucket(count, on_host=type(data) is np.ndarray)
    if not is_bucketed(batch):
        return call
    arrays: list[Array | Padded] = []
    for i, x in enumerate(call.arrays):
        rank, length = batch.ranks[i], batch.lengths.get(i)
        is_shared = x is None or rank == FIRST_ROW or (x.ndim <= rank and batch.shape)
        if is_shared and (x is None or length is None):
            arrays.append(x)
            continue
        rank = min(rank, x.ndim)
        lead, row = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
        rows = 1 if lead != batch.shape and math.prod(lead) == 1 else count
        # An option with axes of length 1 shares the program of one for each row.
        shape = (
            size if rows == count or not rank else 1,
            *(row if length is None else (length, *row[1:])),
        )
        if 0 in row:
            arrays.append(np.full(shape, -1).astype(x.dtype))
            continue
        if type(x) is not Buffer:
            x = flattened(x, batch.shape, rank)
        elif x.strides is not None:
            x = x.row_major_copy()  # Once, for all stages.
        # Padding repeats the last row: one of zeros is all ties, and would take the rare branch.
        # Token ids are padded with -1.
        fills = (None,) if length is None else (None, -1 if x.dtype.kind in "iu" else None)
        arrays.append(Padded(x, (rows, *row), shape, fills))
    results = [(batch.shape + row, dtype) for row, dtype in batch.results]
    crops = [
        (count, *row) if i in batch.ragged_results else ()
        for i, (row, _) in enumerate(batch.results[: max(batch.ragged_results, default=-1) + 1])
    ]
    call = call._replace(arrays=tuple(arrays), results=results)
    return pack(batch.in_stages(call, size) if batch.in_stages else call, crops)
