"""Which classes are kept, and their log-probabilities."""

import jax
import numpy as np
import pytest
from harness import native
from harness.native import BFLOAT16, values
from scipy import special, stats
from support import assert_close, assert_same, gradients, layouts, numeric_gradient, slow, tensor

import xops
from xops import reference

BOTH = pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])


def kept(logits):
    return values(logits) > -np.inf


def mixed_options(rng, rows):
    return {
        "temperature": rng.choice([0, 0.5, 1, 1.7], rows).astype("f4"),
        "top_k": rng.choice([0, 1, 7, 50, 3000, 10**9], rows),
        "top_p": rng.choice([0, 0.3, 0.9, 1, 1], rows),
        "min_p": rng.choice([0, 0, 0.01, 1], rows),
    }


@BOTH
@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        ([1, 1, 1, 0], {"top_k": 2}, [1, 1, 0, 0]),
        ([0, -0.0, -1, -np.inf], {"top_k": 1}, [1, 0, 0, 0]),
        ([0, 1, -np.inf, -np.inf], {"top_k": 3}, [1, 1, 0, 0]),
        ([1, 20, 3, 20], {"top_p": 0}, [0, 1, 0, 0]),
        ([0, 0, 0, 0], {"top_k": 3, "top_p": 0.5}, [1, 1, 0, 0]),
        ([0, 0, 0, -9], {"min_p": 1}, [1, 1, 1, 0]),
        ([0, 3, 3, 1], {"temperature": 0}, [0, 1, 0, 0]),
        (np.log([0.5, 0.3, 0.1, 0.1]), {"top_p": 0.8}, [1, 1, 0, 0]),
        (np.log([0.5, 0.3, 0.1, 0.1]), {"top_p": 0.81}, [1, 1, 1, 0]),
        (np.log([0.5, 0.3, 0.1, 0.1]), {"top_p": 0}, [1, 0, 0, 0]),
        ([0, -90, -200, -1e30], {"top_p": 1}, [1, 1, 1, 1]),
        (np.log([0.4, 0.3, 0.2, 0.1]), {"top_k": 2, "top_p": 0.55}, [1, 0, 0, 0]),
        (np.log([0.4, 0.3, 0.2, 0.1]), {"min_p": 0.5}, [1, 1, 1, 0]),
        (np.log([0.4, 0.3, 0.2, 0.1]), {"min_p": 0.5, "temperature": 0.5}, [1, 1, 0, 0]),
    ],
)
def test_edges(module, logits, options, expected):
    assert kept(module.filter_logits(np.array(logits, "f4"), **options)).tolist() == expected


@pytest.mark.parametrize(("classes", "dtype"), [(136, "f8"), (32003, BFLOAT16)], ids=str)
def test_mixed_rows_equal_the_reference_and_draws_stay_inside(classes, dtype):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(48, classes)) * rng.choice([0, 3, 3, 8], (48, 1))).astype(dtype)
    logits[::5, 1::2] = -np.inf
    options = mixed_options(rng, 48)
    expected = reference.filter_logits(logits, **options)
    got = xops.filter_logits(logits, **options)
    assert got.dtype == expected.dtype
    assert_same(kept(got), kept(expected))
    assert_close(got, expected, 1e-6)
    for step in range(5):
        draws, logprobs = xops.categorical(
            logits=logits, seed=0, step=step, return_logprobs=True, **options
        )
        wanted = special.log_softmax(expected.astype("f8"), -1)[np.arange(48), draws]
        assert np.isfinite(wanted).all()
        assert_close(logprobs, wanted)


@pytest.mark.parametrize("classes", [4099, 50257])
def test_the_best_classes_may_crowd_into_any_block(classes):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6, classes)).astype("f4") - 20
    places = [np.s_[-45:], np.s_[-70:], np.s_[:200], np.s_[5:2000:16], np.s_[7::128], np.s_[-3:]]
    for row, place in zip(logits, places, strict=True):
        row[place] += 9
    expected = kept(reference.filter_logits(logits, top_k=50))
    assert_same(kept(xops.filter_logits(logits, top_k=50)), expected)
    best = xops.categorical(logits=logits, top_k=50, temperature=0, seed=0)
    assert_same(best, logits.argmax(1))


