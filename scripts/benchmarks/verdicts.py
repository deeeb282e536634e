"""Whether the times of two contestants, who took turns, say which is the faster."""

import enum
import statistics
from typing import Any

Result = dict[str, Any]
Row = dict[str, Any]

# Of all the cores' time, the most that other programs may have taken.
_MOST_LOAD = 0.2
# By what factor the ratio of the two times may vary, over the middle half of the turns.
_MOST_SCATTER = 1.6
# The floor is one framework's own fill or copy, so a contestant may be somewhat quicker.
_UNDER_THE_FLOOR = 2.0


class Verdict(enum.Enum):
    FASTER = enum.auto()
    SLOWER = enum.auto()
    LEVEL = enum.auto()
    NONE = enum.auto()


def _ratios(ours: Row, rival: Row) -> tuple[float, float]:
    """The quartiles of the rival's time over ours, turn by turn."""
    pairs = zip(ours.get("times", ()), rival.get("times", ()), strict=False)
    ratios = [b / a for a, b in pairs if a and b]
    if len(ratios) < 3:
        # A stored run may have only the spreads.
        ratio, width = rival["median"] / ours["median"], 1 + (ours["spread"] + rival["spread"]) / 2
        return ratio / width, ratio * width
    low, _, high = statistics.quantiles(ratios, method="inclusive")
    return low, high


def verdict(result: Result, ours: Row, rival: Row) -> Verdict:
    """For `ours`. Load can slow a threaded rival alike in every turn, so it is judged apart."""
    floors = [
        row["median"]
        for row in result["rows"]
        if row["role"] == "floor" and row["median"] and row["framework"] == ours["framework"]
    ]
    is_impossible = ours["median"] * _UNDER_THE_FLOOR < min(floors, default=0)
    low, high = _ratios(ours, rival)
    if is_impossible or result.get("load", 0) > _MOST_LOAD or high > low * _MOST_SCATTER:
        return Verdict.NONE
    return Verdict.FASTER if low > 1.03 else Verdict.SLOWER if high < 0.97 else Verdict.LEVEL


def xops_row(result: Result, framework: str) -> Row | None:
    timed = (row for row in result["rows"] if row["median"] and row["role"] == "xops")
    return next((row for row in timed if row["framework"] == framework), None)
