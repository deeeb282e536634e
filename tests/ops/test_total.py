"""`scale_durations(total=...)`: rows of an exact length."""

import jax
import numpy as np
import pytest
from support import assert_indices, assert_same, tensor

import xops
from xops import reference

BOTH = pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])


@BOTH
def test_by_hand(module):
    durations = [[1, 1, 2, 0], [0.01, 9, 0, 0.01], [0, 0, 0, 0]]
    got = module.scale_durations(durations, total=[10, 5, 0])
    assert got.tolist() == [[2, 3, 5, 0], [0, 5, 0, 0], [0, 0, 0, 0]]
    got = module.scale_durations(durations, total=[11, 5.0, 0], min_duration=1)
    assert got.tolist() == [[3, 3, 5, 0], [1, 3, 0, 1], [0, 0, 0, 0]]
    assert module.scale_durations([1, 1], [1, 3], total=8).tolist() == [2, 6]


def test_every_total_is_exact(framework, path):
    rng = np.random.default_rng(0)
    durations = rng.lognormal(0, 3, (5, 300)).astype("f4") * (rng.random((5, 300)) < 0.9)
    totals = np.array([600, 601, 4321, 2**24 + 1, 2**31 - 129])
    expected = reference.scale_durations(durations, total=totals, min_duration=2)
    assert_same(expected.sum(1), totals)
    assert ((expected >= 2) == (durations > 0)).all()
    x, total = tensor(framework, durations), tensor(framework, totals)
    assert_indices(xops.scale_durations(x, total=total, min_duration=2), expected, framework)
    assert_indices(
        xops.scale_durations(x, total=77), reference.scale_durations(durations, total=77), framework
    )


@pytest.mark.parametrize(
    ("total", "words"),
    [
        ([2, 0, 1], "Row 2 of durations has too many tokens for min_duration"),
        ([2, 3, 2], "Row 1 of durations has no duration above 0"),
        ([2, 0, -4], r"total\[2\] is -4"),
        ([2.5, 0, 2], r"total\[0\] is 2.5; expected a whole number"),
        ([2, 0], r"one for each row: \(3,\)"),
    ],
)
def test_bad_totals(path, total, words):
    with pytest.raises(ValueError, match=words):
        xops.scale_durations(
            np.array([[1, 2], [0, 0], [3, 4]]), total=np.array(total), min_duration=1
        )


def test_traced_a_row_that_cannot_have_its_total_gets_the_minimum():
    fit = jax.jit(lambda d, total: xops.scale_durations(d, total=total, min_duration=2))
    got = fit(np.array([[1, 2], [0, 0], [3, 4], [1, 3]]), np.array([3, 5, -1, 8]))
    assert got.tolist() == [[2, 2], [0, 0], [2, 2], [3, 5]]
