"""Races the user's own function, in the place of the op and on tensors of its own."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import jax
from harness.candidates import Loaded

from benchmarks.cases import Case, Entry
from xops import interop
from xops.testing._candidate import Candidate

# Without these, a function still does the same job.
_OPTIONAL = ("seed", "check", "copy")


def _as_the_op(loaded: Loaded, framework: str) -> Callable[..., Any]:
    """Takes a call of the op, and passes on what the cross-check would."""
    candidate, is_first = Candidate(loaded.op, loaded.fn, framework, "cpu"), True
    named, given = candidate.named, candidate.required
    if "key" in named and "seed" not in named:
        given = given | {"key": jax.random.key(1)}

    def call(*args: Any, **options: Any) -> Any:
        nonlocal is_first
        if "logits" in options:
            args = (options.pop("logits"), 1)
        if is_first and (missing := [n for n in options if n not in (*named, *_OPTIONAL)]):
            raise TypeError(f"it takes no {missing[0]}")
        result = loaded.fn(*args, **given | {n: v for n, v in options.items() if n in named})
        if is_first and "copy" in options:
            is_view = interop.shares_memory(result, args[0])
            if is_view == options["copy"]:
                raise TypeError(f"it returns a {'view' if is_view else 'copy'}")
        is_first = False
        return result

    return call


def _joined(case: Case, loaded: Loaded, takes: Collection[str], framework: str) -> Iterator[Entry]:
    # A second set of entries has tensors of its own, which the candidate may write to.
    spare = next(iter(case.entries(framework)), None) if framework in takes else None
    yield from case.entries(framework)
    if spare and spare.call:
        run = functools.partial(spare.call, _as_the_op(loaded, framework))
        yield Entry(loaded.name, run, "candidate")


def with_candidate(cases: Iterable[Case], loaded: Loaded, takes: Collection[str]) -> Iterator[Case]:
    """`cases`, with a further row in each framework whose tensors the candidate `takes`."""
    for case in cases:
        yield dataclasses.replace(case, entries=functools.partial(_joined, case, loaded, takes))
