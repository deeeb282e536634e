"""Runs a general kernel on the host by padding its arguments to their size classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import (
    VJP,
    Op,
    Spec,
    aligned_copy,
    aligned_empty,
    is_inexact,
    run_call,
    vjp_arguments,
)
from xops._durations.sizes import COARSE, SPARE, bucket

# Below this, XLA copies an array in less time than it takes to align it.
_SMALL = 1 << 16


def padded_shape(shape: Sequence[int], batch: int, axis: int, size: int) -> tuple[int, ...]:
    """`shape` with its batch axes rounded up, and `size` on `axis`."""
    return tuple(
        size if a == axis else bucket(n, COARSE) if a < batch else n for a, n in enumerate(shape)
    )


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
    # A view keeps all of `x` alive.
    is_most = x.nbytes <= 2 * corner.nbytes + SPARE
    return corner if is_most and corner.flags.c_contiguous else aligned_copy(corner)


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
    (shape,) = (spec.shape for spec in op.abstract_eval(*padded) if is_inexact(spec.dtype))
    gradients = run_call(VJP.plan(*vjp_arguments(op, padded, wanted, [pad(cotangent, shape)])))
    return [crop(g, args[i].shape) for g, i in zip(gradients, wanted, strict=True)]
