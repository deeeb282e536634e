"""Checks that every op makes. A size may be symbolic, or None where a graph leaves it open."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.export import is_symbolic_dim

from interop._extend import (
    KNOWN,
    Array,
    Buffer,
    Spec,
    fetch,
    first_row,
    is_float,
    leaves,
    memory_beside,
    snapshot,
)

INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)

_ARRAYS: tuple[Any, ...] = (np.ndarray, Buffer, Spec, jax.Array)
_STAND_INS = (Spec, jax.core.Tracer)
# Reading the memory limits costs 100 us, and any machine that can import JAX has this much.
SURELY_FITS = 1 << 28


def is_concrete(x: Array) -> bool:
    return type(x) is int or not isinstance(x, _STAND_INS)


def as_array(name: str, value: Any) -> Array:
    """A tensor as it is, and a number or a list as a NumPy array."""
    if type(value) not in _ARRAYS and not isinstance(value, _ARRAYS):
        value = _from_literal(name, value)
    if value.dtype not in KNOWN:
        raise TypeError(
            f"{name} has dtype {value.dtype}; expected bool, an integer, a float or a complex "
            "type of at most 64 bits a number. Cast it first."
        )
    return value


def _from_literal(name: str, value: Any) -> Array:
    if type(value) is float:
        return np.array(value)
    if is_symbolic_size(value):
        return Spec((), INT64)
    if not isinstance(value, list | tuple | range | int | float | complex | np.generic):
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected a tensor, a number or a list of numbers."
        )
    value = snapshot(value)
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jax.numpy.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal length; pad them to one length.") from None
    if array.dtype != object:
        return array
    items = leaves(value)
    if not items and None not in array.ravel().tolist():
        raise ValueError(f"{name} holds an integer beyond 64 bits; expected a smaller one.")
    if any(isinstance(leaf, Spec) or is_symbolic_size(leaf) for leaf in items):
        return Spec(array.shape, next((x.dtype for x in items if isinstance(x, Spec)), INT64))
    return array


def is_symbolic_size(value: Any) -> bool:
    """Whether `value` is a compiler's size. To read it as an int would fix it for good."""
    return hasattr(value, "node") or is_symbolic_dim(value)


def integer(name: str, value: Any) -> Any:
    """`value` as an int, or a symbolic size as it is, or None for a tensor of a graph."""
    if type(value) is int or is_symbolic_size(value):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced; expected a concrete integer, since it sets a shape. "
            "Under jit, make it static."
        )
    value = fetch(value)
    if getattr(value, "shape", None) in ((), (1,)) and value.dtype.kind in "iu":
        return None if isinstance(value, Spec) else int(value.item())
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} is {value!r}; expected an integer.")
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer.") from None


def count(name: str, value: Any) -> Any:
    number = integer(name, value)
    if type(number) is int and number < 0:
        raise ValueError(f"{name} is {number}; expected 0 or more.")
    return number


def axis_of(name: str, value: Any, ndim: int) -> int:
    axis = value if type(value) is int else integer(name, value)
    if axis is None:
        raise TypeError(f"{name} is a tensor of a graph; expected a Python integer.")
    if not -ndim <= axis < ndim:
        expected = f"one from {-ndim} to {ndim - 1}" if ndim else "a tensor with at least one axis"
        raise IndexError(f"{name} is {axis} for a tensor of {ndim} axes; expected {expected}.")
    return int(axis) % ndim


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, options))}.")
    return value


def differ(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are known to differ. What a graph leaves open is checked when it runs."""
    if len(a) != len(b):
        return True
    for m, n in zip(a, b, strict=True):
        known = (type(m) is int or is_symbolic_dim(m)) and (type(n) is int or is_symbolic_dim(n))
        if known and m != n:
            return True
    return False


def require_real(name: str, x: Array) -> None:
    if x.dtype.kind == "c":
        raise TypeError(f"{name} has dtype {x.dtype}; expected real numbers. Take the real part.")


def require_float(name: str, x: Array) -> None:
    if not is_float(x.dtype):
        raise TypeError(f"{name} has dtype {x.dtype}; expected real floats. Cast it to float32.")


def at_least_float32(dtype: np.dtype) -> np.dtype:
    return dtype if dtype == np.float64 else FLOAT32


def refuse_oversize(shape: Sequence[Any], itemsize: int, beside: Array, remedy: str) -> None:
    """Raises before a result of this size would be allocated on the device of `beside`."""
    nbytes = itemsize
    for size in shape:
        if type(size) is not int:
            return
        nbytes *= size
    if 0 < nbytes <= SURELY_FITS:
        return
    # NumPy and XLA multiply the other sizes of an empty array too.
    if math.prod(size or 1 for size in shape) * itemsize >= 1 << 63:
        raise ValueError(f"A result of shape {tuple(shape)} is too large to index. {remedy}")
    memory = memory_beside(beside) if nbytes > SURELY_FITS else None
    if memory is not None and nbytes > memory:
        raise MemoryError(
            f"A result of shape {tuple(shape)} needs {nbytes / 2**30:,.1f} GiB, and the device "
            f"has {memory / 2**30:,.1f}. {remedy}"
        )


def rank_of(value: Any) -> int:
    """Of a number, a list or any framework's tensor, without reading it."""
    if isinstance(value, list | tuple | range):
        return 1 + rank_of(next((item for item in value if item is not None), None))
    return len(getattr(value, "shape", ()))


def first_where(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def _spelt(index: tuple[int, ...]) -> str:
    """Rows are numbered in the whole batch, of which this process may have a part."""
    return ", ".join(map(str, (index[0] + first_row.get(), *index[1:])))


def entry(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{_spelt(index)}]" if index else name


def row(name: str, index: tuple[int, ...]) -> str:
    return f"Row {_spelt(index)} of {name}" if index else name
