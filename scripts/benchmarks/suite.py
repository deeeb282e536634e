"""Runs the cases of the chosen ops."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from benchmarks import (
    crossing,
    decoding,
    durations,
    expand,
    exported,
    generate,
    history,
    race,
    report,
    rescoring,
    sampling,
    search,
    server,
    slicing,
)
from benchmarks.cases import Case, Settings

Joiner = Callable[[Iterator[Case]], Iterator[Case]]
"""Adds rows to a family's cases."""


class Family(NamedTuple):
    cases: Callable[[Settings], Iterator[Case]]
    axes: str | None
    """What `--shape` means, if its rank is fixed."""
    op: str | None = None
    """The op that a candidate stands in for, if that is not the family's name."""


FAMILIES = {
    "expand": Family(expand.cases, "BxTxC"),
    "expand_variants": Family(expand.further_cases, "BxTxC", "expand"),
    "expand_saved": Family(exported.cases, "BxTxC"),
    "scale_durations": Family(durations.scale_durations, "BxTxC"),
    "alignment": Family(durations.alignment, "BxTxC"),
    "pool_by_duration": Family(durations.pool_by_duration, "BxTxC"),
    "gaussian_expand": Family(durations.gaussian_expand, "BxTxC"),
    "monotonic_durations": Family(search.cases, "BxLxT"),
    "categorical": Family(sampling.cases, "BxV"),
    "categorical_batches": Family(decoding.batches, "BxV", "categorical"),
    "adjust_logits": Family(decoding.adjust_logits, "BxV"),
    "next_token": Family(decoding.next_token, "BxV"),
    "server": Family(server.cases, "BxV"),
    "verify_draft": Family(decoding.verify_draft, "BxV"),
    "logprobs": Family(rescoring.cases, "BxV"),
    "generate": Family(generate.cases, "BxT"),
    "strided_slice": Family(slicing.strided_slice, None),
    "select": Family(slicing.select, None),
    "interop": Family(crossing.cases, None),
    "matmul": Family(crossing.matmul, "MxK"),
}


def run(
    jobs: Sequence[tuple[str, Settings]],
    seconds: float,
    console: Console,
    against: str | None = None,
    joined: Joiner = iter,
) -> list[report.Result]:
    results = []
    columns = (SpinnerColumn(), *Progress.get_default_columns()[:2], TimeElapsedColumn())
    # It is redrawn between cases alone: a thread that drew it would disturb the timing.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("starting", total=len(jobs))
        for done, (op, settings) in enumerate(jobs):
            cases = joined(FAMILIES[op].cases(settings))
            if against is not None:
                cases = history.with_commit(cases, against, op, settings)
            for i, case in enumerate(cases):
                progress.update(
                    task, description=case.title, completed=done + i / (i + 2), refresh=True
                )
                rows, load = race.race(case, settings, seconds / 3 if case.is_brief else seconds)
                results.append(
                    {
                        "op": op,
                        "title": case.title,
                        "series": case.series,
                        "nbytes": case.nbytes,
                        "calls": case.calls,
                        "tokens": case.tokens,
                        "rows": [dataclasses.asdict(row) for row in rows],
                        "load": load,
                    }
                )
                results[-1]["targets"] = race.judge(case, rows, results[-1])
                if not case.is_brief:
                    report.print_case(console, results[-1], settings.device)
    return results


def all_were_right(results: Sequence[report.Result]) -> bool:
    """xops and the candidate, though the candidate need not take every case's options."""
    return not any(
        row["note"] == race.WRONG if row["role"] == "candidate" else "xops" in row["name"]
        for result in results
        for row in result["rows"]
        if row["note"]
    )
