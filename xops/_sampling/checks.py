"""Checks of the sampler's data and options before a draw, and of its status afterwards."""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Array, Buffer, Route, Spec, bounded, fetch, is_float
from xops import _checks
from xops._sampling.bans import LONGEST_NGRAM
from xops._sampling.ranking import SHORTLIST
from xops._sampling.rows import Options, Steps
from xops._sampling.sample import Draws, Status, probability_tolerance

METHODS = ("iid", "stratified", "systematic")

_ONE_DRAW = Draws()
_NUMBERS = frozenset((int, float, type(None)))

_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_RANGES: dict[str, tuple[float, float, str]] = {
    "temperature": (0, _MOST, "a finite number, 0 or more. 0 is greedy"),
    "top_k": (-1, math.inf, "a count. 0, -1 or None turns it off"),
    "top_p": (0, 1, "a share from 0 to 1. 1 or None turns it off"),
    "min_p": (0, 1, "a share from 0 to 1. 0 or None turns it off"),
    "repetition_penalty": (_LEAST, _MOST, "a finite number above 0. 1 or None turns it off"),
    "frequency_penalty": (-_MOST, _MOST, "a finite number. 0 or None turns it off"),
    "presence_penalty": (-_MOST, _MOST, "a finite number. 0 or None turns it off"),
    "no_repeat_ngram_size": (0, LONGEST_NGRAM, f"at most {LONGEST_NGRAM}. 0 or None turns it off"),
    "min_tokens": (0, math.inf, "a count. 0 or None turns it off"),
    "top_logprobs": (0, math.inf, "a count"),
}
_COUNTS = ("top_k", "no_repeat_ngram_size", "min_tokens", "top_logprobs")
OFF = dict.fromkeys(_RANGES, 0) | {"temperature": 1, "top_p": 1, "repetition_penalty": 1}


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
    if type(x) not in (np.ndarray, Buffer) or x.dtype != _checks.FLOAT32:
        x = _checks.as_array(name, x)
        if not (probs and x.dtype.kind in "iub"):
            _checks.require_float(name, x)
    if not x.ndim:
        raise ValueError(f"{name} is a scalar; expected the classes on its last axis.")
    if type(x.shape[-1]) is int and x.shape[-1] > 1 << 30:
        raise ValueError(f"{name} has {x.shape[-1]} classes; expected at most 2**30.")
    return _in_normal_range(x) if probs and type(x) is np.ndarray else x


def read_draws(num_samples: Any, replace: Any, method: Any) -> Draws:
    if num_samples is None and replace is True and method == "iid":
        return _ONE_DRAW
    if _checks.choice("method", method, METHODS) != "iid" and not replace:
        raise ValueError(f"method is {method!r}, which needs replace=True; use method='iid'.")
    count = None if num_samples is None else _checks.count("num_samples", num_samples)
    return Draws(count, bool(replace), method)


def refuse_too_many(x: Array, count: Any) -> None:
    # The search holds two words and an index for each draw, beside the result.
    _checks.refuse_oversize((*x.shape[:-1], count), 24, x, "Lower num_samples.")
    if count >= 1 << 31:
        raise ValueError(f"num_samples is {count}, too many to index; expected under 2**31.")


def per_row(name: str, value: Array, batch: Sequence[Any], rank: int = 0) -> Array:
    """`value`, whose axes before the last `rank` are none, or the batch's with any of length 1."""
    shape = value.shape[: max(value.ndim - rank, 0)]
    ones = [n if type(m) is int and m == 1 else m for m, n in zip(shape, batch, strict=False)]
    if shape and (len(shape) != len(batch) or _checks.differ(ones, batch)):
        raise ValueError(
            f"{name} has shape {shape}{' before its last axis' * rank}; expected one for all rows, "
            f"or one for each row: {tuple(batch)}.{_spellings(shape, batch)}"
        )
    return value


