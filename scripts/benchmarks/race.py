"""Times a case's contestants in turns, after checking each one's answer and device."""

import dataclasses
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

from harness import cli, machine, native

from benchmarks.cases import Case, Entry, Settings, Target
from benchmarks.verdicts import Result, Verdict, verdict
from interop import _device

# A turn warms up for this long, and is then timed for as long. In a shorter one, the last
# contestant's threads still spin, and this one's have not yet spread over the cores.
_TURN_SECONDS = 0.015
_SLOW = 2 * _TURN_SECONDS
LEAD, WRONG = "torch", "wrong answer"


@dataclasses.dataclass
class Row:
    framework: str
    name: str
    role: str
    note: str | None = None
    """Why there is no time."""
    median: float | None = None
    spread: float | None = None
    """The interquartile range, as a share of the median."""
    ratio: float | None = None
    """The median over that of xops in the same framework."""
    gigabytes_per_second: float | None = None
    first_call: float | None = None
    compiles: int | None = None
    peak_bytes: int | None = None
    run_by: str | None = None
    """What ran xops's programs on a GPU: its "launcher", "XLA", or both."""
    times: list[float | None] = dataclasses.field(default_factory=list)
    """One for each turn, or None where it sat one out."""


@dataclasses.dataclass
class _Runner:
    row: Row
    run: Callable[[], Any]
    wait: Callable[[Any], object]
    waits: bool

    def time(self, calls: int) -> float:
        run, wait = self.run, self.wait
        start = time.perf_counter()
        if self.waits:
            for _ in range(calls):
                wait(run())
            return (time.perf_counter() - start) / calls
        result = run()
        seconds = time.perf_counter() - start
        wait(result)
        return seconds


def _admit(case: Case, entry: Entry, framework: str, device: str) -> _Runner:
    row, wait = Row(framework, entry.name, entry.role), native.waiter(framework, device)
    runs_before = _device.runs.copy()
    try:
        with machine.compiles() as seen:
            start = time.perf_counter()
            result = entry.run()
            wait(result)
            row.first_call, row.compiles = time.perf_counter() - start, len(seen)
    except Exception as error:
        # A peer may lack a dtype or a device; xops may not.
        if entry.role == "xops":
            raise
        row.note = f"failed: {(str(error).strip() or repr(error)).splitlines()[0][:50]}"
    else:
        if device == "gpu":
            row.run_by = " and ".join(_device.runs - runs_before) or None
        if entry.role != "floor":
            if native.device_of(result) != (entry.device or device):
                row.note = "ran on the wrong device"
            elif not case.is_right(native.values(result)):
                row.note = WRONG
    return _Runner(row, entry.run, wait, entry.waits)


def _take_turns(runners: list[_Runner], seconds: float) -> None:
    rounds = max(3, round(seconds / (2 * _TURN_SECONDS)))
    for turn in range(rounds):
        for runner in runners:
            # A slow contestant takes three turns, spread over the race, and needs no warming.
            times = runner.row.times
            slow = bool(times) and (times[0] or 0) > _SLOW
            if slow and turn not in (rounds // 2, rounds - 1):
                times.append(None)
                continue
            calls, start = 0, time.perf_counter()
            while not slow and time.perf_counter() - start < _TURN_SECONDS:
                once, calls = runner.time(1), calls + 1
            times.append(once if calls and once > _SLOW else runner.time(max(calls, 1)))


def race(case: Case, settings: Settings, seconds: float) -> tuple[list[Row], float]:
    """The rows, and the share of the machine that other programs took meanwhile."""
    rows, runners = [], []
    # The lead goes first, so that its first call is the one that compiles.
    for framework in sorted(settings.frameworks, key=lambda name: name != LEAD):
        absent = cli.absence(framework, settings.device)
        if absent:
            rows.append(Row(framework, "", "absent", absent))
            continue
        for entry in case.entries(framework):
            runner = _admit(case, entry, framework, settings.device)
            rows.append(runner.row)
            runners += [] if runner.row.note else [runner]
    gc.collect()
    load = machine.load_during(lambda: _take_turns(runners, seconds))
    for runner in runners:
        row = runner.row
        low, row.median, high = statistics.quantiles(filter(None, row.times), method="inclusive")
        row.spread = (high - low) / row.median
        row.gigabytes_per_second = case.nbytes / row.median / 1e9 or None
        if case.measures_memory and settings.device == "cpu":
            machine.release_free_memory()
            row.peak_bytes = machine.peak_growth(lambda: runner.wait(runner.run()))  # noqa: B023
    for row in rows:
        ours = _xops_row(rows, row.framework)
        if row.median and ours and ours.median:
            row.ratio = row.median / ours.median
    return rows, load


def _xops_row(rows: list[Row], framework: str) -> Row | None:
    return next((r for r in rows if (r.role, r.framework) == ("xops", framework)), None)


def _rival(rows: list[Row], target: Target) -> Row | None:
    matching = [
        row
        for row in rows
        if row.median
        and row.role == target.role
        and target.framework in (None, row.framework)
        and (not target.names or row.name in target.names)
    ]
    return min(matching, key=lambda row: row.median or 0, default=None)


def judge(case: Case, rows: list[Row], result: Result) -> list[dict[str, Any]]:
    """Each target beside what was measured. It is neither met nor missed without a verdict."""
    ours, verdicts = _xops_row(rows, LEAD), []
    if ours is None or ours.median is None:
        return []
    for target in case.targets:
        rival = _rival(rows, target)
        if rival and rival.median:
            measured = rival.median / ours.median
            is_known = verdict(result, vars(ours), vars(rival)) is not Verdict.NONE
            verdicts.append(
                {
                    "text": target.text,
                    "against": f"{rival.framework}: {rival.name}",
                    "target": target.factor,
                    "measured": measured,
                    "met": measured >= target.factor if is_known else None,
                }
            )
    if case.most_compiles is not None and ours.compiles is not None:
        verdicts.append(
            {
                "text": "compiles, at most",
                "against": None,
                "target": case.most_compiles,
                "measured": ours.compiles,
                "met": ours.compiles <= case.most_compiles,
            }
        )
    return verdicts
