"""Runs one trial through xops or a peer, and measures how far it is from the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from harness import fitness, native
from scipy import special

import xops
from crosschecks.cases import Trial

# Of a million sound trials, one falls below this.
LEAST_P = 1e-6
_TOLERANCE = 2e-5
_EXACT = ("expand", "scale_durations", "alignment", "strided_slice", "as_strided", "select")


class Outcome(NamedTuple):
    error: float | None = None
    gradient_error: float | None = None
    p_value: float | None = None
    agrees: bool = True


def call_of(module: Any, op: str) -> Callable[..., Any]:
    if op == "categorical":
        return lambda logits, **options: module.categorical(logits=logits, **options)
    return getattr(module, op)


def _distance(got: np.ndarray, expected: np.ndarray) -> float:
    if got.shape != expected.shape or (np.isfinite(got) != np.isfinite(expected)).any():
        return np.inf
    finite = np.isfinite(expected)
    gaps = np.abs(got[finite] - expected[finite]) / np.maximum(1, np.abs(expected[finite]))
    return float(gaps.max(initial=0))


def _gradient_error(
    op: str, fn: Callable[[Any], Any], trial: Trial, name: str, device: str
) -> float:
    """Against the reference's Jacobian, one nudged element at a time."""

    def reference(x: np.ndarray) -> np.ndarray:
        values = call_of(xops.reference, op)(x, *trial.args, **trial.options)
        return np.nan_to_num(values, neginf=0)

    x, step = trial.data.astype(np.float64), 1e-7
    start = reference(x)
    cotangent = np.random.default_rng(0).standard_normal(start.shape, np.float32)
    expected = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudged = x.copy()
        nudged[index] += step
        expected[index] = ((reference(nudged) - start) * cotangent).sum() / step
    given = [native.tensor(name, array, device) for array in (trial.data, cotangent)]
    (got,) = native.pull_back(name, fn, given[:1], given[1])
    return _distance(native.values(got), expected)


def compare(
    op: str, call: Callable[..., Any], trial: Trial, name: str, device: str
) -> Outcome | None:
    def fn(x: Any) -> Any:
        return call(x, *trial.args, **trial.options)

    result = fn(native.tensor(name, trial.data, device))
    if result is None:
        return None
    got = native.values(result)
    placed = (native.name_of(result), native.device_of(result)) == (name, device)
    if op == "categorical":
        filters = {k: v for k, v in trial.options.items() if k not in ("seed", "num_samples")}
        logits = xops.reference.filter_logits(trial.data[0].astype(np.float64), **filters)
        p_value = fitness.fit(got, special.softmax(logits))
        return Outcome(p_value=p_value, agrees=placed and p_value >= LEAST_P)
    error = _distance(got, call_of(xops.reference, op)(trial.data, *trial.args, **trial.options))
    if not placed or error > (0 if op in _EXACT else _TOLERANCE):
        return Outcome(error, agrees=False)
    if name == "numpy" or trial.data.dtype.kind != "f" or not got.size:
        return Outcome(error)
    gradient_error = _gradient_error(op, fn, trial, name, device)
    return Outcome(error, gradient_error, agrees=gradient_error <= _TOLERANCE)
