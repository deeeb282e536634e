"""What `check=True` does after a draw: it names a bad row, and warns of probabilities as logits."""

import sys
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from interop._extend import Array, fetch, peek
from xops import _checks
from xops._sampling import sample as kernels
from xops._sampling.batching import Options
from xops._sampling.options import refuse_bad_options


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


def _refuse(x: Array, samples: Array, options: Options, probs: bool, distinct: int | None) -> None:
    refuse_bad_options(options)
    failed = fetch(samples) < 0
    index = _checks.first_where(failed)[: x.ndim - 1]
    name = "probs" if probs else "logits"
    where = f"Row {', '.join(map(str, index))} of {name}" if index else name
    raise ValueError(f"{where} {_complaint(fetch(x)[index], probs, distinct)}.")


def _look_like_probabilities(x: Array) -> bool:
    tolerance = max(1e-3, 2 * float(jnp.finfo(x.dtype).eps))
    if not isinstance(x, np.ndarray):
        return bool(peek(kernels.look_like_probabilities, x, static=(tolerance,))[0])
    for part in (x[(0,) * (x.ndim - 1)], x):
        if not (part.min() >= 0 and part.max() <= 1):
            return False
        if not (np.abs(part.sum(-1, np.float64) - 1) <= tolerance).all():
            return False
    return np.count_nonzero(x) > x.size // x.shape[-1]


def _callers_level() -> int:
    """The stack level of the first frame outside this distribution."""
    frame: Any = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("xops", "interop"):
        frame, level = frame.f_back, level + 1
    return level


def verify(x: Array, options: Options, probs: bool, distinct: int | None, samples: Array) -> None:
    if not samples.size:
        return
    if isinstance(samples, np.ndarray):
        failed = samples.item(samples.argmin()) < 0
        suspect = not failed and 0 <= x.item(0) <= 1
    else:
        failed, suspect = peek(kernels.survey, x, samples)
    if failed:
        _refuse(x, samples, options, probs, distinct)
    if suspect and not probs and x.shape[-1] >= 3 and _look_like_probabilities(x):
        warnings.warn(
            "These logits look like probabilities: each row lies in [0, 1] and sums to 1. As "
            "logits they give nearly uniform draws. Pass them as probs=, or pass check=False.",
            stacklevel=_callers_level(),
        )
