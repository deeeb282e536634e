"""Draws come up at their true rate. All are seeded, and `fit` is shown to reject a small bias."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.fitness import fit
from harness.native import BFLOAT16
from jax.extend.random import threefry2x32_p
from scipy import special, stats

import xops
from xops import _u64 as u64
from xops import reference
from xops._sampling import random

pytestmark = pytest.mark.statistical

SUSPECT = 1e-4


def rows(x, count):
    return np.broadcast_to(x, (count, len(x)))


def test_the_test_rejects_a_slightly_biased_sampler():
    logits = np.random.default_rng(0).normal(size=50).astype("f4")
    weights = special.softmax(logits.astype("f8"))

    def draws(**options):
        return xops.categorical(logits=rows(logits, 400_000), seed=0, **options)

    assert fit(draws(), weights) > SUSPECT
    assert fit(draws(temperature=1.02), weights) < 1e-8
    assert fit(np.append(draws(), 3), np.where(np.arange(50) == 3, 0, weights)) == 0


@pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "min_p": 0.05},
        {"top_p": 0.3, "min_p": 0.01},
        {"top_k": 40, "top_p": 0.9, "temperature": 1.5},
    ],
    ids=str,
)
def test_filtered_draws_fit(module, options):
    logits = (np.random.default_rng(1).normal(size=333) * 2).astype(BFLOAT16)
    weights = special.softmax(reference.filter_logits(logits, **options).astype("f8"))
    assert (
        fit(module.categorical(logits=logits, seed=2, num_samples=10**5, **options), weights)
        > SUSPECT
    )
    if module is xops:
        assert (
            fit(xops.categorical(logits=rows(logits, 30_000), seed=2, **options), weights) > SUSPECT
        )


@pytest.mark.parametrize("options", [{}, {"top_p": 0.6}, {"top_k": 50, "top_p": 0.9}], ids=str)
def test_a_real_vocabulary_fits(options):
    logits = (np.random.default_rng(2).normal(size=50257) * 3).astype("f4")
    weights = special.softmax(reference.filter_logits(logits, **options).astype("f8"))
    batch = rows(logits, 100).copy()
    draws = [xops.categorical(logits=batch, seed=3, step=step, **options) for step in range(40)]
    assert fit(np.array(draws), weights) > SUSPECT


def test_a_tiny_top_p_falls_back_on_the_search_without_bias():
    logits = (-np.arange(333) / 1000).astype(BFLOAT16)
    weights = special.softmax(reference.filter_logits(logits, top_p=0.01).astype("f8"))
    draws = xops.categorical(logits=rows(logits, 30_000), seed=2, top_p=0.01, min_p=0)
    assert fit(draws, weights) > SUSPECT


def test_a_few_draws_from_each_row_are_independent():
    weights = np.zeros(5000)
    weights[[0, 1, 4999]] = 1, 2, 3
    draws = xops.categorical(probs=rows(weights, 4000), seed=0, num_samples=2)
    pairs = np.minimum(draws, 2) @ [3, 1]
    assert fit(pairs, np.outer([1, 2, 3], [1, 2, 3]).ravel()) > SUSPECT


@pytest.mark.parametrize("shift", [-1e4, -np.inf, -30])
def test_a_first_block_far_below_the_rest(shift):
    logits = np.full(9000, -np.inf, "f4")
    logits[:200], logits[-3:] = shift, np.log([1, 2, 3])
    draws = xops.categorical(logits=rows(logits, 2000), seed=0)
    assert fit(draws, special.softmax(logits.astype("f8"))) > SUSPECT


def test_the_mix_up_from_the_docs():
    logits = np.array([10] + [1e-4] * 135, "f4")
    assert (
        xops.categorical(logits=logits, seed=0, num_samples=10**6) == 0
    ).mean() == pytest.approx(0.9939, abs=3e-4)
    with pytest.warns(UserWarning, match="look like probabilities"):
        mistaken = xops.categorical(logits=special.softmax(logits), seed=0, num_samples=10**6)
    assert (mistaken == 0).mean() == pytest.approx(0.0196, abs=6e-4)


def test_equal_bfloat16_logits_are_uniform():
    draws = xops.categorical(logits=np.zeros((30_000, 1000), BFLOAT16), seed=0)
    assert fit(draws, np.ones(1000)) > SUSPECT


def test_millions_of_classes_under_jit_without_x64():
    weights = jnp.ones(2**24).at[: 2**23].set(2)
    many = jax.jit(lambda w: xops.categorical(probs=w, seed=0, num_samples=200_000))(weights)
    few = jax.jit(lambda w, s: xops.categorical(probs=w, seed=s, num_samples=250))
    for draws in (np.asarray(many), np.concatenate([few(weights, seed) for seed in range(4)])):
        assert fit(draws >> 21, np.repeat([2.0, 1.0], 4)) > SUSPECT
        assert fit(draws % 16, np.ones(16)) > SUSPECT


def test_classes_below_float32s_step_keep_their_mass():
    # Each is 2**-26 of the first, so a float32 running sum would never move past it.
    weights = np.full(2**20 + 1, 2.0**-26, "f4")
    weights[0] = 1
    draws = xops.categorical(probs=weights, seed=0, num_samples=10**5)
    assert fit(np.minimum(draws, 1), np.array([64.0, 1.0])) > SUSPECT


def test_zero_weights_are_never_drawn():
    weights = np.zeros(151_936, "f2")
    weights[0] = 1e-7
    assert not xops.categorical(probs=weights, seed=0, num_samples=10**5).any()
    assert not xops.categorical(probs=rows(weights, 64), seed=0).any()


@pytest.mark.parametrize("scale", [1e-44, 1e-38, 1e38])
def test_weights_of_any_scale(scale):
    weights = (np.array([0, 1, 3, 3]) * scale).astype("f4")
    assert fit(xops.categorical(probs=rows(weights, 5000), seed=0), weights.astype("f8")) > SUSPECT


def test_filters_act_on_the_logarithm_of_probs():
    counts = np.array([1, 4, 0, 9, 16])
    draws = xops.categorical(probs=rows(counts, 20_000), seed=0, temperature=2, top_k=3)
    assert fit(draws, np.array([0, 2.0, 0, 3, 4])) > SUSPECT


@pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
@pytest.mark.parametrize(("method", "spread"), [("stratified", 2), ("systematic", 1)])
def test_resampling_ascends_stays_close_and_is_unbiased(module, method, spread):
    weights = np.random.default_rng(0).random(50) * (np.arange(50) % 7 > 0)
    draws = module.categorical(probs=rows(weights, 2000), seed=1, num_samples=37, method=method)
    assert (np.diff(draws) >= 0).all()
    counts = np.apply_along_axis(np.bincount, 1, draws, minlength=50)
    expected = 37 * weights / weights.sum()
    assert np.abs(counts - expected).max() < spread
    assert fit(draws[np.arange(2000), np.arange(2000) % 37], weights) > SUSPECT
    assert np.abs(counts.mean(0) - expected).max() < 0.06


@pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
@pytest.mark.parametrize("classes", [4, 40])
def test_without_replacement_draws_in_order(module, classes):
    weights = np.pad([0.1, 0.2, 0.3, 0.4], (0, classes - 4))
    draws = module.categorical(probs=rows(weights, 6000), seed=0, num_samples=2, replace=False)
    pairs = itertools.product(range(4), repeat=2)
    expected = [weights[a] * weights[b] / (1 - weights[a]) * (a != b) for a, b in pairs]
    assert fit(draws @ [4, 1], np.array(expected)) > SUSPECT


def test_without_replacement_far_below_the_top():
    logits = np.array([0] + [-1e9] * 39, "f4")
    draws = xops.categorical(logits=rows(logits, 4000), seed=0, num_samples=2, replace=False)
    assert not draws[:, 0].any()
    assert fit(draws[:, 1], np.arange(40.0).clip(0, 1)) > SUSPECT


def test_neighbouring_seeds_steps_and_rows_are_independent():
    flat, count = np.zeros((20_000, 4), "f4"), np.arange(20_000)
    first = xops.categorical(logits=flat, seed=count)
    for second in (
        np.roll(first, 1),
        xops.categorical(logits=flat, seed=count, step=1),
        xops.categorical(logits=flat, seed=count + 2**32),
        xops.categorical(logits=flat, seed=count, step=2**32),
    ):
        assert fit(4 * first + second, np.ones(16)) > SUSPECT
    shared = xops.categorical(logits=flat, seed=7)
    assert fit(4 * shared[::2] + shared[1::2], np.ones(16)) > SUSPECT


def test_the_generator_is_threefry():
    key, counter = u64.constant(0x13198A2E03707344), u64.constant(0x243F6A8885A308D3)
    # The known answer that Random123 publishes for these digits of pi.
    assert [int(word) for word in random.threefry(key, counter)] == [0xC4923A9C, 0x483DF7A0]


def test_threefry_equals_jaxs():
    words = np.random.default_rng(0).integers(0, 2**32, (4, 99), np.uint32)
    got = random.threefry(u64.U64(*words[:2]), u64.U64(*words[2:]))
    np.testing.assert_array_equal(got, threefry2x32_p.bind(*words))


def test_the_noise_is_exponential():
    drawn = random.Stream(u64.constant(1)).exponential(0, jnp.arange(10**5))
    assert stats.kstest(drawn, "expon").pvalue > SUSPECT


def test_wide_arithmetic_equals_pythons():
    a, b = np.random.default_rng(0).integers(0, 2**64, (2, 500), np.uint64)

    def split(x):
        return u64.U64(jnp.asarray((x >> 32).astype("u4")), jnp.asarray(x.astype("u4")))

    def join(x):
        return np.asarray(x.high).astype(object) * 2**32 + np.asarray(x.low).astype(object)

    assert (join(u64.running_sum(split(a))) == a.cumsum()).all()
    short = a.astype(object) * b.astype(object) // 2**64 - join(u64.fraction_of(split(a), split(b)))
    assert set(short) <= {0, 1, 2}
