"""Tests whether draws fit a distribution, with a bound on false alarms that needs no large counts.

Each test is of the share of draws that fall in a set of classes. Chernoff's bound gives its
p-value, and the least of those is multiplied by the number of tests.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xops.testing._outcome import Mismatch


class Distribution(NamedTuple):
    logp: np.ndarray
    slack: float = 0
    """The mass of the classes that rounding may keep or drop."""
    rounding: float = 0
    """By what share of itself a probability may be off."""

    @property
    def p(self) -> np.ndarray:
        return np.exp(self.logp)


def _log_tail(hits: np.ndarray, draws: int, p: np.ndarray, slack: float, rounding: float) -> Any:
    share, room = hits / draws, slack + rounding * np.minimum(p, 1 - p).clip(0) + 1e-7 * (p > 0.5)
    nearest = np.clip(np.clip(share, p - room, p + room), 1e-300, 1 - 1e-16)
    divergence = sum(
        a * np.log(np.where(a > 0, a, 1) / b)
        for a, b in ((share, nearest), (1 - share, 1 - nearest))
    )
    return -draws * divergence


class Evidence:
    """The tests of one case, and the one that went worst."""

    def __init__(self) -> None:
        self._tests, self._least = 0, 0.0
        self.worst = Mismatch("wrong distribution", "")

    @property
    def p_value(self) -> float:
        return min(1.0, 2 * max(1, self._tests) * float(np.exp(self._least)))

    def rate(
        self, hits: Any, draws: int, p: Any, of: Distribution, text: Callable[[int], str]
    ) -> bool:
        """Adds a test for each entry of `hits`. True if one of them is the worst so far."""
        hits, p = np.atleast_1d(hits, p)
        if not (draws and hits.size):
            return False
        tails = _log_tail(hits, draws, p, of.slack, of.rounding)
        self._tests, i = self._tests + hits.size, int(tails.argmin())
        # A later test must be clearly worse: the earlier ones are the easier to read.
        if tails[i] >= self._least - 1e-6:
            return False
        seen, expected = 100 * hits[i] / draws, 100 * p[i]
        detail = f"{text(i)} in {seen:.4g}% of {draws:,} draws; expected {expected:.4g}%"
        self._least, self.worst = tails[i], Mismatch("wrong distribution", detail)
        return True

    def fit(self, draws: np.ndarray, of: Distribution, where: str) -> None:
        """Adds the tests of independent draws from one distribution."""
        check_possible(draws, of, where)
        p, total, before = of.p, len(draws), self.worst
        counts, order = np.bincount(draws, minlength=len(p)), np.argsort(-p, kind="stable")
        self.rate(counts, total, p, of, lambda i: f"{where} gave class {i}")
        for ranking, name in ((np.arange(len(p)), "first"), (order, "likeliest")):
            sums = counts[ranking].cumsum()[:-1], total, p[ranking].cumsum()[:-1]
            self.rate(*sums, of, lambda i: f"{where} gave one of its {i + 1} {name} classes")  # noqa: B023
        # Any other pattern: one half of the draws picks a set, and the other half tests it.
        first, second = draws[: total // 2], draws[total // 2 :]
        favoured = np.bincount(first, minlength=len(p)) > p * len(first)
        text = f"{where} gave one of {favoured.sum()} classes that it favours"
        self.rate(favoured[second].sum(), len(second), p[favoured].sum(), of, lambda _: text)
        if self.worst is not before:
            self.worst.expected, self.worst.got = p.round(4), (counts / total).round(4)

    def independence(
        self, a: np.ndarray, b: np.ndarray, of_a: Distribution, of_b: Distribution, what: str
    ) -> None:
        both = of_a._replace(slack=of_a.slack + of_b.slack, rounding=2 * of_a.rounding)
        self.rate((a == b).sum(), len(a), of_a.p @ of_b.p, both, lambda _: f"{what} were equal")


def check_possible(draws: np.ndarray, of: Distribution, where: str) -> None:
    inside = (draws >= 0) & (draws < len(of.p))
    wrong = draws[~(inside & (of.logp[np.where(inside, draws, 0)] > -np.inf))]
    if wrong.size:
        detail = f"{where} gave class {wrong[0]}, which has no probability"
        shares = np.bincount(draws[inside], minlength=len(of.p)) / draws.size
        raise Mismatch("impossible draw", detail, of.p.round(4), shares.round(4))
