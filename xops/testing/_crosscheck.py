"""`crosscheck`: runs the trials, finds the kinds of case that a failure needs, and shrinks it."""

import dataclasses
import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from interop._extend import dtype_name
from xops.testing import (
    _decoding_cases,
    _draws,
    _duration_cases,
    _sampling_cases,
    _slicing_cases,
    _values,
)
from xops.testing._candidate import LAYOUTS, Candidate
from xops.testing._case import Case, parameters
from xops.testing._choices import KINDS, SEED_STEP, Choices, Kinds
from xops.testing._message import describe, name_of, summary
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
    "adjust_logits": _decoding_cases.adjust_logits,
    "next_token": _decoding_cases.next_token,
    "verify_draft": _decoding_cases.verify_draft,
    "logprobs": _sampling_cases.logprobs,
}
_FLOATS = ("float32", "float16", "bfloat16", "float64")
# Draws this unlikely get a second, larger sample, which a right sampler seldom has to pay for.
_SUSPECT_P = 0.1
# Paddle has half-precision tensors on the CPU, but for many operators no kernel.
_NO_HALF_KERNEL = re.compile(r"b?float16\) of kernel `\w+` is not registered")
_MOST_FAILURES = 8
# For all failures together. A candidate that compiles for each shape would otherwise take minutes.
_SHRINK_SECONDS = 15.0


class Trial(NamedTuple):
    seed: int
    """With `trials=1`, and `avoided` as `skip`, it gives the same case."""
    avoided: Sequence[Kinds]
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
    skip: Iterable[str] = (),
) -> None:
    """Checks `candidate` against `xops.reference` on hard cases.

    >>> xops.testing.crosscheck("select", lambda x, dim, i: x.take(i, dim))
    >>> xops.testing.crosscheck("select", lambda x, dim, i: x.take(0, dim))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: candidate differs from xops.reference.select on numpy tensors...

    Args:
        op: The name of one of xops's ops, such as "expand".
        candidate: Gets the op's positional arguments, and those of its keyword options that it
            names. For "categorical" it is called as `candidate(logits, num_samples)`. It may be a
            module, or a module's class that takes no arguments. One for "expand" may return
            `(frames, lengths)`.
        framework: Whose tensors it takes and returns.
        device: Where they lie, in any framework's spelling.
        dtypes: The float types of the data. By default float32 and the framework's half precisions.
        trials: The number of cases.
        seed: The same seed gives the same cases.
        skip: The kinds of case to leave out, by the names that a failure gives them.

    Raises:
        AssertionError: If a value, shape, dtype, gradient or distribution differs, or the candidate
            raises. For each kind of case that fails, it has the smallest input found, and a line
            to paste into a test.
    """
    __tracebackhide__ = True
    if not isinstance(op, str) or op not in CASES:
        raise ValueError(f"op is {op!r}; expected the name of an op: {', '.join(CASES)}.")
    subject = Candidate(op, candidate, framework, device)
    found = run(subject, dtypes, _count("trials", trials, 1), _count("seed", seed, 0), skip)
    if failures := [trial for trial in found if trial.outcome.mismatch]:
        raise explain(subject, failures, dtypes)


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


def read_skip(op: str, skip: Iterable[str]) -> list[Kinds]:
    """A name like "float16+long-rows" stands for the cases that are of both kinds."""
    known = (*KINDS, *_FLOATS, *parameters(op)[1])
    found = []
    for name in [skip] if isinstance(skip, str) else skip:
        kinds = frozenset(part.strip() for part in str(name).split("+"))
        if not kinds <= set(known):
            raise ValueError(f"skip has {name!r}; expected some of {', '.join(known)}.")
        found.append(kinds - {"plain"})
    return found


def _comparison(case: Case) -> Any:
    return _draws if case.op in _draws.SAMPLERS else _values


def _compare(case: Case, expected: Any, candidate: Candidate) -> Outcome:
    candidate.layout = case.layout
    return _comparison(case).compare(case, expected, candidate)