def _spellings(shape: Sequence[Any], batch: Sequence[Any]) -> str:
    """Too few axes could be the batch's first or its last."""
    ones = (1,) * (len(batch) - len(shape))
    if not ones:
        return ""
    return (
        f" For one for each request, give it the shape {(*shape, *ones)}. "
        f"For one for each position, give it the shape {(*ones, *shape)}."
    )


def without_empty_lists(args: Any, batch: Sequence[Any]) -> Any:
    """A batch of no requests brings an empty list for each option, with too few axes to read."""
    if not batch or type(batch[0]) is not int or batch[0]:
        return args
    empty = [name for name, value in args._asdict().items() if type(value) in (list, tuple)]
    defaults = {"seed": 0, "step": 0}
    return args._replace(**{n: defaults.get(n) for n in empty if not getattr(args, n)})


def refuse_out_of_range(name: str, value: np.ndarray) -> None:
    lowest, highest, expected = _RANGES[name]
    value = value.astype(np.float64) if is_float(value.dtype) else value
    bad = ~((value >= lowest) & (value <= highest))
    if bad.any():
        index = _checks.first_where(bad)
        raise ValueError(f"{_checks.entry(name, index)} is {value[index]}; expected {expected}.")


def _with_off(value: Any, off: float) -> Any:
    if isinstance(value, list | tuple):
        return [_with_off(item, off) for item in value]
    return off if value is None else value


def read_option(name: str, value: Any, x: Array, check: bool) -> Array | None:
    if value is None:
        return None
    counts = name in _COUNTS
    if (type(value) is int or (type(value) is float and not counts)) and (
        _RANGES[name][0] <= value <= _RANGES[name][1]
    ):
        if counts:
            return np.array(min(value, 1 << 30), np.int32)
        return np.array(value, _checks.at_least_float32(x.dtype))
    array = per_row(name, _checks.as_array(name, _with_off(value, OFF[name])), x.shape[:-1])
    if array.dtype.kind in "cb" or (
        counts and array.dtype.kind not in "iu" and 0 not in array.shape
    ):
        expected = "integers" if counts else "real numbers"
        raise TypeError(f"{name} has dtype {array.dtype}; expected {expected}.")
    if isinstance(array, np.ndarray):
        if check:
            refuse_out_of_range(name, array)
        if counts:
            return np.asarray(np.clip(array.astype(np.float64), -2, 1 << 30), np.int32)
        # One type, so that [1, 0] and [0.7, 0] share a program.
        with np.errstate(over="ignore"):
            return array.astype(_checks.at_least_float32(x.dtype), copy=False)
    return array


def read_options(x: Array, probs: bool, args: Any, check: bool) -> Options:
    values = (args.temperature, args.top_k, args.top_p, args.min_p)
    if type(x) in (np.ndarray, Buffer) and _NUMBERS.issuperset(map(type, values)):
        return _plain_options(x.shape[-1], x.dtype, probs, check, *values)
    return _read_options(x, probs, check, *values)


@bounded(256, typed=True)
def _plain_options(classes: int, dtype: np.dtype, *rest: Any) -> Options:
    return _read_options(Spec((classes,), dtype), *rest)


def _read_options(
    x: Array, probs: bool, check: bool, temperature: Any, top_k: Any, top_p: Any, min_p: Any
) -> Options:
    if temperature is None or (probs and type(temperature) in (int, float) and temperature == 1):
        # Plain weights need no logarithm.
        temperature = None if probs else 1.0
    options = Options(
        read_option("temperature", temperature, x, check),
        read_option("top_k", top_k, x, check),
        read_option("top_p", top_p, x, check),
        read_option("min_p", min_p, x, check),
    )
    is_off = (
        type(options.top_k) is np.ndarray and not options.top_k.ndim and options.top_k in (0, -1)
    )
    return options._replace(top_k=None) if is_off else options


_WITH_BRANCHES = Steps()
_SHORTLIST_ALONE = Steps(rounds=0, search=False, branches=False)
_EVERY_STEP = Steps(shortlist=False, branches=False)
# Three rounds leave one row in 6,000 unsettled at p = 0.9.
_QUICK = Steps(rounds=3, search=False, branches=False)


