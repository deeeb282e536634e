"""`no_repeat_ngram_size`, `min_tokens`, and `top_logprobs` for each request."""

import jax
import numpy as np
import pytest
from harness.native import values
from support import assert_close, assert_same, gradients, tensor

import xops
from xops import reference

BOTH = pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(4, 6)).astype("f4")


def banned(adjusted):
    return [np.flatnonzero(row == -np.inf).tolist() for row in values(adjusted)]


@BOTH
def test_ngrams_run_from_the_prompt_into_the_text_and_skip_padding(module):
    history = {"prompt": [[-1, 1, 2, 3, 1, -1]], "generated": [[2, 4, 1, 2, -1]]}
    got = module.adjust_logits(LOGITS, **history, no_repeat_ngram_size=[3, 1, None, 9])
    assert banned(got) == [[3, 4], [1, 2, 3, 4], [], []]


@BOTH
@pytest.mark.parametrize(
    ("stop_tokens", "expected"),
    [
        (5, [[5], [], [5], []]),
        ([0, 5], [[0, 5], [], [0, 5], []]),
        ([[1], [2], None, [3, 4]], [[1], [], [], []]),
    ],
)
def test_stop_tokens_are_banned_until_min_tokens(module, stop_tokens, expected):
    history = {"prompt": [[1, 1, 1]], "generated": [[1], [1, 1], [], []]}
    got = module.adjust_logits(LOGITS, **history, min_tokens=[2, 2, 1, 0], stop_tokens=stop_tokens)
    assert banned(got) == expected


def test_every_framework_and_a_trace_equal_the_reference(framework, path):
    request = {
        "prompt": RNG.integers(-1, 3, (4, 40)),
        "generated": RNG.integers(-1, 3, (4, 9)),
        "no_repeat_ngram_size": np.array([2, 3, 4, 0]),
        "min_tokens": np.array([0, 9, 3, 99]),
        "stop_tokens": np.array([[4, 5], [5, -1], [4, 4], [3, 5]]),
    }
    expected = reference.adjust_logits(LOGITS, **request)
    given = {name: tensor(framework, value) for name, value in request.items()}
    assert_same(xops.adjust_logits(tensor(framework, LOGITS), **given), expected)
    if framework == "jax":
        assert_same(jax.jit(xops.adjust_logits)(LOGITS, **given), expected)


@pytest.mark.needs("torch", "transformers")
def test_the_bans_equal_transformers(path):
    from transformers import generation

    for length, size in [(1, 1), (1, 2), (2, 3), (30, 2), (200, 4), (300, 128)]:
        ids = RNG.integers(0, 3, (4, length)) if size < 99 else np.resize([0, 1, 2], (4, length))
        on_host = [xops.interop.to(a.copy(), "torch") for a in (ids, LOGITS)]
        start = length // 2
        on_host[1] = generation.NoRepeatNGramLogitsProcessor(size)(*on_host)
        expected = generation.MinNewTokensLengthLogitsProcessor(start, 15, [4, 5])(*on_host)
        options = {"no_repeat_ngram_size": size, "min_tokens": 15, "stop_tokens": {4, 5}}
        got = xops.adjust_logits(LOGITS, prompt=ids[:, :start], generated=ids[:, start:], **options)
        assert_same(got, values(expected))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"no_repeat_ngram_size": np.full(4, 2)}, "no_repeat_ngram_size is given with no history"),
        ({"no_repeat_ngram_size": np.full(4, 129), "prompt": [[1]]}, "expected at most 128"),
        ({"min_tokens": np.full(4, 2)}, "min_tokens is given with no stop_tokens"),
        ({"stop_tokens": np.array([1, 6])}, r"stop_tokens\[1\] is 6"),
        ({"min_tokens": 1, "stop_tokens": list(range(6))}, "Row 0 of logits has no class left"),
    ],
)
def test_bad_arguments(path, options, words):
    with pytest.raises(ValueError, match=words):
        xops.next_token(LOGITS, **options)


def test_top_logprobs_for_each_request(framework, path):
    options = {"temperature": 0, "top_logprobs": [2, 0, None, 3], "seed": 0}
    expected = reference.next_token(LOGITS, **options)
    assert (expected.top_tokens >= 0).sum(1).tolist() == [2, 0, 0, 3]
    assert ((expected.top_tokens < 0) == (expected.top_logprobs == -np.inf)).all()
    for got, wanted in zip(
        xops.next_token(tensor(framework, LOGITS), **options), expected, strict=True
    ):
        assert_close(got, wanted)


def test_the_gradient_of_ragged_top_logprobs(differentiable, path):
    def top(x, counts):
        return xops.next_token(x, temperature=0, seed=0, top_logprobs=counts).top_logprobs

    cotangent, counts = RNG.normal(size=(4, 3)).astype("f4"), [2, 0, 1, 3]
    masked = cotangent * (np.arange(3) < np.c_[counts])
    (got,) = gradients(differentiable, lambda x: top(x, counts), [LOGITS], cotangent)
    assert_close(got, gradients(differentiable, lambda x: top(x, 3), [LOGITS], masked)[0])
