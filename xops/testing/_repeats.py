"""Compares one call of a sampler with another: what must repeat, and what must not."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xops.testing._candidate import Candidate
from xops.testing._case import Case
from xops.testing._outcome import Mismatch
from xops.testing._statistics import Distribution, Evidence

Arguments = dict[str, Any]


def repeated(case: Case) -> Arguments:
    """The arguments, with the batch's copies one after another. No two rows share their seed."""
    arguments = {
        name: np.concatenate([value] * case.copies) if case.letters(name)[:1] == "b" else value
        for name, value in case.arguments().items()
    }
    if case.letters("seed"):
        arguments["seed"] += np.arange(case.copies).repeat(len(case.data)) * 1009
    return arguments


def _same_noise(
    case: Case, usual: Arguments, candidate: Candidate
) -> Iterator[tuple[str, Arguments, int]]:
    """Calls that must draw the same, each with the direction of its rows."""
    if "seed" not in usual and "key" not in usual:
        return
    yield "the same seed and step", usual, 1
    if case.letters("seed"):
        flipped = {k: v[::-1] if case.letters(k)[:1] == "b" else v for k, v in usual.items()}
        yield "the rows in reverse order, each with its own seed", flipped, -1
    if "generated" in usual and "step" in candidate.named and "step" not in usual:
        counts = (usual["generated"] >= 0).sum(1)
        if (counts == counts[0]).all() or "per-row" in case.kinds:
            step = counts if "per-row" in case.kinds else int(counts[0])
            yield "the number of generated tokens as step", usual | {"step": step}, 1


def _other_noise(usual: Arguments) -> Iterator[tuple[str, Arguments]]:
    names = [name for name in ("seed", "key", "step") if name in usual]
    if names in ([], ["step"]):
        yield "no seed", usual
        return
    for name in names:
        yield f"the next {name}", usual | {name: usual[name] + 1}
    if names == ["seed", "step"] and np.min(usual["step"]) > 0:
        moved = {"seed": usual["seed"] + 1, "step": usual["step"] - 1}
        yield "the next seed and the step before", usual | moved


def compare_calls(case: Case, candidate: Candidate, evidence: Evidence) -> None:
    def draws(arguments: Arguments) -> np.ndarray:
        result = candidate(arguments)
        return candidate.array(
            "the draws", result[0] if isinstance(result, tuple | list) else result
        )

    usual = repeated(case)
    first = draws(usual)
    for what, arguments, direction in _same_noise(case, usual, candidate):
        second = draws(arguments)[::direction]
        if not np.array_equal(first, second):
            raise Mismatch("draws that do not repeat", f"a second call, with {what}, drew others")
    if usual.get("method", "iid") != "iid":
        return
    for what, arguments in _other_noise(usual):
        second = draws(arguments)
        # With noise of their own, a draw equals its counterpart as often as any other of its row.
        a, b = (x.reshape(case.copies, len(case.data), -1) for x in (first, second))
        a, b = (x.T if case.copies == 1 else x[..., :1] for x in (a, b))
        half = len(a) // 2
        same, other = a[:half] == b[:half], a[:half] == b[half : 2 * half]
        text = f"a second call, with {what}, sided with the first"
        hits, tries = (same & ~other).sum(), (same ^ other).sum()
        if evidence.rate(hits, tries, 0.5, Distribution(np.zeros(1)), lambda _: text):  # noqa: B023
            evidence.worst = Mismatch("repeated noise", f"a second call, with {what}, drew alike")
