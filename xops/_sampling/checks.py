"""Checks of the sampler's data and options before a draw, and of its status afterwards."""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Array, Buffer, Spec, bounded, fetch, is_float
from xops import _checks
from xops._sampling.batching import Options
from xops._sampling.filters import Input
from xops._sampling.sample import probability_tolerance

METHODS = ("iid", "stratified", "systematic")

_NUMBERS = frozenset((int, float, type(None)))
# Each leaves a quarter spare for ties. Above the last, the cut is searched for.
_CANDIDATES = (64, 320, 1280)

_RANGES: dict[str, tuple[float, str]] = {
    "temperature": (float(np.finfo(np.float32).max), "a finite number, 0 or more. 0 is greedy"),
    "top_k": (math.inf, "0 or more. 0 or None turns it off"),
    "top_p": (1, "a share from 0 to 1. 1 or None turns it off"),
    "min_p": (1, "a share from 0 to 1. 0 or None turns it off"),
}


def _in_normal_range(probs: np.ndarray) -> np.ndarray:
    """Rows of tiny weights scaled up, since XLA on the CPU reads subnormal numbers as 0."""
    if not probs.size or not is_float(probs.dtype) or probs.dtype == np.float16:
        return probs
    dtype = _checks.at_least_float32(probs.dtype)
    small = np.finfo(dtype).tiny * 2.0**64
    # Most batches are cleared by their first column.
    if probs[..., 0].min() >= small:
        return probs
    tiny = probs.max(-1, keepdims=True) < small
    return probs * np.where(tiny, 2.0**100, 1).astype(dtype) if tiny.any() else probs


def read_data(x: Any, probs: bool) -> Array:
    name = "probs" if probs else "logits"
    x = _checks.as_array(name, x)
    if not (probs and x.dtype.kind in "iub"):
        _checks.require_float(name, x)
    if not x.ndim:
        raise ValueError(f"{name} is a scalar; expected the classes on its last axis.")
    if type(x.shape[-1]) is int and x.shape[-1] > 1 << 30:
        raise ValueError(f"{name} has {x.shape[-1]} classes; expected at most 2**30.")
    return _in_normal_range(x) if probs and type(x) is np.ndarray else x


def read_count(num_samples: Any, replace: Any, method: Any) -> Any:
    if _checks.choice("method", method, METHODS) != "iid" and not replace:
        raise ValueError(f"method is {method!r}, which needs replace=True; use method='iid'.")
    return None if num_samples is None else _checks.count("num_samples", num_samples)


def refuse_too_many(x: Array, count: Any) -> None:
    # The search holds two words and an index for each draw, beside the result.
    _checks.refuse_oversize((*x.shape[:-1], count), 24, x, "Lower num_samples.")
    if count >= 1 << 31:
        raise ValueError(f"num_samples is {count}, too many to index; expected under 2**31.")


def per_row(name: str, value: Array, batch: Sequence[Any], words: bool = False) -> Array:
    shape = value.shape[:-1] if words else value.shape
    if shape and _checks.differ(shape, batch):
        raise ValueError(
            f"{name} has shape {shape}; expected one value, or one for each row: {tuple(batch)}."
        )
    return value


def refuse_out_of_range(name: str, value: np.ndarray) -> None:
    highest, expected = _RANGES[name]
    value = value.astype(np.float64) if is_float(value.dtype) else value
    bad = ~((value >= 0) & (value <= highest))
    if bad.any():
        index = _checks.first_where(bad)
        raise ValueError(f"{_checks.place(name, index)} is {value[index]}; expected {expected}.")


def _option(name: str, value: Any, x: Array, check: bool) -> Array | None:
    if value is None:
        return None
    counts = name == "top_k"
    if (type(value) is int or (type(value) is float and not counts)) and (
        0 <= value <= _RANGES[name][0]
    ):
        if counts:
            return np.array(min(value, 1 << 30), np.int32)
        return np.array(value, _checks.at_least_float32(x.dtype))
    array = per_row(name, _checks.as_array(name, value), x.shape[:-1])
    if array.dtype.kind in "cb" or (
        counts and array.dtype.kind not in "iu" and 0 not in array.shape
    ):
        expected = "integers" if counts else "real numbers"
        raise TypeError(f"{name} has dtype {array.dtype}; expected {expected}.")
    if isinstance(array, np.ndarray):
        if check:
            refuse_out_of_range(name, array)
        if counts:
            return np.clip(array.astype(np.float64), -1, 1 << 30).astype(np.int32)
    return array


