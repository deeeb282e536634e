"""Runs the cases of the chosen ops."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from benchmarks import crossing, durations, expand, history, race, report, sampling, slicing
from benchmarks.cases import Case, Settings


class Family(NamedTuple):
    cases: Callable[[Settings], Iterator[Case]]
    axes: str | None
    """What `--shape` means, if its rank is fixed."""


FAMILIES = {
    "expand": Family(expand.cases, "BxTxC"),
    "expand_variants": Family(expand.further_cases, "BxTxC"),
    "scale_durations": Family(durations.scale_durations, "BxTxC"),
    "alignment": Family(durations.alignment, "BxTxC"),
    "pool_by_duration": Family(durations.pool_by_duration, "BxTxC"),
    "gaussian_expand": Family(durations.gaussian_expand, "BxTxC"),
    "categorical": Family(sampling.cases, "BxV"),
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
) -> list[report.Result]:
    results = []
    columns = (SpinnerColumn(), *Progress.get_default_columns()[:2], TimeElapsedColumn())
    # It is redrawn between cases alone: a thread that drew it would disturb the timing.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("starting", total=len(jobs))
        for done, (op, settings) in enumerate(jobs):
            cases = FAMILIES[op].cases(settings)
            if against is not None:
                cases = history.with_commit(cases, against, op, settings)
            for i, case in enumerate(cases):
                progress.update(
                    task, description=case.title, completed=done + i / (i + 2), refresh=True
                )
                rows = race.race(case, settings, seconds)
                results.append(
                    {
                        "op": op,
                        "title": case.title,
                        "rows": [dataclasses.asdict(row) for row in rows],
                        "targets": race.judge(case, rows),
                    }
                )
                report.print_case(console, results[-1], settings.device)
    report.print_targets(console, results)
    return results


def xops_was_right(results: Sequence[report.Result]) -> bool:
    return not any(
        row["note"] for result in results for row in result["rows"] if "xops" in row["name"]
    )