def steps_for(options: Options, x: Array, route: Route, may_retry: bool = False) -> Steps:
    """On a GPU there is no branch. A call that `may_retry` leaves rare rows to a second one."""
    if route is Route.HOST:
        return _WITH_BRANCHES
    top_k, classes = options.top_k, x.shape[-1]
    if (
        type(top_k) is np.ndarray
        and type(classes) is int
        and (route is Route.DEVICE or not top_k.ndim)
    ):
        if ((top_k > 0) & (top_k <= min(SHORTLIST, classes - 1))).all():
            return _SHORTLIST_ALONE
        may_retry &= not ((top_k > SHORTLIST) & (top_k < classes)).any()
    if route is Route.TRACE:
        return _WITH_BRANCHES
    return _QUICK if may_retry and options.has_cut else _EVERY_STEP


def refuse_bad_options(options: Any) -> None:
    """For those on a device. The others were checked as they were read."""
    for name, value in zip(options._fields, options, strict=True):
        if name in _RANGES and value is not None and type(value) is not np.ndarray:
            refuse_out_of_range(name, fetch(value))


def complaint(
    row: np.ndarray, probs: bool, distinct: int | None, for_logits: str = "pass logits="
) -> str:
    row = row.astype(np.float64)
    if np.isnan(row).any() or (row == np.inf).any():
        return "holds NaN or +inf; expected finite values. Look for an overflow before this call"
    if probs and (row < 0).any():
        return f"holds a negative weight; expected 0 or more. If these are logits, {for_logits}"
    if not distinct or not (row > (0 if probs else -np.inf)).any():
        return "has no mass; expected at least one class that can be drawn. Check the mask"
    return (
        f"has fewer than {distinct} classes that can be drawn after filtering. "
        "Lower num_samples, or pass replace=True"
    )


def row_name(name: str, batch: Sequence[int], row: int) -> tuple[tuple[int, ...], str]:
    index = tuple(map(int, np.unravel_index(row, batch)))
    return index, _checks.row(name, index)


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


def warn_of_probabilities(logits: Array) -> None:
    if _look_like_probabilities(fetch(logits)):
        warnings.warn(
            "These logits look like probabilities: each row lies in [0, 1] and sums to 1. As "
            "logits they give nearly uniform draws. Pass them as probs= to categorical, pass "
            "their logarithm, or pass check=False.",
            stacklevel=_callers_level(),
        )


def verify(x: Array, options: Options, probs: bool, distinct: int | None, status: Status) -> None:
    """Names a bad row, and warns of probabilities as logits."""
    bad_row, suspect, *_ = status
    if bad_row >= 0:
        # Options on a device are read only once a row has failed.
        refuse_bad_options(options)
        index, where = row_name("probs" if probs else "logits", x.shape[:-1], bad_row)
        raise ValueError(f"{where} {complaint(fetch(x)[index], probs, distinct)}.")
    if suspect and not probs:
        warn_of_probabilities(x)


def refuse_before_tracing(x: Array, probs: bool, distinct: int | None) -> None:
    """A trace reads no status, so this raises what the host can already see."""
    name, batch, classes = "probs" if probs else "logits", x.shape[:-1], x.shape[-1]
    if any(type(size) is int and not size for size in batch):
        return
    if type(classes) is int and classes < (distinct or 1):
        raise ValueError(
            f"{name} has {classes} classes, fewer than the {distinct or 1} to be drawn. "
            "Lower num_samples, or pass replace=True."
        )
    if type(x) is np.ndarray:
        values = x.astype(np.float64)
        is_bad = ~(values < np.inf).all(-1) | (probs & (values < 0).any(-1))
        is_bad |= (values > (0 if probs else -np.inf)).sum(-1) < (distinct or 1)
        if is_bad.any():
            index = _checks.first_where(is_bad)
            raise ValueError(f"{_checks.row(name, index)} {complaint(x[index], probs, distinct)}.")
