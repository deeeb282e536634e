"""Checks of durations, and of the data that goes with them."""

import cmath
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Array, fetch, is_float, is_inexact, peek
from xops import _checks
from xops._durations import kernels
from xops._durations.kernels import MOST_FRAMES

REMEDY = "Check the durations, or cap the length with max_len."


def durations_array(durations: Any) -> Array:
    durations = _checks.as_array("durations", durations)
    _checks.require_real("durations", durations)
    if durations.ndim == 0:
        raise ValueError("durations is a scalar; expected shape (*batch, T), one for each token.")
    return durations


def sequence_axis(name: str, data: Array, durations: Array, axis: Any, tokens: bool) -> int:
    """The axis of `data` that runs over tokens, or over frames unless `tokens`."""
    batch = durations.ndim - 1
    usual = axis is None and type(data) is type(durations) is np.ndarray
    if usual and data.shape[: batch + 1] == durations.shape:
        return batch
    if data.ndim > batch:
        found = batch if axis is None else _checks.axis_of("axis", axis, data.ndim)
        if found < batch:
            raise ValueError(
                f"axis is {axis}, a batch axis of {name}; expected one after the first {batch}."
            )
        have = (*data.shape[:batch], data.shape[found] if tokens else durations.shape[-1])
        if not _checks.differ(have, durations.shape):
            return found
    raise ValueError(
        f"{name} has shape {data.shape} and durations {durations.shape}; expected the same batch "
        f"axes{' and number of tokens' if tokens else ''}, as in (B, T, C) and (B, T). "
        "For (B, C, T), pass axis=-1."
    )


def resized(shape: Sequence[Any], axis: int, size: Any) -> tuple[Any, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def batch_sharding(ndim: int, axis: int) -> tuple[int | None, ...]:
    return resized(range(ndim), axis, None)


def fixed_length(max_len: Any) -> Any:
    length = None if max_len is None else _checks.count("max_len", max_len)
    if type(length) is int and length > MOST_FRAMES:
        raise ValueError(f"max_len is {length}, too many to index; expected under 2**31 frames.")
    return length


def refuse_bad(durations: np.ndarray, fractional: bool) -> None:
    values = durations.astype(np.float64) if is_float(durations.dtype) else durations
    problems = [(~np.isfinite(values), "a finite number"), (values < 0, "0 or more. Clamp it")]
    if not fractional and values.dtype.kind == "f":
        remedy = "a whole number. Round the durations with xops.scale_durations"
        problems.append((values != np.floor(values), remedy))
    for mask, expected in problems:
        if mask.any():
            index = _checks.first_where(mask)
            where = _checks.place("durations", index)
            raise ValueError(f"{where} is {values[index]}; expected {expected}.")


def host_counts(durations: np.ndarray, check: bool) -> np.ndarray:
    """Whole durations as int64, each at most 2**31, so that no sum of them overflows."""
    if durations.dtype.kind in "iub":
        counts = durations.astype(np.int64, copy=False)
        # As unsigned, a negative number is a huge one.
        unsigned = counts.view(np.uint64)
        if not counts.size or unsigned.item(unsigned.argmax()) <= MOST_FRAMES:
            return counts
    if check:
        refuse_bad(durations, fractional=False)
    values = durations.astype(np.float64)
    return np.where(values > 0, np.minimum(values, 2.0**31), 0).astype(np.int64)


def _host_longest(durations: np.ndarray, mask: Any, fractional: bool, check: bool) -> float:
    if not fractional:
        return float(host_counts(durations, check).sum(-1).max(initial=0))
    if mask is not None:
        durations = np.where(fetch(mask), durations, np.zeros((), durations.dtype))
    if check:
        refuse_bad(durations, fractional)
    values = durations.astype(_checks.at_least_float32(durations.dtype))
    return float(np.where(values > 0, values, 0).sum(-1, np.float64).max(initial=0))


def inspect(durations: Array, check: bool, fractional: bool = False, mask: Any = None) -> float:
    """Checks concrete durations if asked to, and returns the longest row's total."""
    if isinstance(durations, np.ndarray):
        return _host_longest(durations, mask, fractional, check)
    longest = float(peek(kernels.survey, durations, mask, static=(fractional, bool(check)))[0])
    if math.isinf(longest):
        return _host_longest(fetch(durations), mask, fractional, check)
    return longest


def checked_length(longest: float) -> int:
    if longest > MOST_FRAMES:
        raise ValueError(f"durations add up to 2**31 frames or more, too many to index. {REMEDY}")
    return math.ceil(longest)


def frame_count(
    durations: Array, max_len: Any, check: bool, fractional: bool = False, mask: Any = None
) -> Any:
    """The result's length. Checks the durations on the way, where they can be read."""
    length = fixed_length(max_len)
    if not _checks.is_concrete(durations) or not _checks.is_concrete(mask):
        if max_len is None:
            raise ValueError(
                "durations are traced, so the result's length is unknown; expected max_len. "
                "Pass max_len, a Python integer."
            )
        return length
    if max_len is not None and not check:
        return length
    longest = inspect(durations, check, fractional, mask)
    if max_len is not None:
        return length
    if fractional and longest <= MOST_FRAMES:
        # Ten durations of 0.1 are one frame, although as floats they add up to a little more.
        longest = float(np.float32(longest))
    return checked_length(longest)


def graph_length(durations: Array, max_len: Any, check: bool, **options: Any) -> Any:
    """The same for a graph, which may leave it open."""
    if all(_checks.is_concrete(x) for x in (durations, *options.values())):
        return frame_count(durations, max_len, check, **options)
    return fixed_length(max_len)


def for_kernel(durations: Array) -> Array:
    """Host durations in 32 bits, since a trace without x64 would wrap wider ones around."""
    if isinstance(durations, np.ndarray):
        return host_counts(durations, check=False).astype(np.uint32)
    return durations


def runtime_assert(
    durations: Array, check: bool, fractional: bool = False
) -> tuple[Any, str] | None:
    if not check or _checks.is_concrete(durations):
        return None
    expected = "finite and not negative" if fractional else "whole numbers, and not negative"
    return kernels.is_countable(durations, fractional).all(), f"durations must be {expected}."


def element(name: str, value: Any, dtype: np.dtype) -> Array:
    """One number as a scalar of `dtype`, which must hold it. A traced one is cast in the kernel."""
    given = _checks.as_array(name, value)
    if given.ndim:
        raise ValueError(f"{name} has shape {given.shape}; expected one number.")
    if not isinstance(given, np.ndarray) or given.dtype == dtype:
        return given
    number = given.item()
    with np.errstate(all="ignore"):
        cast = (given if dtype.kind == "c" else given.real).astype(dtype)
    if is_inexact(dtype):
        fits = cmath.isfinite(cast.item()) == cmath.isfinite(number)
        fits &= dtype.kind == "c" or number.imag == 0
    else:
        fits = cast.item() == number
    if not fits:
        raise ValueError(f"{name} is {number}; expected a value that the data's {dtype} can hold.")
    return cast


def refuse_long(data: Array, durations: Array, axis: int, length: Any) -> tuple[Any, ...]:
    """The shape of `data` with `length` frames on `axis`, if such a result can be held."""
    shape = resized(data.shape, axis, length)
    _checks.refuse_oversize(shape, data.dtype.itemsize, data, REMEDY)
    if type(length) is not int or length > 1 << 12:
        # The index tables can outweigh narrow data.
        _checks.refuse_oversize((*durations.shape[:-1], length), 12, data, REMEDY)
    return shape
