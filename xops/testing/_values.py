"""Compares the ops that have one right answer: their values, and then their gradients."""

from typing import Any

import numpy as np

from xops.testing._candidate import Candidate
from xops.testing._case import Case, parameters
from xops.testing._filtering import distributions, filtered_both_ways, rounding_of
from xops.testing._gradients import GRADIENTS, cotangent_for
from xops.testing._outcome import Mismatch, Outcome, check_close, check_form, tolerance

_ARITHMETIC = ("pool_by_duration", "gaussian_expand", "filter_logits", "adjust_logits")


def allowed_error(case: Case, dtype: np.dtype) -> float:
    if case.op == "logprobs":
        return tolerance(dtype) + 2 * rounding_of(case)
    if case.op != "gaussian_expand":
        return tolerance(dtype) if case.op in _ARITHMETIC else 0
    # Far from every centre the exponents are large, and so is float32's rounding of them.
    exponent = case.values.get("delta", 0.1) * float(case.values["durations"].max()) ** 2
    return tolerance(dtype) + 1.2e-7 * exponent


def _gradient_error(
    case: Case, candidate: Candidate, result: np.ndarray, scale: Any, which: int
) -> float:
    cotangent = cotangent_for(np.where(np.isinf(scale), np.array(np.inf, result.dtype), result))
    expected = GRADIENTS["entropy" if which else case.op](case, cotangent.astype(np.float64))
    arguments = case.arguments()
    if candidate.framework == "jax" and "durations" in expected and "max_len" in candidate.named:
        # Their gradient traces the durations, which then cannot give the length.
        arguments["max_len"] = result.shape[case.values.get("axis", 1)]
    found = candidate.gradients(arguments, list(expected), cotangent, which)
    allowed, errors = max(allowed_error(case, case.data.dtype), tolerance(case.data.dtype)), []
    for (name, (gradient, size)), got in zip(expected.items(), found, strict=True):
        wanted = gradient.astype(case.values[name].dtype)
        try:
            errors.append(check_close(f"the gradient of {name}", got, wanted, allowed, size))
        except Mismatch as mismatch:
            mismatch.cotangent = cotangent
            raise
    return max(errors)


def _scales(case: Case) -> list[Any]:
    """For each result, what its errors are measured against. Where that is inf, anything goes."""
    sizes = np.nan_to_num(np.abs(case.data.astype(np.float64)), posinf=0)
    if case.op == "filter_logits":
        fewest, most = filtered_both_ways(case)
        return [np.where(fewest == most, 1, np.inf)]
    if case.op == "logprobs":
        # A class at a filter's edge moves each result by about its own mass.
        slack = np.array([of.slack for of in distributions(case)]) / tolerance(np.dtype("f4"))
        ends = [
            case.but(logits=x, temperature=1, top_k=0, top_p=1, min_p=0, return_entropy=False)
            for x in filtered_both_ways(case)
        ]
        is_sure = np.isinf(ends[0].reference()) == np.isinf(ends[1].reference())
        return [np.where(is_sure.T, 1 + 2 * slack, np.inf).T, 1 + 30 * slack]
    if case.op == "pool_by_duration":
        # A sum's rounding grows with its terms, even where they cancel.
        kept = np.where(case.data == case.values.get("ignore"), case.data, sizes + 0 * case.data)
        sums = np.abs(case.but(frames=kept).reference())
        return [np.where(np.isfinite(sums), np.maximum(sums, 1), 1)]
    if case.op in ("adjust_logits", "gaussian_expand"):
        return [max(sizes.max(initial=0), 1), 1]
    return [1, 1]


def _as_lifted(case: Case, got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Which tokens give up the frames that `min_duration` adds is xops's own choice."""
    is_lifted = (case.but(min_duration=0).reference() != wanted).any(1)
    least = (case.data > 0) * case.values["min_duration"]
    is_valid = (got.sum(1) == wanted.sum(1)) & ((got >= least) & ((got > 0) <= (least > 0))).all(1)
    return np.where((is_lifted & is_valid)[:, None], got, wanted).astype(wanted.dtype)


def _results(case: Case, names: list[str], candidate: Candidate) -> list[np.ndarray]:
    data = parameters(case.op)[0][0]
    tensor = candidate.tensor(case.data, candidate.layout)
    result = candidate(case.arguments(), **{data: tensor})
    if (
        case.op == "expand"
        and not case.values.get("return_lengths")
        and not isinstance(result, tuple | list)
    ):
        names = names[:1]
    results = candidate.arrays(names, result)
    if case.values.get("copy") and candidate.is_view(result, tensor):
        raise Mismatch("shared memory", "the result is a view of x, although copy is True")
    if "two-calls" in case.kinds:
        flipped = {
            k: v[::-1] for k, v in case.values.items() if k == data or case.letters(k)[:1] == "b"
        }
        candidate(case.but(**flipped).arguments())
        for name, before, after in zip(
            names, results, candidate.arrays(names, result), strict=True
        ):
            if before.tobytes() != after.tobytes():
                raise Mismatch("shared memory", f"the next call overwrote {name}", before, after)
    return results


def expected(case: Case) -> list[np.ndarray]:
    """A candidate for `expand` may always return its lengths."""
    found = (case.but(return_lengths=True) if case.op == "expand" else case).reference()
    return list(found) if isinstance(found, tuple) else [found]


def compare(case: Case, answers: list[np.ndarray], candidate: Candidate) -> Outcome:
    names = ["the result", "the entropy" if case.op == "logprobs" else "the lengths"]
    names, wanted = names[: len(answers)], [candidate.indexed(x) for x in answers]
    scales, allowed = _scales(case), allowed_error(case, wanted[0].dtype)
    try:
        results = _results(case, names, candidate)
        if (
            case.values.get("rounding") == "cumulative"
            and case.values.get("min_duration")
            and "total" not in case.values
        ):
            check_form(names[0], results[0], wanted[0])
            wanted[0] = _as_lifted(case, results[0], wanted[0])
        error = max(
            check_close(name, got, ours, allowed, scale)
            for name, got, ours, scale in zip(names, results, wanted, scales, strict=False)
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
        floats = range(len(wanted) if case.op == "logprobs" else 1)
        return Outcome(
            error, max(_gradient_error(case, candidate, wanted[i], scales[i], i) for i in floats)
        )
    except Mismatch as mismatch:
        return Outcome(error, mismatch.error, mismatch=mismatch)
