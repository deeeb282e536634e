"""`crosscheck`: makes each trial's case, compares the answers, and shrinks a failure."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from interop._extend import dtype_name
from xops.testing import _draws, _duration_cases, _sampling_cases, _slicing_cases, _values
from xops.testing._candidate import Candidate
from xops.testing._case import SEED_STEP, Case, Choices
from xops.testing._message import describe
from xops.testing._outcome import Mismatch, Outcome
from xops.testing._shrink import shrink

CASES: dict[str, Callable[[Choices], Case]] = {
    "expand": _duration_cases.expand,
    "scale_durations": _duration_cases.scale_durations,
    "alignment": _duration_cases.alignment,
    "pool_by_duration": _duration_cases.pool_by_duration,
    "gaussian_expand": _duration_cases.gaussian_expand,
    "monotonic_durations": _duration_cases.monotonic_durations,
    "strided_slice": _slicing_cases.strided_slice,
    "as_strided": _slicing_cases.as_strided,
    "select": _slicing_cases.select,
    "filter_logits": _sampling_cases.filter_logits,
    "categorical": _sampling_cases.categorical,
    "adjust_logits": _sampling_cases.adjust_logits,
    "next_token": _sampling_cases.next_token,
    "verify_draft": _sampling_cases.verify_draft,
}
_FLOATS = ("float32", "float16", "bfloat16", "float64")
# Draws this unlikely get a second, larger sample, which a right sampler seldom has to pay for.
_SUSPECT_P = 0.1
# Paddle has half-precision tensors on the CPU, but for many operators no kernel.
_NO_HALF_KERNEL = re.compile(r"b?float16\) of kernel `\w+` is not registered")


class Trial(NamedTuple):
    seed: int
    """With `trials=1` and this `dtype`, it gives the same case."""
    dtype: np.dtype
    case: Case
    outcome: Outcome


def crosscheck(
    op: str,
    candidate: Callable[..., Any],
    *,
    framework: str = "numpy",
    device: Any = "cpu",
    dtypes: Any = None,
    trials: int = 100,
    seed: int = 0,
) -> None:
    """Checks `candidate` against `xops.reference` on hard cases.

    >>> xops.testing.crosscheck("select", lambda x, dim, i: x.take(i, dim))
    >>> xops.testing.crosscheck("select", lambda x, dim, i: x.take(0, dim))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: candidate differs from xops.reference.select on numpy tensors...

    Args:
        op: The name of one of xops's ops, such as "expand".
        candidate: Gets the op's positional arguments, and those of its keyword options that it
            names. For "categorical" it is called as `candidate(logits, num_samples)`.
        framework: Whose tensors it takes and returns.
        device: Where they lie, in any framework's spelling.
        dtypes: The float types of the data. By default float32 and the framework's half precisions.
        trials: The number of cases.
        seed: The same seed gives the same cases.

    Raises:
        AssertionError: If a value, shape, dtype, gradient or distribution differs, or the candidate
            raises. It has the smallest failing input found, and a line to paste into a test.
    """
    __tracebackhide__ = True
    if not isinstance(op, str) or op not in CASES:
        raise ValueError(f"op is {op!r}; expected the name of an op: {', '.join(CASES)}.")
    subject = Candidate(op, candidate, framework, device)
    for trial in run(subject, dtypes, _count("trials", trials, 1), _count("seed", seed, 0)):
        if trial.outcome.mismatch:
            raise explain(subject, trial)


def _count(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer.") from None
    if number < least:
        raise ValueError(f"{name} is {number}; expected {least} or more.")
    return number


def _read_dtypes(dtypes: Any, framework: str) -> list[np.dtype]:
    if dtypes is None:
        dtypes = _FLOATS[: 2 if framework == "numpy" else 3]
    several = isinstance(dtypes, Iterable) and not isinstance(dtypes, str)
    names = [dtype_name(dtype) for dtype in (dtypes if several else [dtypes])]
    if not names or not set(names) <= set(_FLOATS):
        raise ValueError(f"dtypes is {names}; expected some of {', '.join(_FLOATS)}.")
    if "float64" in names and framework == "jax" and not jax.enable_x64.value:
        raise ValueError("dtypes has float64, which JAX would narrow. Turn on jax_enable_x64.")
    return [np.dtype(name) for name in names]


def _expected(case: Case) -> Any:
    return _draws.distributions(case) if case.op in _draws.SAMPLERS else case.reference()


def _compare(case: Case, expected: Any, candidate: Candidate) -> Outcome:
    compare = _draws.compare if case.op in _draws.SAMPLERS else _values.compare
    return compare(case, expected, candidate)


def case_for(candidate: Candidate, dtypes: list[np.dtype], seed: int) -> tuple[Case, np.dtype]:
    choices = Choices(seed, dtypes, candidate.named, candidate.always)
    return CASES[candidate.op](choices), choices.dtype


# The cases hold inf and NaN on purpose.
@np.errstate(all="ignore")
def _trial(candidate: Candidate, dtypes: list[np.dtype], seed: int) -> Trial:
    case, dtype = case_for(candidate, dtypes, seed)
    expected = _expected(case)
    outcome = _compare(case, expected, candidate)
    if outcome.p_value and outcome.p_value < _SUSPECT_P:
        case = _draws.with_more_draws(case)
        outcome = _compare(case, expected, candidate)
    return Trial(seed, dtype, case, outcome)


def run(candidate: Candidate, dtypes: Any, trials: int, seed: int) -> Iterator[Trial]:
    types = _read_dtypes(dtypes, candidate.framework)
    for own_seed in range(seed, seed + trials * SEED_STEP, SEED_STEP):
        trial = _trial(candidate, types, own_seed)
        if dtypes is None and _NO_HALF_KERNEL.search(str(trial.outcome.mismatch)):
            trial = _trial(candidate, types[:1], own_seed)
        yield trial


def explain(candidate: Candidate, trial: Trial) -> AssertionError:
    """The error for a trial that failed."""
    assert trial.outcome.mismatch
    found: list[Mismatch] = [trial.outcome.mismatch]
    # An error that had shrunk to the edge of the tolerance would look like rounding.
    least_error = min(found[0].error / 2, 0.01)

    def fails(case: Case) -> bool:
        try:
            expected = _expected(case)
        except (ValueError, IndexError):  # No longer a valid call.
            return False
        mismatch = _compare(case, expected, candidate).mismatch
        if mismatch is None or mismatch.subject != found[0].subject or mismatch.error < least_error:
            return False
        found[0] = mismatch
        return True

    with np.errstate(all="ignore"):
        case = shrink(trial.case, fails, candidate.always)
    error = AssertionError(describe(case, found[0], candidate, trial.seed, trial.dtype))
    error.__cause__ = found[0].__cause__
    return error
