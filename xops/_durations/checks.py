"""Checks of durations, and of the data that goes with them."""

import cmath
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from interop._extend import Array, Buffer, Shape, Size, Spec, fetch, is_float, is_inexact
from xops import _checks
from xops._durations.segments import MOST_FRAMES

REMEDY = "Check the durations, or cap the length with max_len."
ROUNDINGS = ("half_even", "half_up", "ceil", "cumulative")
INDEX_BYTES_PER_FRAME = 12
LONGEST = 2.0**31 - 128
"""The largest float32 that int32 holds."""


class Durations(NamedTuple):
    values: Array
    """As a kernel takes them."""
    counts: np.ndarray | None
    """The same as int64, if the host has read them."""


def durations_array(durations: Any) -> Array:
    durations = _checks.as_array("durations", durations)
    _checks.require_real("durations", durations)
    if durations.ndim == 0:
        raise ValueError("durations is a scalar; expected shape (*batch, T), one for each token.")
    return durations


def token_axis(encodings: Array, axis: Any) -> int:
    """Where one duration serves every token."""
    if axis is None and encodings.ndim != 1:
        raise ValueError(
            f"durations is a scalar, and encodings has shape {encodings.shape}; expected axis, to "
            "say which of those are the tokens. For (B, T, C), pass axis=1."
        )
    return _checks.axis_of("axis", 0 if axis is None else axis, encodings.ndim)


def for_every_token(duration: Array, tokens: Size) -> Array:
    if isinstance(duration, Spec) or tokens is None or hasattr(tokens, "node"):
        return Spec((tokens,), duration.dtype)
    if type(tokens) is int and _checks.is_concrete(duration):
        return np.broadcast_to(fetch(duration), (tokens,))
    # A size that JAX leaves open.
    return jnp.broadcast_to(duration, (tokens,))


def sequence_axis(name: str, data: Array, durations: Array, axis: Any, tokens: bool) -> int:
    """The axis of `data` that runs over tokens, or over frames unless `tokens`."""
    batch = durations.ndim - 1
    if data.ndim > batch:
        found = batch if axis is None else _checks.axis_of("axis", axis, data.ndim)
        if found < batch:
            raise ValueError(
                f"axis is {axis}, a batch axis of {name}; expected one after the first {batch}."
            )
        have = (*data.shape[:batch], data.shape[found] if tokens else durations.shape[-1])
        if not _checks.differ(have, durations.shape):
            return found
    remedy = " For (B, C, T), pass axis=-1." if axis is None else ""
    if batch > 1 and any(type(size) is int and size == 1 for size in durations.shape[1:]):
        remedy = f" Drop the axis of length 1 from durations.{remedy}"
    raise ValueError(
        f"{name} has shape {data.shape} and durations {durations.shape}; expected the same batch "
        f"axes{' and number of tokens' if tokens else ''}, as in (B, T, C) and (B, T).{remedy}"
    )


def resized(shape: Sequence[Size], axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def batch_sharding(ndim: int, axis: int) -> tuple[int | None, ...]:
    return resized(range(ndim), axis, None)


def fixed_length(max_len: Any) -> Size:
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
            where = _checks.entry("durations", index)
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


def _must_read(max_len: Any, check: bool, durations: Array, mask: Array | None = None) -> bool:
    """Whether to bring the durations to the host, which is a call's one wait."""
    if _checks.is_concrete(durations) and _checks.is_concrete(mask):
        return max_len is None or bool(check)
    if max_len is None:
        raise ValueError(
            "durations are traced, so the result's length is unknown; expected max_len. "
            "Pass max_len, a Python integer."
        )
    return False


def checked_length(longest: float) -> Size:
    if longest > MOST_FRAMES:
        raise ValueError(f"durations add up to 2**31 frames or more, too many to index. {REMEDY}")
    return longest


def read_durations(durations: Array, max_len: Any, check: bool) -> tuple[Durations, Size]:
    """Whole durations, and the result's length."""
    length = fixed_length(max_len)
    if not _must_read(max_len, check, durations) and type(durations) is not np.ndarray:
        return Durations(durations, None), length
    counts = host_counts(fetch(durations), check)
    if max_len is None:
        totals = np.add.reduce(counts, -1, keepdims=True)
        length = checked_length(totals.item(totals.argmax()) if totals.size else 0)
    # A trace without x64 would wrap wider ones around. Those on a device stay there.
    values = counts.astype(np.uint32) if type(durations) is np.ndarray else durations
    return Durations(values, counts), length


def fractional_length(durations: Array, mask: Array | None, max_len: Any, check: bool) -> Size:
    """Checks fractional durations under their mask, and gives the result's length."""
    length = fixed_length(max_len)
    if not _must_read(max_len, check, durations, mask):
        return length
    values = fetch(durations)
    if mask is not None:
        values = np.where(fetch(mask), values, np.zeros((), values.dtype))
    if check:
        refuse_bad(values, fractional=True)
    if max_len is None:
        values = values.astype(_checks.at_least_float32(values.dtype))
        longest = np.where(values > 0, values, 0).sum(-1, np.float64).max(initial=0)
        # Ten durations of 0.1 are one frame, although as floats they add up to a little more.
        length = checked_length(math.ceil(np.float32(checked_length(longest))))
    return length


def graph_length(durations: Array, max_len: Any, check: bool) -> Size:
    """The result's length for a graph, which may leave it open."""
    if _checks.is_concrete(durations):
        return read_durations(durations, max_len, check)[1]
    return fixed_length(max_len)


def with_length(args: Any, length: Size) -> Any:
    """For a gradient, whose cotangent has the length. The call itself has made the checks."""
    return args._replace(max_len=length, check=False) if type(length) is int else args


def common_length(args: Any) -> Size:
    """The length for all processes. Each checks all the durations, so that all raise or none."""
    if args.max_len is not None and not args.check:
        return args.max_len
    return read_durations(durations_array(fetch(args.durations)), args.max_len, args.check)[1]


def element(name: str, value: Any, dtype: np.dtype, check: bool) -> Array:
    """One number as a scalar of `dtype`, which must hold it. The kernel casts any other."""
    array = _checks.as_array(name, value)
    if array.ndim:
        raise ValueError(f"{name} has shape {array.shape}; expected one number.")
    if type(array) is Buffer and array.dtype != dtype and check:
        element(name, fetch(array), dtype, check)
    if not isinstance(array, np.ndarray) or array.dtype == dtype:
        return array
    number = array.item()
    with np.errstate(all="ignore"):
        cast = (array if dtype.kind == "c" else array.real).astype(dtype)
    if is_inexact(dtype):
        fits = cmath.isfinite(cast.item()) == cmath.isfinite(number)
        fits &= dtype.kind == "c" or number.imag == 0
    else:
        fits = cast.item() == number
    if not fits:
        raise ValueError(f"{name} is {number}; expected a value that the data's {dtype} can hold.")
    return cast


def checked_shape(data: Array, durations: Array, axis: int, length: Size) -> tuple[Any, ...]:
    """The shape of `data` with `length` frames on `axis`, if such a result can be held."""
    shape = resized(data.shape, axis, length)
    _checks.refuse_oversize(shape, data.dtype.itemsize, data, REMEDY)
    if type(length) is not int or length > 1 << 12:
        # The index tables can outweigh narrow data.
        _checks.refuse_oversize(
            (*durations.shape[:-1], length), INDEX_BYTES_PER_FRAME, data, REMEDY
        )
    return shape
