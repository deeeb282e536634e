"""`adjust_logits` and `next_token`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import native
from harness.native import BFLOAT16, values
from support import assert_close, assert_indices, assert_same, gradients, numeric_gradient, tensor

import xops
from xops import reference

BOTH = pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
RNG = np.random.default_rng(0)
LOGITS = (RNG.normal(size=(3, 70)) * 2).astype("f4")
PROMPT = np.array([[1, 2, 2, 69, -1], [0, 0, 0, 0, 0], [-1] * 5])
GENERATED = np.array([[2, 5, 5, 5], [7, -1, -1, -1], [3, 4, 3, 69]])
REQUESTS = {
    "prompt": PROMPT,
    "generated": GENERATED,
    "repetition_penalty": np.array([1.3, 0.5, 2], "f4"),
    "frequency_penalty": np.array([0.25, -1, 0], "f4"),
    "presence_penalty": np.array([0.5, 0, 3], "f4"),
    "bias": RNG.normal(size=(3, 70)).astype("f4"),
    "bitmask": RNG.integers(-(2**31), 2**31, (3, 3)).astype("i4") | 0xFF,
}
FILTERS = {"temperature": [0.7, 0, 1.2], "top_k": [9, 0, -1], "top_p": [0.9, 1, 0.6], "min_p": 0.01}


def in_framework(name, options):
    return {key: tensor(name, value) for key, value in options.items()}


def assert_report(found, logits, count):
    """Against the reference's greedy step, on logits in which only the drawn token is allowed."""
    only = np.where(np.arange(logits.shape[-1]) == values(found.token)[..., None], 0, -np.inf)
    expected = reference.next_token(logits, bias=only, top_logprobs=count)
    for got, wanted in zip(found, expected, strict=True):
        assert_close(got, wanted, 0 if wanted.dtype.kind == "i" else 1e-5)


@BOTH
def test_the_order_is_mask_bias_repetition_and_then_the_counts(module):
    got = module.adjust_logits(
        np.array([1, -1, 4, 4, 4, 4, 0], "f2"),
        prompt=[0, 1, 2, 2],
        generated=[3, 3, 3, 1, 5],
        repetition_penalty=2,
        frequency_penalty=0.25,
        presence_penalty=1,
        bias={0: -2, "1": 3, 5: 9},
        bitmask=[0b1011111],
    )
    assert_same(got, np.array([-2, -0.25, 2, 0.25, 4, -np.inf, 0], "f4"))


def test_every_framework_equals_the_reference(framework, path):
    x, requests = tensor(framework, LOGITS), in_framework(framework, REQUESTS)
    adjusted = xops.adjust_logits(x, **requests)
    assert native.name_of(adjusted) == framework
    assert_close(adjusted, reference.adjust_logits(LOGITS, **REQUESTS), 1e-6)
    for step in range(4):
        drawing = {"seed": [5, 6, 7], "step": step, **FILTERS}
        found = xops.next_token(x, **requests, **drawing, top_logprobs=3)
        assert_indices(found.token, values(xops.categorical(logits=adjusted, **drawing)), framework)
        assert found.rank.dtype == found.top_tokens.dtype == found.token.dtype
        assert_report(found, LOGITS, 3)
    assert_same(x, LOGITS)


@BOTH
def test_lists_and_dicts_equal_arrays(module):
    ragged = {
        "prompt": [[1, 2, 2, 69], np.zeros(5, "u1"), None],
        "generated": [(2, 5, 5, 5), [7], [3, 4, 3, 69]],
        "bitmask": REQUESTS["bitmask"].tolist(),
        "bias": [{"2": 1.5, np.int64(69): -np.inf}, None, {}],
    }
    dense = np.zeros((3, 70), "f4")
    dense[0, [2, 69]] = 1.5, -np.inf
    expected = reference.adjust_logits(LOGITS, **REQUESTS | {"bias": dense})
    assert_close(module.adjust_logits(LOGITS, **REQUESTS | ragged), expected, 1e-6)
    assert_same(module.adjust_logits(LOGITS, bias=ragged["bias"][0]), LOGITS + dense[0])


