"""Results as tables and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.machine import hardware, heading
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.verdicts import Result, Row, Verdict, verdict, xops_row


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / size:#.3g}".rstrip(".") + f" {unit}"


def _number(value: float | None, suffix: str = "") -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 2}f}{suffix}"


def _is_in_doubt(result: Result, row: Row) -> bool:
    ours = xops_row(result, row["framework"])
    return ours is not None and ours is not row and verdict(result, ours, row) is Verdict.NONE


def print_machine(console: Console, machine: dict[str, Any]) -> None:
    console.print(heading(machine), highlight=False)


def print_case(console: Console, result: Result, device: str) -> None:
    table = Table(
        "framework",
        "contestant",
        title=f"{result['title']} on the {device.upper()}",
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
    )
    memory = any(row["peak_bytes"] is not None for row in result["rows"])
    tokens = result.get("tokens")
    rate = "tokens/s" if tokens else "GB/s"
    for column in ("median", "spread", "÷ xops", rate, "first call", *["peak MB"] * memory):
        table.add_column(column, justify="right", no_wrap=True)
    for row in result["rows"]:
        if row["note"]:
            table.add_row(row["framework"], f"{row['name']} ({row['note']})".strip(), style="dim")
            continue
        table.add_row(
            row["framework"],
            row["name"] + (f" (by {row['run_by']})" if row.get("run_by") else ""),
            _time(row["median"]),
            f"{row['spread']:.0%}",
            "?" if _is_in_doubt(result, row) else _number(row["ratio"]),
            _number(tokens / row["median"] if tokens else row["gigabytes_per_second"]),
            _time(row["first_call"]),
            *([_number(row["peak_bytes"] / 1e6)] if memory else []),
            style="bold" if row["role"] == "xops" else None,
        )
    console.print(table)


def print_targets(console: Console, results: Sequence[Result]) -> None:
    title = "Targets: the speed of xops on torch tensors over the rival's"
    table = Table("case", "rival", "target", "measured", "", title=title, box=box.SIMPLE_HEAD)
    for result in results:
        for target in result["targets"]:
            timed = target["against"] is not None
            table.add_row(
                result["title"],
                target["text"] + (f" ({target['against']})" if timed else ""),
                f"{target['target']:.2g}",
                _number(target["measured"]) if timed else str(target["measured"]),
                {True: "[green]met", False: "[red]missed", None: "no verdict"}[target["met"]],
            )
    if table.row_count:
        console.print(table)


def plot(results: Sequence[Result], machine: dict[str, Any], path: str | Path) -> None:
    """For each case with a verdict, xops in the first framework against the fastest peer in any."""
    from matplotlib.figure import Figure

    bars = {}
    for result in results:
        timed = [row for row in result["rows"] if row["median"]]
        ours = next((row for row in timed if row["role"] == "xops"), None)
        peers = [row for row in timed if row["role"] == "peer"]
        best = min(peers, key=lambda row: row["median"], default=None)
        if ours and best and verdict(result, ours, best) is not Verdict.NONE:
            bars[result["title"]] = best["median"] / ours["median"]
    figure = Figure(figsize=(9, 1.4 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if ratio >= 1 else "#c8602a" for ratio in bars.values()]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2g}" for ratio in bars.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min([1, *bars.values()]) / 3, max([1, *bars.values()]) * 2)
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("time of the fastest peer ÷ time of xops")
    figure.suptitle(hardware(machine))
    figure.savefig(path, dpi=110)
