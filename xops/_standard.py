"""What the ops' standard forms share. A saved or exported graph holds a form in its op's place.

A form is written once, over `StandardOps`, for torch, Paddle and TensorFlow. It has no loop, and
leaves every size open that its inputs do. It gets arguments that the op's `abstract_eval` has
accepted, and interop casts its results to the dtypes that this gave.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Size, StandardOps, Symbol, Tensor, leaves
from xops import _checks
from xops._checks import INT64

MOST_INDEXED = 2**31 - 1
"""TensorRT and TFLite hold sizes in 32 bits."""


def dtype_of(xp: StandardOps, x: Tensor) -> np.dtype:
    spec = xp.describe(x)
    assert spec is not None
    return spec.dtype


def is_constant(value: Any) -> bool:
    return not any(isinstance(x, Symbol) or _checks.is_symbolic_size(x) for x in leaves(value))


def tensor(xp: StandardOps, value: Any, dtype: np.dtype | None = None) -> Tensor:
    """An argument as one tensor of the graph."""
    if is_constant(value):
        array = _checks.as_array("an argument", value)
        with np.errstate(over="ignore"):
            return xp.constant(array.astype(dtype or array.dtype))
    if isinstance(value, list | tuple):
        dtype = dtype or _checks.as_array("a list", value).dtype
        return xp.concat([xp.unsqueeze(tensor(xp, item, dtype), 0) for item in value], 0)
    x = value.tensor if isinstance(value, Symbol) else xp.constant(value)
    return x if dtype is None else xp.cast(x, dtype)


def integer(xp: StandardOps, value: Any) -> Tensor:
    """An argument that is one integer, which may come with an axis of length 1."""
    x = tensor(xp, value, INT64)
    return xp.select(x, 0, 0) if x.ndim else x


def at_most(xp: StandardOps, x: Tensor, limit: Any) -> Tensor:
    return xp.where(x < limit, x, limit)


def positive_part(xp: StandardOps, x: Tensor) -> Tensor:
    """NaN gives 0 too."""
    return xp.where(x > 0, x, 0)


def moveaxis(xp: StandardOps, x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return x if source == target else xp.transpose(x, order)


def with_rank(xp: StandardOps, x: Tensor, rank: int) -> Tensor:
    """`x` with axes of length 1 after its own."""
    for axis in range(x.ndim, rank):
        x = xp.unsqueeze(x, axis)
    return x


def product(xp: StandardOps, sizes: Sequence[Size]) -> Size:
    return functools.reduce(xp.multiply, sizes) if sizes else 1


def size(xp: StandardOps, name: str, value: Any) -> Size:
    """An argument that sets a size."""
    if not isinstance(value, Symbol):
        return _checks.count(name, value)
    return checked_size(xp, integer(xp, value), f"{name} must be 0 or more, and under 2**31.")


def checked_size(xp: StandardOps, n: Tensor, complaint: str) -> Size:
    return xp.as_size(xp.require(lambda: (n >= 0) & (n <= xp.constant(MOST_INDEXED)), complaint, n))