@pytest.mark.parametrize("options", [{}, {"top_k": 5}], ids=str)
def test_a_nan_anywhere_in_a_long_row_is_found(options):
    logits = np.tile(np.linspace(9, 0, 9001, dtype="f4"), (5, 1))
    logits[range(4), [0, 4321, 8959, 9000]] = np.nan, -np.nan, np.nan, -np.nan
    draws = xops.categorical(logits=logits, seed=0, check=False, **options)
    assert (draws < 0).tolist() == [True] * 4 + [False]


def test_traced_options_keep_the_same_classes():
    rng = np.random.default_rng(1)
    logits, options = (rng.normal(size=(32, 9001)) * 3).astype("f4"), mixed_options(rng, 32)
    got = jax.jit(jax.vmap(lambda x, o: xops.filter_logits(x, **o)))(logits, options)
    assert_same(kept(got), kept(reference.filter_logits(logits, **options)))


TIED = {
    "top_k": np.array([1, 5, 50, 64, 65, 700, 0, 0, 0, 0, 40, 300]),
    "top_p": np.array([1, 1, 1, 0.9, 1, 0.5, 0, 0.05, 0.5, 0.99, 0, 0.9], "f4"),
}


@pytest.mark.parametrize(("classes", "dtype"), [slow(1000, "f4"), (9001, BFLOAT16)], ids=str)
def test_ties_go_to_the_lower_id_whichever_step_settles_a_row(path, classes, dtype):
    """Few distinct values, so that every cut falls inside a long run of ties."""
    logits = np.random.default_rng(0).integers(-5, 0, (12, classes)).astype(dtype)
    expected = kept(reference.filter_logits(logits, **TIED))
    assert expected[:3].sum(1).tolist() == [1, 5, 50]
    assert_same(kept(xops.filter_logits(logits, **TIED)), expected)
    for step in range(8):
        draws = xops.categorical(logits=logits, seed=0, step=step, **TIED)
        assert expected[range(12), draws].all()
        assert_same(xops.categorical(logits=logits, seed=0, step=step, check=False, **TIED), draws)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}], ids=str)
def test_keeping_one_class_is_greedy(path, options):
    logits = np.tile(np.float32([1, 20, 3, 20]), (64, 1))
    assert set(xops.categorical(logits=logits, seed=0, **options)) == {1}


def test_greedy_sees_the_smallest_gap(path):
    assert xops.categorical(logits=np.float32([0, 4e-37, 0, 0]), temperature=0, seed=0) == 1


@pytest.mark.parametrize("options", [{"top_k": 6}, {"top_p": 0.3}], ids=str)
def test_the_ties_that_are_kept_are_drawn_evenly(path, options):
    draws = xops.categorical(logits=np.zeros((3000, 20), "f4"), seed=0, **options)
    assert len(np.bincount(draws)) == 6 and stats.chisquare(np.bincount(draws)).pvalue > 1e-3


@pytest.mark.parametrize("top_k", [3, 50])
def test_the_likeliest_of_a_very_long_row(path, top_k):
    logits = np.random.default_rng(0).integers(0, 20_000, (1, 170_003)).astype("f4")
    expected = kept(reference.filter_logits(logits, top_k=top_k))
    assert_same(kept(xops.filter_logits(logits, top_k=top_k)), expected)


