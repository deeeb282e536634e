"""No sum's error grows in proportion to its length. In a row, a million tenths make 100,958."""

import jax
import numpy as np
import pytest
from quick_compiles import USUAL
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


@pytest.mark.parametrize(("op", "size"), [(xops.expand, 2500), (xops.pool_by_duration, 5000)])
def test_an_eager_jax_gradient_keeps_little_for_a_long_row(op, size):
    x, durations = jax.numpy.ones((size, 32)), np.full(2500, 2)
    result, pull_back = jax.vjp(lambda x: op(x, durations), x)
    assert sum(kept.nbytes for kept in jax.tree.leaves(pull_back)) < 2 * x.nbytes
    assert_close(pull_back(result)[0], np.full(x.shape, len(result) / size, "f4"))


@pytest.mark.parametrize("ignore", [None, 0])
def test_both_derivatives_of_pooling_a_long_row(ignore):
    durations = np.array([0, 4095, 2, 0, 9000, 1])
    x, cotangent = TENTHS[:14000], np.arange(6, dtype="f4")

    @jax.jit
    def derivatives(x):
        def pool(x):
            return xops.pool_by_duration(x, durations, ignore=ignore)

        return jax.jvp(pool, (x,), (x,))[1], jax.vjp(pool, x)[1](cotangent)[0]

    tangent, gradient = derivatives(x)
    assert_close(tangent, 0.1 * (durations > 0), 1e-4)
    shares = np.repeat(cotangent / durations.clip(1), durations)
    assert_close(gradient, np.pad(shares, (0, len(x) - len(shares))), 1e-6)


def test_the_gradient_of_pooling_a_long_row_scatters_no_frames():
    def total(x):
        return xops.pool_by_duration(x, np.full(2500, 2)).sum()

    x = jax.ShapeDtypeStruct((5000, 64), "f4")
    program = jax.jit(jax.grad(total)).lower(x).compile(USUAL)
    assert program.memory_analysis().temp_size_in_bytes < 4 * x.size
