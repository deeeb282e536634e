"""Rounds sizes up to a few classes, so that ragged batches on the host share a few programs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._cache import bounded
from interop._derivatives import VJP, vjp_arguments
from interop._host import run_call
from interop._memory import aligned_copy, aligned_empty, is_inexact
from interop._op import Op, Spec

# The classes between two powers of two, in sixteenths of the lower.
FINEST = (18, 20, 22, 24, 26, 28, 30, 32)
FINE = (20, 26, 32)
COARSE = (24, 32)
OCTAVES = (32,)

# Below this, XLA copies an array in less time than it takes to align it.
_SMALL = 1 << 16
# From here, writing a result's surplus takes a millisecond a call, and a further program soon pays.
_LARGE = 16 << 20


@bounded(4096)
def size_class(size: int, steps: tuple[int, ...] = FINE, least: int = 1) -> int:
    if size <= least:
        return least
    lower = 1 << ((size - 1).bit_length() - 1)
    for step in steps:
        if lower * step >= size * 16:
            break
    return lower * step // 16


def result_class(size: int, bytes_each: int, steps: tuple[int, ...], least: int) -> int:
    return size_class(size, FINEST if size * bytes_each >= _LARGE else steps, least)


def padded_shape(shape: Sequence[int], batch: int, axis: int, size: int) -> tuple[int, ...]:
    """`shape` with its batch axes rounded up, and `size` on `axis`."""
    return tuple(
        size if a == axis else size_class(n, COARSE) if a < batch else n
        for a, n in enumerate(shape)
    )


def windows(
    x: np.ndarray, rows: int, steps: tuple[int, ...] = OCTAVES
) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last rows of `x`: half of them each, rounded up to a size class."""
    flat = (x if x.flags.c_contiguous else aligned_copy(x)).reshape(rows, -1)
    size = size_class((rows + 1) // 2, steps)
    return flat[:size], flat[-size:]


def _corner(shape: Sequence[int]) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)


def pad(x: Any, shape: tuple[int, ...]) -> Any:
    """`x` with zeros added up to `shape`."""
    if x.shape == shape:
        return x
    if isinstance(x, Spec):
        return Spec(shape, x.dtype)
    if x.nbytes < _SMALL:
        padded = np.zeros(shape, x.dtype)
        padded[_corner(x.shape)] = x
        return padded
    padded = aligned_empty(shape, x.dtype)
    padded[_corner(x.shape)] = x
    for axis, size in enumerate(x.shape):
        padded[(*map(slice, x.shape[:axis]), slice(size, None))] = 0
    return padded


def crop(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    corner = x[_corner(shape)]
    return corner if corner.flags.c_contiguous else aligned_copy(corner)


def run_padded(op: Op, padded: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """The first result of `op` on padded arguments, cut back to `shape`."""
    return crop(run_call(op.plan(*padded))[0], shape)


def padded_gradients(
    op: Op,
    padded: Sequence[Any],
    wanted: Sequence[int],
    cotangent: np.ndarray,
    args: Sequence[Any],
) -> list[np.ndarray]:
    (shape,) = (spec.shape for spec in op.results(*padded) if is_inexact(spec.dtype))
    gradients = run_call(VJP.plan(*vjp_arguments(op, padded, wanted, [pad(cotangent, shape)])))
    return [crop(g, args[i].shape) for g, i in zip(gradients, wanted, strict=True)]
