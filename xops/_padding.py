"""Pads whole axes to their buckets, around a kernel that is written for exact sizes."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from interop._extend import (
    Buffer,
    Call,
    Kernel,
    Shape,
    aligned_empty,
    row_windows,
)
from xops import _kernels
from xops._buckets import COARSE, OCTAVES, bucket, result_bucket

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
