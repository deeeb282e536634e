"""Rounds sizes up to buckets, so that ragged batches share a few programs on every device.

An input is not copied into its bucket. It goes as two windows of a bucket's size, its first rows
and its last, which together cover it. A result is the leading part of its bucket.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from interop._extend import Array, Buffer, Call, Kernel, Shape, aligned_empty, bounded, row_windows
from xops import _kernels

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


@bounded(4096)
def bucket(size: int, steps: tuple[int, ...] = FINE, least: int = 1) -> int:
    if size <= least:
        return least
    lower = 1 << ((size - 1).bit_length() - 1)
    for step in steps:
        if lower * step >= size * 16:
            break
    return lower * step // 16


def result_bucket(size: int, bytes_each: int, steps: tuple[int, ...], least: int) -> int:
    """The bucket of a result of `size` rows. Narrow rows make at least `least`."""
    steps = FINEST if size * bytes_each >= LARGE else steps
    return bucket(size, steps, least if least * bytes_each <= _SPARE else 1)


def vector(x: Array, size: int) -> tuple[Array, Array | None, int]:
    """The operands of `_kernels.vector`, for an array of up to `size` elements."""
    if type(x) is Buffer:
        return row_windows(x, math.prod(x.shape), x.dtype)
    flat = np.zeros(size, x.dtype)
    flat[: x.size] = x.ravel()
    return flat, None, size


Axes = tuple[int | None, ...]
"""For each of an array's leading axes, its bucket, or None if it keeps its size."""


def padded_axes(shape: Shape, batch: int, axis: int, size: int) -> Axes:
    """`size` on `axis`, and a bucket for one batch axis. More of them would multiply memory."""
    first = [bucket(shape[0], COARSE)] if batch else []
    return (*first, *[None] * (axis - len(first)), size)


def padded_shape(shape: Shape, axes: Axes) -> Shape:
    return (*(size or n for size, n in zip(axes, shape)), *shape[len(axes) :])  # noqa: B905


def _pad(x: np.ndarray, shape: Shape) -> np.ndarray:
    if x.shape == shape:
        return x
    padded = aligned_empty(shape, x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    for axis, size in enumerate(x.shape):
        padded[(*map(slice, x.shape[:axis]), slice(size, None))] = 0
    return padded


@dataclasses.dataclass(frozen=True)
class _PaddedKernel:
    """Takes the true sizes, and then each array as itself or as two windows."""

    kernel: Kernel
    static: tuple[Hashable, ...]
    inputs: tuple[tuple[Shape, int] | None, ...]
    """For windows, the padded shape, and how many of its axes count the rows."""
    outputs: tuple[tuple[int, int] | None, ...]
    """For a padded result, how many of its axes count the rows, and the bucket of those."""

    def __call__(self, sizes: Any, *operands: Any) -> tuple[Any, ...]:
        given, numbers = iter(operands), iter(sizes)

        def take(count: int) -> list[Any]:
            return [next(numbers) for _ in range(count)]

        def pad(shape: Shape, rank: int) -> Any:
            return _kernels.pad(
                _kernels.Rows(next(given), next(given), *take(1)), take(rank), shape
            )

        arrays = [next(given) if entry is None else pad(*entry) for entry in self.inputs]
        results = list(self.kernel(*arrays, *self.static))
        for i, entry in enumerate(self.outputs):
            if entry is not None:
                results[i] = _kernels.unpad(results[i], take(entry[0]), entry[1])
        return tuple(results)


def padded(
    call: Call, axes: Sequence[Axes | None], results: Sequence[tuple[Shape, np.dtype, int]]
) -> Call:
    """`call` on arrays that are padded with zeros to `axes`, for kernels that need whole axes.

    Each of `results` gives the true shape, the dtype, and how many leading axes the kernel returns
    padded. With none, the results stay padded.
    """
    sizes: list[int] = []
    operands: list[Any] = []
    inputs: list[Any] = []
    for x, wanted in zip(call.arrays, axes, strict=True):
        if type(x) is Buffer and wanted is not None:
            true = x.shape[: len(wanted)]
            first, last, count = row_windows(x, math.prod(true), x.dtype)
            operands += [first, last]
            sizes += [count, *true]
            inputs.append((padded_shape(x.shape, wanted), len(true)))
        else:
            keeps = x is None or wanted is None
            operands.append(x if keeps else _pad(x, padded_shape(x.shape, wanted or ())))
            inputs.append(None)
    outputs: list[Any] = []
    for shape, dtype, rank in results:
        row_bytes = math.prod(shape[rank:]) * dtype.itemsize
        size = result_bucket(math.prod(shape[:rank]), row_bytes, OCTAVES, 256)
        outputs.append((rank, size) if rank else None)
        sizes += shape[:rank]

    def wrap(kernel: Kernel) -> Kernel:
        return _PaddedKernel(kernel, call.static, tuple(inputs), tuple(outputs))

    return Call(
        wrap(call.kernel),
        (np.array(sizes, np.int32), *operands),
        results=[result[:2] for result in results] or None,
        check=call.check,
        deterministic=wrap(call.deterministic) if call.deterministic else None,
    )
