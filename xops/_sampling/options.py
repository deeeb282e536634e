"""Checks of the sampler's data and of its per-row options."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Array, fetch, is_float
from xops import _checks
from xops._sampling.batching import Options
from xops._sampling.filters import Input

# Each leaves a quarter spare for ties. Above the last, the cut is searched for.
_CANDIDATES = (64, 320, 1280)

_RANGES: dict[str, tuple[float, str]] = {
    "temperature": (float(np.finfo(np.float32).max), "a finite number, 0 or more. 0 is greedy"),
    "top_k": (math.inf, "0 or more. 0 or None turns it off"),
    "top_p": (1, "a share from 0 to 1. 1 or None turns it off"),
    "min_p": (1, "a share from 0 to 1. 0 or None turns it off"),
}


def read_data(x: Any, probs: bool) -> Array:
    name = "probs" if probs else "logits"
    x = _checks.as_array(name, x)
    if not (probs and x.dtype.kind in "iub"):
        _checks.require_float(name, x)
    if not x.ndim:
        raise ValueError(f"{name} is a scalar; expected the classes on its last axis.")
    if type(x.shape[-1]) is int and x.shape[-1] > 1 << 30:
        raise ValueError(f"{name} has {x.shape[-1]} classes; expected at most 2**30.")
    return x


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


def read_options(x: Array, probs: bool, given: Sequence[Any], check: bool) -> tuple[Options, Input]:
    temperature, top_k, top_p, min_p = given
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
    """Options on a device are read only once a row has failed."""
    for name, value in zip(options._fields, options, strict=True):
        if value is not None:
            refuse_out_of_range(name, fetch(value))