def cases_for(
    candidate: Candidate, dtypes: list[np.dtype], seed: int, avoided: Collection[Kinds] = ()
) -> Iterator[tuple[Case, Any]]:
    """Cases of one form and the same kinds, each with what is expected of it."""
    for attempt in range(12):
        c = Choices(seed, attempt, dtypes, candidate.named, candidate.always, avoided)
        try:
            case = CASES[candidate.op](c)
            c.has("two-calls", 0.15 * (case.op not in _draws.SAMPLERS))
            is_strided = candidate.has_views and c.has("strided", 0.3)
            layout = LAYOUTS[seed // SEED_STEP % len(LAYOUTS)] if is_strided else None
            case = dataclasses.replace(
                case.but(**c.wanted(check=False)), kinds=c.kinds, layout=layout
            )
            expected = _comparison(case).expected(case)
        except ValueError:  # Its masks and bans leave no class, or the like.
            continue
        yield case, expected


def _trials(
    candidate: Candidate, dtypes: list[np.dtype], seed: int, avoided: Sequence[Kinds]
) -> Iterator[Trial]:
    for case, expected in cases_for(candidate, dtypes, seed, avoided):
        if not case.kinds and frozenset() in avoided:
            return
        outcome = _compare(case, expected, candidate)
        if outcome.p_value and _draws.LEAST_P <= outcome.p_value < _SUSPECT_P:
            case = _draws.with_more_draws(case)
            outcome = _compare(case, expected, candidate)
        yield Trial(seed, avoided, case, outcome)


def _with_fewest_kinds(candidate: Candidate, dtypes: list[np.dtype], trial: Trial) -> Trial:
    """Leaves out each kind without which it fails in the same way."""
    assert trial.outcome.mismatch
    subject, every = trial.outcome.mismatch.subject, {*KINDS, *_FLOATS, *candidate.named}
    # Twice, since a kind that is gone may have been what another was needed for.
    for kind in sorted(trial.case.kinds, key=lambda kind: (kind in KINDS, kind)) * 2:
        if kind not in trial.case.kinds:
            continue
        others = [frozenset([other]) for other in every - trial.case.kinds | {kind}]
        for fewer in itertools.islice(
            _trials(candidate, dtypes, trial.seed, [*trial.avoided, *others]), 2
        ):
            if fewer.outcome.mismatch and fewer.outcome.mismatch.subject == subject:
                trial = fewer._replace(avoided=trial.avoided)
                break
    return trial


def run(
    candidate: Candidate, dtypes: Any, trials: int, seed: int, skip: Iterable[str] = ()
) -> Iterator[Trial]:
    """Once a kind of case has failed, later trials avoid it, and so show other faults."""
    types, avoided = _read_dtypes(dtypes, candidate.framework), read_skip(candidate.op, skip)
    failures, in_any_case = 0, set()
    for own_seed in range(seed, seed + trials * SEED_STEP, SEED_STEP):
        # The cases hold inf and NaN on purpose.
        with np.errstate(all="ignore"):
            trial = next(_trials(candidate, types, own_seed, avoided), None)
            if trial and dtypes is None and _NO_HALF_KERNEL.search(str(trial.outcome.mismatch)):
                halves = [frozenset([dtype.name]) for dtype in types[1:]]
                trial = next(_trials(candidate, types, own_seed, [*avoided, *halves]), None)
            mismatch = trial and trial.outcome.mismatch
            if trial is None or (mismatch and mismatch.subject in in_any_case):
                continue
            if mismatch:
                trial, failures = _with_fewest_kinds(candidate, types, trial), failures + 1
                if trial.case.kinds:
                    avoided = [*avoided, trial.case.kinds]
                else:
                    in_any_case.add(mismatch.subject)
        yield trial
        if failures == _MOST_FAILURES:
            return


def _shrunk(
    candidate: Candidate, trial: Trial, others: set[str], seconds: float
) -> tuple[Case, Mismatch]:
    assert trial.outcome.mismatch
    found: list[Mismatch] = [trial.outcome.mismatch]
    # An error that had shrunk to the edge of the tolerance would look like rounding.
    least_error = min(found[0].error / 2, 0.01)

    def fails(case: Case) -> bool:
        try:
            expected = _comparison(case).expected(case)
        except (ValueError, IndexError):  # No longer a valid call.
            return False
        mismatch = _compare(case, expected, candidate).mismatch
        if mismatch is None or mismatch.subject != found[0].subject or mismatch.error < least_error:
            return False
        found[0] = mismatch
        return True

    with np.errstate(all="ignore"):
        return shrink(trial.case, fails, others, seconds), found[0]


def explain(candidate: Candidate, failures: Sequence[Trial], dtypes: Any) -> AssertionError:
    """The error for the trials that failed."""
    # A failure that has all the kinds of another is most likely the same fault.
    failures = [
        a
        for a in failures
        if not any(b.case.kinds and b.case.kinds < a.case.kinds for b in failures)
    ]
    kinds = [trial.case.kinds for trial in failures]
    others = set().union(*kinds, *failures[0].avoided)
    names = None if dtypes is None else [d.name for d in _read_dtypes(dtypes, candidate.framework)]
    parts, cause = [summary(candidate, kinds)], None
    for trial in failures:
        case, mismatch = _shrunk(candidate, trial, others, _SHRINK_SECONDS / len(failures))
        again = {"dtypes": names, "seed": trial.seed, "skip": list(map(name_of, trial.avoided))}
        parts.append(describe(case, mismatch, candidate, again))
        cause = cause or mismatch.__cause__
    error = AssertionError("\n\n".join(parts))
    error.__cause__ = cause
    return error
