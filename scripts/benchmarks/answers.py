"""What a run means for someone who is choosing: the fastest way, from what size, after how long."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.verdicts import Result, Row, Verdict, verdict

BUSY = (
    "No verdict for these: the machine was too busy, or their times varied too much to be trusted. "
    "Close other programs and run it again, with --seconds=1 if this comes back:"
)
_RIVALS = ("peer", "candidate")


class Duel(NamedTuple):
    """xops against the fastest other way in one framework."""

    ours: Row
    rival: Row
    verdict: Verdict

    @property
    def is_won(self) -> bool:
        return self.verdict is Verdict.FASTER

    @property
    def lead(self) -> float:
        ratio = float(self.rival["median"] / self.ours["median"])
        return max(ratio, 1 / ratio)


def _all_duels(result: Result, roles: Sequence[str]) -> dict[str, Duel]:
    timed, found = [row for row in result["rows"] if row["median"]], {}
    for ours in (row for row in timed if row["role"] == "xops"):
        rivals = [r for r in timed if r["framework"] == ours["framework"] and r["role"] in roles]
        if rivals:
            rival = min(rivals, key=lambda row: row["median"])
            found[ours["framework"]] = Duel(ours, rival, verdict(result, ours, rival))
    return found


def _duels(result: Result, roles: Sequence[str] = _RIVALS) -> dict[str, Duel]:
    """Those that have a verdict."""
    return {k: d for k, d in _all_duels(result, roles).items() if d.verdict is not Verdict.NONE}


def _undecided(result: Result) -> str:
    duels = [*_all_duels(result, _RIVALS).items(), *_all_duels(result, ["candidate"]).items()]
    return ", ".join(dict.fromkeys(name for name, d in duels if d.verdict is Verdict.NONE))


def _times(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 10 else 1 if ratio >= 1.1 else 2}f}×"


def _fastest(result: Result) -> str:
    by_winner = defaultdict(list)
    for name, duel in _duels(result).items():
        if duel.verdict is Verdict.LEVEL:
            by_winner[f"xops and {duel.rival['name']} are level"].append(name)
        else:
            winner = "xops" if duel.is_won else duel.rival["name"]
            by_winner[winner].append(f"{name} {_times(duel.lead)}")
    return "; ".join(f"{winner} in {', '.join(leads)}" for winner, leads in by_winner.items())


def _candidate(result: Result) -> str:
    def words(duel: Duel) -> str:
        if duel.verdict is Verdict.LEVEL:
            return "level"
        return f"{_times(duel.lead)} {'slower' if duel.is_won else 'faster'}"

    return ", ".join(
        f"{duel.rival['name']} is {words(duel)} in {name}"
        for name, duel in _duels(result, ["candidate"]).items()
    )


def _compile_seconds(row: Row) -> float:
    return max(0.0, row["first_call"] - row["median"]) if row["compiles"] else 0.0


def _repaid(result: Result) -> str:
    # The first framework compiled the programs that the others reuse.
    ours = [row for row in result["rows"] if row["role"] == "xops" and row["median"]]
    cost, calls = max(map(_compile_seconds, ours), default=0), {}
    for name, duel in _duels(result).items():
        if duel.is_won and cost and duel.rival["median"] > duel.ours["median"]:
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
        BUSY: [(result["title"], _undecided(result)) for result in results],
    }
    found = []
    for heading, answers in sections.items():
        given = [f"  {title}: {answer}" for title, answer in answers if answer]
        found += [heading, *given] if given else []
    return found