@pytest.mark.parametrize("bias", [2.0, np.arange(70.0), np.ones((2, 1, 1), "i4")], ids=np.shape)
def test_options_broadcast_over_several_batch_axes(path, bias):
    logits = np.stack([LOGITS, -LOGITS]).astype(BFLOAT16)
    options = {"generated": GENERATED[None], "presence_penalty": [[1], [2]], "bias": bias}
    assert_close(xops.adjust_logits(logits, **options), reference.adjust_logits(logits, **options))


def test_classes_past_a_short_mask_are_forbidden():
    got = xops.adjust_logits(LOGITS, bitmask=np.array([-1], "i4"))
    assert_same(got, np.where(np.arange(70) < 32, LOGITS, -np.inf))


def test_a_long_history_counts_exactly():
    got = xops.adjust_logits(np.zeros(4, "f4"), generated=[1] * 70_001, frequency_penalty=0.1)
    assert_same(got, np.array([0, -70_001, 0, 0], "f4") * np.float32(0.1))


@pytest.mark.needs("torch", "transformers")
def test_penalties_equal_transformers_bit_for_bit():
    from transformers import generation

    logits = tensor("torch", (RNG.normal(size=(4, 32003)) * 3).astype("f4"))
    ids = tensor("torch", RNG.integers(0, 900, (4, 300)))
    bias = {5: 2.5, 899: -1.0, int(ids[0, 0]): -40.0}
    scores = generation.SequenceBiasLogitsProcessor([[[i], v] for i, v in bias.items()])(
        ids, logits
    )
    scores = generation.RepetitionPenaltyLogitsProcessor(1.3)(ids, scores)
    got = xops.adjust_logits(
        logits, prompt=ids[:, :100], generated=ids[:, 100:], repetition_penalty=1.3, bias=bias
    )
    assert_same(got, values(scores))


@pytest.mark.needs("torch", "xgrammar")
def test_a_real_grammar_is_obeyed():
    import xgrammar

    words = [*"abcdefghijklmnopqrstuvwxyz0123456789[], ", "10", "7,", "[]", "</s>"]
    info = xgrammar.TokenizerInfo(words, stop_token_ids=[len(words) - 1])
    grammar = xgrammar.GrammarCompiler(info).compile_regex(r"\[[0-9]{1,3}(,[0-9]{1,3}){0,3}\]")
    matchers = [xgrammar.GrammarMatcher(grammar) for _ in range(8)]
    bitmask, texts = xgrammar.allocate_token_bitmask(8, len(words)), [""] * 8
    for step in range(20):
        live = [i for i, matcher in enumerate(matchers) if not matcher.is_terminated()]
        for i in live:
            matchers[i].fill_next_token_bitmask(bitmask, i)
        logits = native.tensor("torch", RNG.normal(size=(8, len(words))).astype("f4"), "cpu")
        tokens = xops.next_token(logits, bitmask=bitmask, seed=1, step=step, logprobs=None).token
        ours = xops.adjust_logits(logits, bitmask=bitmask)
        xgrammar.apply_token_bitmask_inplace(logits, bitmask, backend="cpu")
        assert_same(ours, values(logits))
        for i in live:
            assert matchers[i].accept_token(int(tokens[i]))
            texts[i] += words[tokens[i]]
    assert all(text.startswith("[") and text.endswith("]</s>") for text in texts)


