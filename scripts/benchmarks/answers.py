"""What a run means for someone who is choosing: the fastest way, from what size, after how long."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.report import Result

Row = dict[str, Any]


class Duel(NamedTuple):
    """xops against the fastest other way in one framework."""

    ours: Row
    rival: Row

    @property
    def is_won(self) -> bool:
        return bool(self.ours["median"] < self.rival["median"])

    @property
    def lead(self) -> float:
        ratio = float(self.rival["median"] / self.ours["median"])
        return max(ratio, 1 / ratio)


def _duels(result: Result, roles: Sequence[str] = ("peer", "candidate")) -> dict[str, Duel]:
    timed, found = [row for row in result["rows"] if row["median"]], {}
    for ours in (row for row in timed if row["role"] == "xops"):
        rivals = [r for r in timed if r["framework"] == ours["framework"] and r["role"] in roles]
        if rivals:
            found[ours["framework"]] = Duel(ours, min(rivals, key=lambda row: row["median"]))
    return found


def _times(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 10 else 1 if ratio >= 1.1 else 2}f}×"


def _fastest(result: Result) -> str:
    by_winner = defaultdict(list)
    for name, duel in _duels(result).items():
        by_winner["xops" if duel.is_won else duel.rival["name"]].append(
            f"{name} {_times(duel.lead)}"
        )
    return "; ".join(f"{winner} in {', '.join(leads)}" for winner, leads in by_winner.items())


def _candidate(result: Result) -> str:
    return ", ".join(
        f"{duel.rival['name']} is {_times(duel.lead)} {'slower' if duel.is_won else 'faster'} "
        f"in {name}"
        for name, duel in _duels(result, ["candidate"]).items()
    )


def _compile_seconds(row: Row) -> float:
    return max(0.0, row["first_call"] - row["median"]) if row["compiles"] else 0.0


def _repaid(result: Result) -> str:
    # The first framework compiled the programs that the others reuse.
    ours = [row for row in result["rows"] if row["role"] == "xops" and row["median"]]
    cost, calls = max(map(_compile_seconds, ours), default=0), {}
    for name, duel in _duels(result).items():
        if duel.is_won and cost:
            owed = max(0.0, cost - _compile_seconds(duel.rival))
            saved = (duel.rival["median"] - duel.ours["median"]) / result["calls"]
            calls[name] = max(1, math.ceil(owed / saved))
    return ", ".join(f"{name} {count:,}" for name, count in calls.items())


def _megabytes(result: Result) -> str:
    return np.format_float_positional(result["nbytes"] / 1e6, 2, fractional=False, trim="-") + " MB"


def _crossover(sizes: Sequence[Result]) -> str:
    """For each framework, the least size from which xops wins at every size that was tried."""
    by_answer, duels = defaultdict(list), [_duels(result) for result in sizes]
    for name in (name for name in duels[0] if all(name in found for found in duels)):
        losses = [i for i, found in enumerate(duels) if not found[name].is_won]
        if not losses:
            by_answer["at every size"].append(name)
        elif losses[-1] == len(sizes) - 1:
            by_answer["not at the largest"].append(name)
        else:
            by_answer[f"from {_megabytes(sizes[losses[-1] + 1])}"].append(name)
    return "; ".join(f"{answer} in {', '.join(names)}" for answer, names in by_answer.items())


def _crossovers(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    for series in dict.fromkeys(result["series"] for result in results if result["series"]):
        sizes = sorted((r for r in results if r["series"] == series), key=lambda r: r["nbytes"])
        if sizes[1:]:
            yield f"{series}, tried at {', '.join(map(_megabytes, sizes))}", _crossover(sizes)


def lines(results: Sequence[Result]) -> list[str]:
    sections = {
        "The fastest way. xops's lead is over the next best, and any other's is over xops:": [
            (result["title"], _fastest(result)) for result in results
        ],
        "Your function against xops:": [(r["title"], _candidate(r)) for r in results],
        "On this machine xops wins:": list(_crossovers(results)),
        "Where it wins, the compile is repaid after this many calls:": [
            (result["title"], _repaid(result)) for result in results
        ],
    }
    found = []
    for heading, answers in sections.items():
        given = [f"  {title}: {answer}" for title, answer in answers if answer]
        found += [heading, *given] if given else []
    return found
