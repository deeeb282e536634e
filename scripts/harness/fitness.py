"""Whether draws fit a distribution."""

import numpy as np
from scipy import stats

# The chi-square approximation needs about this many expected draws in each bin.
_LEAST_EXPECTED = 20


def fit(samples: np.ndarray, weights: np.ndarray) -> float:
    """The p-value of a chi-square test. 0 if a class of zero weight was drawn."""
    counts = np.bincount(np.ravel(samples), minlength=len(weights))
    if len(counts) > len(weights) or counts[weights == 0].any():
        return 0.0
    expected = weights / np.sum(weights, dtype=np.float64) * counts.sum()
    order = np.argsort(expected, kind="stable")
    # Rare classes pool into bins, rarest first; the last bin takes any remainder.
    edges, held = [0], 0.0
    for position, mass in enumerate(expected[order], 1):
        held += mass
        if held >= _LEAST_EXPECTED:
            edges.append(position)
            held = 0.0
    if len(edges) < 3:
        return 1.0
    observed, wanted = (np.add.reduceat(x[order], edges[:-1]) for x in (counts, expected))
    return float(stats.chisquare(observed, wanted * observed.sum() / wanted.sum()).pvalue)