@pytest.mark.parametrize("logprobs", ["raw", "processed"])
def test_reports_on_long_rows_with_ties(path, logprobs):
    logits = (RNG.normal(size=(8, 9001)) * 2).astype(BFLOAT16)
    logits[0], logits[1, ::2], logits[2, [9000, 5, 300]], logits[3, 3:] = -0.0, -np.inf, 12, -np.inf
    logits[0, 3::3] = 0
    filters = {
        "temperature": [1, 0.5, 0, 1, 1.5, 1, 0, 1],
        "top_k": [4, 0, 0, 0, 40, 0, 9, 3000],
        "top_p": [1, 0.3, 1, 1, 0.9, 0.95, 0.5, 1],
    }
    history = {"generated": logits.argsort(1)[:, -4:], "presence_penalty": 0.5}
    adjusted = reference.adjust_logits(logits, **history)
    source = logits if logprobs == "raw" else reference.filter_logits(adjusted, **filters)
    for step in range(3):
        drawing = {"seed": 3, "step": step, **filters}
        found = xops.next_token(logits, **history, **drawing, top_logprobs=6, logprobs=logprobs)
        assert_same(found.token, xops.categorical(logits=adjusted, **drawing))
        assert_report(found, source, 6)


@BOTH
def test_shapes_and_skipped_fields(module):
    assert module.next_token(LOGITS[0], temperature=0, logprobs=None) == (
        LOGITS[0].argmax(),
        *[None] * 4,
    )
    assert module.next_token(LOGITS, seed=0).top_tokens.shape == (3, 0)
    found = module.next_token(np.zeros((0, 5)), generated=np.zeros((0, 2), int), top_logprobs=2)
    assert [part.shape for part in found] == [(0,)] * 3 + [(0, 2)] * 2
    assert (found.rank.dtype, found.logprob.dtype) == (np.int64, np.float64)


def test_gradients(differentiable):
    names = ["bias", "repetition_penalty", "frequency_penalty", "presence_penalty"]
    arrays, cotangent = [LOGITS, *map(REQUESTS.get, names)], RNG.normal(size=(3, 70)).astype("f4")

    def adjust(module, x, *amounts):
        return module.adjust_logits(x, **REQUESTS | dict(zip(names, amounts, strict=True)))

    found = gradients(differentiable, lambda *a: adjust(xops, *a), arrays, cotangent)
    for i, got in enumerate(found):

        def varied(value, i=i):
            wide = [value if j == i else a.astype("f8") for j, a in enumerate(arrays)]
            return np.nan_to_num(adjust(reference, *wide), neginf=0)

        assert_close(got, numeric_gradient(varied, arrays[i], cotangent), 1e-4)


@pytest.mark.parametrize("logprobs", ["raw", "processed"])
def test_gradients_of_the_report(differentiable, logprobs):
    options = {"temperature": 0.7, "top_k": 5, "top_logprobs": 2, "logprobs": logprobs, "seed": 0}
    options |= {"generated": GENERATED, "repetition_penalty": 1.5}
    cotangent = RNG.normal(size=(3, 2)).astype("f4")
    (got,) = gradients(
        differentiable, lambda x: xops.next_token(x, **options).top_logprobs, [LOGITS], cotangent
    )
    expected = numeric_gradient(
        lambda x: reference.next_token(x, **options).top_logprobs, LOGITS, cotangent
    )
    assert_close(got, expected, 1e-4)


