"""Compares the ops that have one right answer: their values, and then their gradients."""

from typing import Any

import numpy as np

from xops.testing._candidate import Candidate
from xops.testing._case import Case
from xops.testing._gradients import GRADIENTS, cotangent_for
from xops.testing._outcome import Mismatch, Outcome, check_close, tolerance

_ARITHMETIC = ("pool_by_duration", "gaussian_expand", "filter_logits", "adjust_logits")


def filtered_both_ways(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """The fewest and the most classes that top-p and min-p may keep, given float32's rounding."""
    margin = 1e-4 + 2e-8 * case.data.shape[-1]

    def filtered(factor: float) -> np.ndarray:
        top_p, min_p = case.values.get("top_p", 1), case.values.get("min_p", 0)
        shares = {"top_p": min(1, top_p * factor) if top_p < 1 else 1, "min_p": min_p / factor}
        return case.but(**shares).reference("filter_logits")

    return filtered(1 - margin), filtered(1 + margin)


def allowed_error(case: Case, dtype: np.dtype) -> float:
    if case.op != "gaussian_expand":
        return tolerance(dtype) if case.op in _ARITHMETIC else 0
    # Far from every centre the exponents are large, and so is float32's rounding of them.
    exponent = case.values.get("delta", 0.1) * float(case.values["durations"].max()) ** 2
    return tolerance(dtype) + 1.2e-7 * exponent


def _gradient_error(case: Case, candidate: Candidate, result: np.ndarray, scale: Any) -> float:
    cotangent = cotangent_for(np.where(np.isinf(scale), np.array(np.inf, result.dtype), result))
    expected = GRADIENTS[case.op](case, cotangent.astype(np.float64))
    arguments = case.arguments()
    if candidate.framework == "jax" and "durations" in expected and "max_len" in candidate.named:
        # Their gradient traces the durations, which then cannot give the length.
        arguments["max_len"] = result.shape[case.values.get("axis", 1)]
    found = candidate.gradients(arguments, list(expected), cotangent)
    allowed, errors = max(allowed_error(case, case.data.dtype), tolerance(case.data.dtype)), []
    for (name, (gradient, size)), got in zip(expected.items(), found, strict=True):
        wanted = gradient.astype(case.values[name].dtype)
        try:
            errors.append(check_close(f"the gradient of {name}", got, wanted, allowed, size))
        except Mismatch as mismatch:
            mismatch.cotangent = cotangent
            raise
    return max(errors)


def compare(case: Case, expected: Any, candidate: Candidate) -> Outcome:
    names = ["the frames", "the lengths"] if isinstance(expected, tuple) else ["the result"]
    wanted = [candidate.indexed(x) for x in (expected if names[1:] else [expected])]
    scale: Any = 1
    if case.op == "filter_logits":
        fewest, most = filtered_both_ways(case)
        scale = np.where(fewest == most, 1, np.inf)
    elif case.op == "pool_by_duration":
        # A sum's rounding grows with its terms, even where they cancel.
        sizes = case.but(frames=np.abs(case.data.astype(np.float64))).reference()
        scale = np.where(np.isfinite(sizes), np.maximum(sizes, 1), 1)
    try:
        results = candidate.arrays(names, candidate(case.arguments()))
        allowed = allowed_error(case, wanted[0].dtype)
        error = max(
            check_close(name, got, ours, allowed, scale)
            for name, got, ours in zip(names, results, wanted, strict=True)
        )
    except Mismatch as mismatch:
        mismatch.expected = wanted[0] if mismatch.expected is None else mismatch.expected
        return Outcome(mismatch.error, mismatch=mismatch)
    # Where a result is not finite, no gradient is asked for, except at a masked logit.
    is_regular = "logits" in case.values or np.isfinite(wanted[0]).all()
    if not (
        case.op in GRADIENTS and candidate.framework != "numpy" and wanted[0].size and is_regular
    ):
        return Outcome(error)
    try:
        return Outcome(error, _gradient_error(case, candidate, wanted[0], scale))
    except Mismatch as mismatch:
        return Outcome(error, mismatch.error, mismatch=mismatch)
