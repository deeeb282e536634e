"""The text of a failure: the input, both answers, and lines that repeat it."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from xops.testing._candidate import Candidate
from xops.testing._case import Case, parameters
from xops.testing._choices import KINDS, Kinds
from xops.testing._draws import SAMPLERS
from xops.testing._outcome import Mismatch
from xops.testing._values import allowed_error

_MOST_PRINTED = 120


def name_of(kinds: Kinds) -> str:
    return "+".join(sorted(kinds)) or "plain"


def summary(candidate: Candidate, failed: Sequence[Kinds]) -> str:
    names = list(dict.fromkeys(map(name_of, failed)))
    return (
        f"{candidate.name} differs from xops.reference.{candidate.op} on {candidate.framework} "
        f"tensors.\nThe kinds of case that fail: {', '.join(names)}. To leave out one that you "
        "never meet, name it in skip."
    )


def _numbers(x: np.ndarray) -> str:
    """As nested lists on one line, each number in the fewest digits that give it back."""
    text = np.array2string(x, separator=", ", threshold=_MOST_PRINTED, formatter={"all": str})
    return " ".join(text.split())


def _shown(name: str, value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return f"  {name} = {value}"
    text = f"{name} = {_numbers(_widened(value))}  # {value.dtype}, shape {value.shape}"
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="      ")


def _widened(x: np.ndarray) -> np.ndarray:
    """NumPy's printing and assertions do not know bfloat16."""
    return x.astype(np.float32) if x.dtype.name == "bfloat16" else x


def _literal(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value).replace("nan", "np.nan").replace("inf", "np.inf")
    if not value.size:
        return f'np.zeros({value.shape}, "{value.dtype}")'
    numbers = re.sub(r"\b(nan|inf)\b", r"np.\1", _numbers(_widened(value)))
    return f'np.array({numbers}, "{value.dtype}")'


def _assertion(case: Case, mismatch: Mismatch, candidate: Candidate) -> str | None:
    """A line that needs only NumPy and xops, where a small input gave one wrong tensor."""
    if case.op in SAMPLERS or "gradient" in mismatch.subject or "dtype" in case.values:
        return None
    if case.layout or mismatch.subject == "shared memory":
        return None
    arguments, positional = case.arguments(), parameters(case.op)[0]
    if sum(map(np.size, [mismatch.expected, *arguments.values()])) > _MOST_PRINTED:
        return None

    def source(value: Any) -> str:
        if not isinstance(value, np.ndarray):
            return _literal(value)
        text = _literal(candidate.indexed(value))
        if candidate.framework == "numpy":
            return text
        device = "" if candidate.device == "cpu" else f', device="{candidate.device}"'
        return f'xops.interop.to({text}, "{candidate.framework}"{device})'

    given = [source(arguments.pop(name)) for name in positional]
    given += [f"{name}={source(value)}" for name, value in (candidate.required | arguments).items()]
    call = f"{candidate.name}({', '.join(given)})"
    is_second = mismatch.subject.endswith(("lengths", "entropy"))
    if candidate.returned_several:
        call += f"[{int(is_second)}]"
    if candidate.framework != "numpy":
        call = f'xops.interop.to({call}, "numpy")'
    expected = mismatch.expected
    if expected.dtype.name == "bfloat16" and "dtype" not in mismatch.subject:
        call, expected = f'{call}.astype("float32")', _widened(expected)
    allowed = allowed_error(case, mismatch.expected.dtype) if expected.dtype.kind != "i" else 0
    if not allowed:
        return f"np.testing.assert_array_equal({call}, {_literal(expected)}, strict=True)"
    limits = f"rtol={allowed / 2:.2g}, atol={allowed / 2:.2g}, strict=True"
    return f"np.testing.assert_allclose({call}, {_literal(expected)}, {limits})"


def trials_to_repeat(mismatch: Mismatch, candidate: Candidate) -> int:
    """A slight bias or a rare draw may not show in one more sample, if there is no seed."""
    is_seeded = {"seed", "key"} & set(candidate.named)
    is_certain = mismatch.subject.startswith(("wrong shape", "wrong dtype"))
    return 1 if candidate.op not in SAMPLERS or is_seeded or is_certain else 100


def describe(case: Case, mismatch: Mismatch, candidate: Candidate, again: dict[str, Any]) -> str:
    """`again` has the arguments of `crosscheck` that give this case."""
    meanings = "; ".join(KINDS[kind] for kind in sorted(case.kinds or ["plain"]) if kind in KINDS)
    lines = [f"== {name_of(case.kinds)}" + f" ({meanings})" * bool(meanings)]
    lines += [str(mismatch)[0].upper() + str(mismatch)[1:]]
    lines += [f"The smallest input found{f', with each tensor {case.layout}' * bool(case.layout)}:"]
    lines += [_shown(*argument) for argument in case.arguments().items()]
    if case.copies > 1:
        redrawn = ", with drafts drawn from draft_probs" * ("draft_probs" in case.values)
        lines += [f"  (the batch is repeated {case.copies:,} times{redrawn})"]
    if mismatch.cotangent is not None:
        lines += [_shown("cotangent", mismatch.cotangent)]
    answers = {"expected": mismatch.expected, "got": mismatch.got}
    if shown := [_shown(*answer) for answer in answers.items() if answer[1] is not None]:
        are_shares = mismatch.subject in ("wrong distribution", "impossible draw")
        lines += ["Each class's share:" if are_shares else "The answers:", *shown]
    options = {"framework": candidate.framework, "trials": trials_to_repeat(mismatch, candidate)}
    options |= {"device": candidate.device} if candidate.device != "cpu" else {}
    given = ", ".join(f"{name}={value!r}" for name, value in (options | again).items() if value)
    repeat = f"  xops.testing.crosscheck({case.op!r}, {candidate.name}, {given})"
    if assertion := _assertion(case, mismatch, candidate):
        return "\n".join(
            [*lines, "To repeat it:", repeat, "To paste into a test:", f"  {assertion}"]
        )
    return "\n".join([*lines, "To paste into a test:", repeat])