def test_under_jit_and_vmap_bad_ids_are_ignored_and_bad_rows_marked():
    stray = REQUESTS | {"prompt": np.where(PROMPT < 0, [[70], [-5], [2**31 - 1]], PROMPT)}
    stray["repetition_penalty"] = np.array([1.3, 0, 2], "f4")

    def step(x, requests, seed):
        return xops.next_token(x, **requests, seed=seed, top_logprobs=2)

    traced = jax.jit(jax.vmap(step))(LOGITS, stray, jnp.arange(3))
    unchecked = xops.next_token(LOGITS, **stray, seed=[0, 1, 2], top_logprobs=2, check=False)
    clean = xops.next_token(LOGITS, **REQUESTS, seed=[0, 1, 2], top_logprobs=2)
    for a, b, good in zip(traced, unchecked, clean, strict=True):
        good[1] = -1 if good.dtype.kind == "i" else np.nan
        assert_close(a, good)
        assert_close(b, good)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"generated": changed(GENERATED, (1, 1), 70)},
            ValueError,
            r"generated\[1, 1\] is 70; .* below 70",
        ),
        (
            {"generated": changed(GENERATED.astype("i8"), (2, 0), 2**32)},
            ValueError,
            r"generated\[2, 0\]",
        ),
        ({"generated": [[1], [], [99]]}, ValueError, r"generated\[2, 0\] is 99"),
        ({"generated": [1, 2, 3]}, ValueError, r"generated has shape \(3,\)"),
        ({"generated": [[1], [2]]}, ValueError, r"generated has shape .* each row: \(3,\)"),
        ({"prompt": PROMPT * 1.0}, TypeError, "prompt has dtype float64"),
        ({"repetition_penalty": np.array([1, 0, 1], "f4")}, ValueError, r"repetition_penalty\[1\]"),
        ({"repetition_penalty": -1}, ValueError, "repetition_penalty is -1; .* above 0"),
        ({"presence_penalty": [0, 0, np.nan]}, ValueError, r"presence_penalty\[2\] is nan"),
        ({"frequency_penalty": [1, 2]}, ValueError, r"frequency_penalty has shape \(2,\)"),
        ({"bias": [None, {70: 1}, None]}, ValueError, r"bias\[1\] has the token id 70"),
        ({"bias": {"-1": 1}}, ValueError, "bias has the token id -1"),
        ({"bias": {"yes": 1}}, TypeError, "token id of bias is 'yes'"),
        ({"bias": {1: "2"}}, TypeError, "bias"),
        ({"bias": [{}, {}]}, ValueError, r"bias, as a list of dicts, has shape \(2,\)"),
        ({"bias": np.zeros(3)}, ValueError, r"bias has shape \(3,\)"),
        ({"bitmask": np.ones((3, 70), bool)}, TypeError, "bitmask is bool"),
        ({"bitmask": np.ones((3, 3), "i8")}, TypeError, "bitmask is int64"),
        ({"bitmask": np.ones((2, 3), "i4")}, ValueError, "bitmask has shape"),
    ],
)
@pytest.mark.parametrize("op", [xops.adjust_logits, xops.next_token], ids=["adjust", "next"])
def test_bad_requests(path, op, options, error, words):
    with pytest.raises(error, match=words):
        op(LOGITS, **REQUESTS | options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bitmask": changed(REQUESTS["bitmask"], 2, 0)}, "Row 2 of logits has no class left"),
        ({"bias": changed(REQUESTS["bias"], (1, 0), np.nan)}, "Row 1 of logits .* bias"),
        ({"logits": changed(LOGITS, (1, 0), np.inf)}, r"Row 1 of logits holds NaN or \+inf"),
        ({"top_logprobs": 71}, "at most the 70 classes"),
        ({"top_logprobs": 1, "logprobs": None}, "logprobs is None"),
        ({"logprobs": True}, "'raw', 'processed'"),
    ],
)
def test_bad_steps(path, options, words):
    with pytest.raises(ValueError, match=words):
        xops.next_token(**{"logits": LOGITS, **REQUESTS, **options})


def test_very_many_rows_of_few_classes(path):
    rng = np.random.default_rng(1)
    logits, ids = rng.normal(size=(1100, 3)).astype("f4"), rng.integers(-1, 3, (1100, 3))
    options = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "bias": {1: 2.0}}
    expected = reference.adjust_logits(logits, prompt=ids[:, :1], generated=ids, **options)
    for given in (ids, tensor("jax", ids)):
        got = xops.adjust_logits(
            tensor("jax", logits), prompt=ids[:, :1], generated=given, **options
        )
        assert_close(got, expected)
