"""`logprobs`: given tokens under the sampler's own distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import native
from harness.native import BFLOAT16, values
from support import assert_close, assert_same, gradients, numeric_gradient, tensor

import xops
from xops import reference
from xops._sampling.blocks import LONG_ROW
from xops._sampling.filters import SLACK

BOTH = pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
RNG = np.random.default_rng(0)
LOGITS = (RNG.normal(size=(3, 70)) * 2).astype("f4")
LOGITS[0, 5] = -np.inf
TOKENS = np.array([[*LOGITS[i].argsort()[-2:], -100] for i in range(3)])
FILTERS = {"temperature": [0.7, 0, 1.2], "top_k": [9, 0, -1], "top_p": [0.9, 1, 0.9], "min_p": 0.01}


@BOTH
def test_by_hand(module):
    x = np.log([[1.0, 1, 2, 4]] * 2)
    found, entropy = module.logprobs(x, [[3, 0, -1], [2, 2, 1]], top_k=[2, 0], return_entropy=True)
    assert_close(np.exp(found), [[2 / 3, 0, 1], [1 / 4, 1 / 4, 1 / 8]], 1e-12)
    assert_close(entropy, [np.log(3) - np.log(2) * 2 / 3, np.log(2) * 1.75], 1e-12)


@pytest.mark.parametrize("tokens", [TOKENS[:, 1], TOKENS], ids=["one", "several"])
def test_every_framework_equals_the_reference(framework, path, tokens):
    x = tensor(framework, LOGITS)
    found = xops.logprobs(x, tensor(framework, tokens), **FILTERS, return_entropy=True)
    expected = reference.logprobs(LOGITS, tokens, **FILTERS, return_entropy=True)
    for got, wanted in zip(found, expected, strict=True):
        assert (native.name_of(got), values(got).dtype) == (framework, np.float32)
        assert_close(got, wanted)


def test_it_agrees_with_the_token_that_was_drawn(path):
    logits = (RNG.normal(size=(5, 9001)) * 3).astype(BFLOAT16)
    for step, options in enumerate([{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.8}]):
        options["temperature"] = 0.8
        drawn = xops.next_token(logits, **options, seed=1, step=step, logprobs="processed")
        assert_close(xops.logprobs(logits, drawn.token, **options), drawn.logprob)


@pytest.mark.parametrize("top_k", [None, np.repeat([0, 20], 4)], ids=["top-p", "mixed"])
def test_draws_and_scores_agree_where_rounding_decides_the_edge_of_top_p(path, top_k):
    rng, ulps = np.random.default_rng(0), np.tile(np.arange(-1, 3, dtype="i4"), 2)
    for _ in range(8):
        row = rng.normal(size=LONG_ROW + 8 if path == "cpu" else 300).astype("f4") - 12
        row[rng.choice(len(row), 12, replace=False)] = rng.normal(size=12).round(1) / 4
        logits = np.tile(row, (8, 1))
        mass = np.sort(np.exp(reference.filter_logits(logits.astype("f8"), top_k=top_k)))
        edge = (mass[:, -9:].sum(1) / mass.sum(1) / (1 - SLACK)).astype("f4")
        options = {"top_k": top_k, "top_p": (edge.view("i4") + ulps).view("f4")}
        drawn = np.stack([xops.categorical(logits=logits, seed=i, **options) for i in range(16)], 1)
        assert np.isfinite(xops.logprobs(logits, drawn, **options)).all()
        filtered = xops.filter_logits(logits, **options)
        assert np.isfinite(np.take_along_axis(filtered, drawn, 1)).all()


def test_a_class_that_only_just_is_kept_keeps_its_share(path):
    probs = np.tile(np.float32([0.5, 0.3, 0.2]), (4096, 1))
    drawn = xops.categorical(probs=probs, top_p=0.500002, seed=0)
    assert_close(np.bincount(drawn, minlength=3) / len(drawn), [0.625, 0.375, 0], 0.03)


@pytest.mark.parametrize("width", [3, 40])
def test_gradients_hold_the_kept_classes_fixed(differentiable, path, width):
    tokens = np.resize(TOKENS.T, (width, 3)).T.copy()
    options = FILTERS | {"temperature": [0.7, 1, 1.2]}
    for i, cotangent in enumerate(RNG.normal(size=s).astype("f4") for s in (tokens.shape, 3)):

        def result(module, x, i=i):
            return module.logprobs(x, tokens, **options, return_entropy=True)[i]

        (got,) = gradients(differentiable, lambda x: result(xops, x), [LOGITS], cotangent)
        assert_close(got, numeric_gradient(lambda x: result(reference, x), LOGITS, cotangent), 1e-4)


@pytest.mark.host_only
def test_the_temperatures_gradient_and_second_derivatives():
    def plain(x, temperature):
        logp = jax.nn.log_softmax(x / temperature)
        return logp[4] - (jnp.exp(logp) * logp).sum()

    def ours(x, temperature):
        return sum(xops.logprobs(x, 4, temperature=temperature, return_entropy=True))

    for derivative in (jax.grad, jax.hessian):
        found = [jax.jit(derivative(f, (0, 1)))(LOGITS[1, :9], 0.7) for f in (ours, plain)]
        jax.tree.map(assert_close, *found)


def test_padding_may_hold_anything_and_gets_no_gradient(differentiable, path):
    logits = np.stack([LOGITS, np.full_like(LOGITS, np.nan)], 1)
    tokens = np.stack([TOKENS[:, 0], [-100] * 3], 1)
    assert_close(xops.logprobs(logits, tokens), reference.logprobs(logits, tokens))
    ones = np.ones((3, 2), "f4")
    (got,) = gradients(differentiable, lambda x: xops.logprobs(x, tokens), [logits], ones)
    assert np.isfinite(got).all() and got[:, 0].any() and not got[:, 1].any()
    with pytest.raises(ValueError, match="Row 0, 1 of logits holds NaN"):
        xops.logprobs(logits, tokens, return_entropy=True)


@pytest.mark.needs("torch")
@pytest.mark.host_only
def test_a_batch_that_runs_in_slices_has_torchs_gradient():
    logits, tokens = RNG.normal(size=(37, 9001)).astype(BFLOAT16), RNG.integers(0, 9001, 37)
    cotangent, ids = RNG.normal(size=37).astype("f4"), tensor("torch", tokens)
    loss = native.load("torch").nn.functional.cross_entropy
    (got,) = gradients("torch", lambda x: xops.logprobs(x, ids), [logits], cotangent)
    (wanted,) = gradients(
        "torch", lambda x: -loss(x.float(), ids, reduction="none"), [logits], cotangent
    )
    assert got.dtype == BFLOAT16
    np.testing.assert_allclose(got.astype("f4"), wanted.astype("f4"), 2**-7)


@pytest.mark.host_only
@pytest.mark.optimised
def test_neither_pass_copies_the_logits():
    def loss(x, tokens):
        return sum(xops.logprobs(x, tokens, temperature=0.7, return_entropy=True)).sum()

    x, tokens = jax.ShapeDtypeStruct((64, 50257), BFLOAT16), jnp.zeros(64, int)
    for fn in (loss, jax.grad(loss)):
        scratch = jax.jit(fn).lower(x, tokens).compile().memory_analysis().temp_size_in_bytes
        assert scratch < 64 * 50257 * 2


@BOTH
def test_nothing_to_score(module):
    assert_same(module.logprobs(LOGITS, np.zeros((3, 0), int)), np.zeros((3, 0), "f4"))
    assert_same(module.logprobs(LOGITS[:0], []), np.zeros(0, "f4"))


def test_ragged_lists(path):
    expected = reference.logprobs(LOGITS, [[1, 2], [3, -1], [-1, -1]])
    assert_close(xops.logprobs(LOGITS, [[1, 2], [3], []]), expected)


@pytest.mark.parametrize(
    ("tokens", "options", "error", "words"),
    [
        ([0, 70, 1], {}, ValueError, r"tokens\[1\] is 70; expected a token id below 70"),
        ([0, 1], {}, ValueError, r"expected the batch's shape \(3,\)"),
        ([0.0, 1, 2], {}, TypeError, "integer token ids"),
        ([0, 1, 2], {"top_p": np.array([1, 2, 1.0])}, ValueError, r"top_p\[1\] is 2"),
    ],
)
def test_bad_arguments(path, tokens, options, error, words):
    with pytest.raises(error, match=words):
        xops.logprobs(LOGITS, np.array(tokens), **options)


def test_unchecked_a_bad_row_or_token_gives_nan(path):
    logits, tokens = LOGITS.copy(), np.array([[0, 70], [1, -1], [2, 3]])
    logits[1, 9] = np.inf
    expected = reference.logprobs(logits, tokens, check=False)
    assert np.isnan(expected).tolist() == [[False, True], [True, False], [False, False]]
    assert_close(xops.logprobs(logits, tokens, check=False), expected)
    assert_close(jax.jit(xops.logprobs)(logits, tokens), expected)
