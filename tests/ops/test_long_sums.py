"""No sum's error grows in proportion to its length. In a row, a million tenths make 100,958."""

import jax
import numpy as np
import pytest
from support import assert_close, gradients, tensor

import xops

N = 10**6
TENTHS = np.full(N, 0.1, "f4")


@pytest.mark.parametrize("options", [{}, {"ignore": 0}, {"check": False}], ids=str)
def test_pooling(frameworks, path, options):
    given = (tensor(frameworks[-1], x) for x in (TENTHS, [N - 7, 7]))
    assert_close(xops.pool_by_duration(*given, **options), [0.1, 0.1], 1e-6)


def test_pooling_under_jit():
    assert_close(jax.jit(xops.pool_by_duration)(TENTHS, np.array([N], "i4")), [0.1], 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_pooling_of_wide_rows(axis):
    frames = np.full((10**5, 64) if axis == 0 else (64, 10**5), 0.1, "f4")
    assert_close(xops.pool_by_duration(frames, [10**5], axis=axis).ravel(), TENTHS[:64], 1e-6)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: xops.expand(x, [N]),
        lambda x: xops.expand(x, [0], max_len=N, pad_value=x[0]),
        lambda x: xops.gaussian_expand(x, [N]),
        lambda x: xops.as_strided(x, (N,), (0,)),
    ],
    ids=["expand", "pad_value", "gaussian", "repeated"],
)
def test_gradients(differentiable, path, op):
    assert_close(gradients(differentiable, op, [np.ones(1, "f4")], TENTHS)[0], [N / 10], 1e-5)


def test_the_gradient_of_overlapping_strides(differentiable):
    shape = (10,) * 6
    counts = np.bincount(np.indices(shape).sum(0).ravel())
    (got,) = gradients(
        differentiable,
        lambda x: xops.as_strided(x, shape, (1,) * 6),
        [np.ones(55, "f4")],
        TENTHS.reshape(shape),
    )
    assert_close(got, counts / 10, 1e-5)


def test_the_gradient_of_many_log_probabilities(differentiable):
    def logprobs(x):
        return xops.categorical(logits=x, num_samples=N, seed=0, return_logprobs=True)[1]

    draws = xops.categorical(logits=np.zeros(2, "f4"), num_samples=N, seed=0)
    (got,) = gradients(differentiable, logprobs, [np.zeros(2, "f4")], TENTHS)
    np.testing.assert_allclose(got, (np.bincount(draws) - N / 2) / 10, atol=1e-5 * N / 10)