@pytest.mark.needs("torch", "transformers")
@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(50, 0.9, 0), (0, 0.7, 0), (500, 1, 0.02)])
def test_kept_sets_equal_transformers(top_k, top_p, min_p):
    from transformers import generation

    logits = tensor("torch", (np.random.default_rng(0).normal(size=(8, 32003)) * 3).astype("f4"))
    scores = generation.TemperatureLogitsWarper(0.8)(None, logits)
    scores = generation.TopKLogitsWarper(top_k or 32003)(None, scores)
    scores = generation.TopPLogitsWarper(top_p)(None, scores)
    scores = generation.MinPLogitsWarper(min_p)(None, scores)
    got = xops.filter_logits(logits, temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p)
    assert_close(got, scores.numpy(), 1e-6)


def test_every_framework_and_layout(framework, path):
    logits = np.random.default_rng(0).normal(size=(3, 4, 5)).astype("f4")
    draws = xops.categorical(logits=logits, top_k=3, seed=1)
    for view in layouts(framework, logits).values():
        assert_same(
            xops.filter_logits(view, top_k=3), reference.filter_logits(logits, top_k=3), framework
        )
        got = xops.categorical(logits=view, top_k=3, seed=1)
        assert native.name_of(got) == framework
        assert_close(got, draws, 0)


@BOTH
@pytest.mark.parametrize("options", [{"top_k": 1, "min_p": 0.1}, {"temperature": 0.5}], ids=str)
def test_a_bad_row_stays_for_the_sampler_to_refuse(module, options):
    logits = np.array([[3, np.nan, 1, -np.inf], [3, np.inf, 1, 0]], "f4")
    np.testing.assert_array_equal(module.filter_logits(logits, **options), logits)


def test_gradients_of_filtered_logits(differentiable):
    logits, cotangent = np.array([1, 3, -np.inf, 2], "f4"), np.array([5, 6, 7, 8], "f4")

    def scaled(x, temperature):
        return xops.filter_logits(x, temperature=temperature, top_k=2)

    by_logits, by_temperature = gradients(
        differentiable, scaled, [logits, np.float32(2)], cotangent
    )
    assert by_logits.tolist() == [0, 3, 0, 4]
    assert by_temperature == -(3 * 6 + 2 * 8) / 4


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "min_p": 0.3}], ids=str)
@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_gradients_of_logprobs(differentiable, kind, options):
    rng = np.random.default_rng(0)
    x, cotangent = rng.uniform(0.5, 3, (3, 5)).astype("f4"), rng.normal(size=(3, 2)).astype("f4")
    if kind == "logits":
        x[0, 1] = -np.inf

    def draw(x):
        return xops.categorical(**{kind: x}, seed=0, num_samples=2, return_logprobs=True, **options)

    def expected(varied):
        filtered = reference.filter_logits(np.log(varied) if kind == "probs" else varied, **options)
        return np.take_along_axis(special.log_softmax(filtered, -1), draws, -1)

    draws, logprobs = draw(x)
    assert_close(logprobs, expected(x.astype("f8")))
    (got,) = gradients(differentiable, lambda x: draw(x)[1], [x], cotangent)
    assert_close(got, numeric_gradient(expected, x, cotangent))


def test_float64_logits_get_float64_options():
    assert_close(
        xops.filter_logits(np.array([1.0, 2.0]), temperature=0.7), [1 / 0.7, 2 / 0.7], 1e-14
    )


@pytest.mark.parametrize("temperature", [1e35, 3e38])
@pytest.mark.parametrize("options", [{}, {"top_k": 3, "top_p": 0.9, "min_p": 0.1}], ids=str)
@pytest.mark.parametrize(
    "given", [{"logits": [0, -np.inf, -np.inf, 0]}, {"probs": [1, 0, 0, 1]}], ids=str
)
def test_a_forbidden_class_has_no_mass_at_any_temperature(temperature, options, given):
    x = {name: np.array(row, "f4") for name, row in given.items()}
    draws, logprobs = xops.categorical(
        **x, temperature=temperature, num_samples=64, seed=0, return_logprobs=True, **options
    )
    assert set(draws) == {0, 3}
    assert_close(logprobs, np.full(64, np.log(0.5)))