def read_options(x: Array, probs: bool, args: Any, check: bool) -> tuple[Options, Input]:
    given = (args.temperature, args.top_k, args.top_p, args.min_p)
    if type(x) in (np.ndarray, Buffer) and _NUMBERS.issuperset(map(type, given)):
        return _plain_options(x.shape[-1], x.dtype, probs, check, *given)
    return _read_options(x, probs, check, *given)


@bounded(256, typed=True)
def _plain_options(classes: int, dtype: np.dtype, *rest: Any) -> tuple[Options, Input]:
    return _read_options(Spec((classes,), dtype), *rest)


def _read_options(
    x: Array, probs: bool, check: bool, temperature: Any, top_k: Any, top_p: Any, min_p: Any
) -> tuple[Options, Input]:
    if temperature is None or (probs and type(temperature) in (int, float) and temperature == 1):
        # Plain weights need no logarithm.
        temperature = None if probs else 1.0
    options = Options(
        _option("temperature", temperature, x, check),
        _option("top_k", top_k, x, check),
        _option("top_p", top_p, x, check),
        _option("min_p", min_p, x, check),
    )
    size, all_top_k = _CANDIDATES[0], False
    if isinstance(options.top_k, np.ndarray):
        wanted = options.top_k
        largest = int(wanted.max(initial=0, where=wanted <= _CANDIDATES[-1] * 0.8))
        size = next(size for size in _CANDIDATES if largest <= size * 0.8)
        # One value for each row may be 0 in the next call, which must not compile again.
        all_top_k = not wanted.ndim and type(x.shape[-1]) is int and 0 < int(wanted) < x.shape[-1]
        if not wanted.any():
            options = options._replace(top_k=None)
    return options, Input(probs, size, all_top_k)


def refuse_bad_options(options: Options) -> None:
    """For those on a device. The others were checked as they were read."""
    for name, value in zip(options._fields, options, strict=True):
        if value is not None and type(value) is not np.ndarray:
            refuse_out_of_range(name, fetch(value))


def _complaint(row: np.ndarray, probs: bool, distinct: int | None) -> str:
    row = row.astype(np.float64)
    if np.isnan(row).any() or (row == np.inf).any():
        return "holds NaN or +inf; expected finite values. Look for an overflow before this call"
    if probs and (row < 0).any():
        return "holds a negative weight; expected 0 or more. If these are logits, pass logits="
    if not distinct or not (row > (0 if probs else -np.inf)).any():
        return "has no mass; expected at least one class that can be drawn. Check the mask"
    return (
        f"has fewer than {distinct} classes that can be drawn after filtering. "
        "Lower num_samples, or pass replace=True"
    )


def _refuse(x: Array, options: Options, probs: bool, distinct: int | None, row: int) -> None:
    # Options on a device are read only once a row has failed.
    refuse_bad_options(options)
    index = np.unravel_index(row, x.shape[:-1])
    name = "probs" if probs else "logits"
    where = f"Row {', '.join(map(str, index))} of {name}" if index else name
    raise ValueError(f"{where} {_complaint(fetch(x)[index], probs, distinct)}.")


def _look_like_probabilities(x: np.ndarray) -> bool:
    for part in (x[(0,) * (x.ndim - 1)], x):
        if not (part.min() >= 0 and part.max() <= 1):
            return False
        if not (np.abs(part.sum(-1, np.float64) - 1) <= probability_tolerance(x.dtype)).all():
            return False
    return np.count_nonzero(x) > x.size // x.shape[-1]


def _callers_level() -> int:
    """The stack level of the first frame outside this distribution."""
    frame: Any = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("xops", "interop"):
        frame, level = frame.f_back, level + 1
    return level


def verify(x: Array, options: Options, probs: bool, distinct: int | None, status: Any) -> None:
    """Names a bad row, and warns of probabilities as logits. `status` is `sample.survey`'s."""
    bad_row, suspect = status
    if bad_row >= 0:
        _refuse(x, options, probs, distinct, bad_row)
    if suspect and _look_like_probabilities(fetch(x)):
        warnings.warn(
            "These logits look like probabilities: each row lies in [0, 1] and sums to 1. As "
            "logits they give nearly uniform draws. Pass them as probs=, or pass check=False.",
            stacklevel=_callers_level(),
        )
