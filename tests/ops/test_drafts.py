"""`verify_draft`: whatever the drafts, each token has the target's distribution."""

import jax
import numpy as np
import pytest
from harness.fitness import fit
from harness.native import values
from scipy import special, stats
from support import assert_close, assert_indices, assert_same, tensor

import xops
from xops import reference

BOTH = pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
SUSPECT, REQUESTS = 1e-4, 32_768
TARGET = np.array([[0.05, 0.15, 0.3, 0.5], [0.4, 0.3, 0.2, 0.1], [0.2, 0.1, 0.6, 0.1]], "f4")
DRAFT = np.array([[0.5, 0.3, 0.1, 0.1], [0.1, 0.2, 0.4, 0.3]], "f4")
FILTERS = {"temperature": 0.8, "top_k": 3, "top_p": 0.95, "min_p": 0.05}


def many(x, count=REQUESTS):
    return np.broadcast_to(x, (count, *x.shape))


def drafts_with(seed, step, count=REQUESTS):
    """As a draft model's loop would: its first token shares the seed and the step."""
    columns = [
        xops.categorical(probs=many(q, count), seed=seed, step=step + i)
        for i, q in enumerate(DRAFT)
    ]
    return np.stack(columns, 1)


def fit_of_each_position(tokens, counts, target):
    assert ((tokens >= 0) == (np.arange(3) < counts[:, None])).all()
    return min(fit(tokens[counts > i, i], p.astype("f8")) for i, p in enumerate(target))


@pytest.mark.parametrize("seed", [7, np.arange(REQUESTS)], ids=["one seed", "a seed each"])
@pytest.mark.parametrize("filters", [{}, FILTERS], ids=["plain", "filtered"])
@pytest.mark.statistical
def test_drafts_drawn_with_the_same_seed_and_step(seed, filters):
    target = special.softmax(reference.filter_logits(np.log(TARGET), **filters), 1)
    tokens, counts = xops.verify_draft(
        many(np.log(TARGET)),
        drafts_with(seed, 3),
        draft_probs=many(DRAFT * 9),
        seed=seed,
        step=3,
        **filters,
    )
    assert fit_of_each_position(tokens, counts, target) > SUSPECT
    # No sampler that keeps the distribution accepts more often.
    rate = np.minimum(target[0], DRAFT[0]).sum()
    assert fit(np.minimum(counts - 1, 1), np.array([1 - rate, rate], "f8")) > SUSPECT


@pytest.mark.parametrize("filters", [{}, FILTERS], ids=["plain", "filtered"])
@pytest.mark.statistical
def test_drafts_made_without_sampling(path, filters):
    target = special.softmax(reference.filter_logits(np.log(TARGET), **filters), 1)
    tokens, counts = xops.verify_draft(many(np.log(TARGET)), [[2, 0]], seed=1, **filters)
    assert fit_of_each_position(tokens, counts, target) > SUSPECT
    assert ((counts > 1) == (tokens[:, 0] == 2)).all()


@pytest.mark.parametrize("probs", [many(DRAFT, 4000), None], ids=["sampled", "fixed"])
@pytest.mark.statistical
def test_the_reference_fits(probs):
    drafts = drafts_with(7, 0)[:4000]
    found = reference.verify_draft(many(np.log(TARGET), 4000), drafts, draft_probs=probs, seed=0)
    assert fit_of_each_position(*found, TARGET) > SUSPECT


@pytest.mark.statistical
def test_the_test_rejects_a_residual_drawn_with_the_drafts_noise():
    p, q, drafts = TARGET[0], DRAFT[0], drafts_with(7, 3)[:, 0]
    accepted = np.random.default_rng(0).random(REQUESTS) * q[drafts] < p[drafts]

    def tokens(step):
        residual = xops.categorical(probs=many(np.maximum(p - q, 0)), seed=7, step=step)
        return np.where(accepted, drafts, residual)

    assert fit(tokens(step=99), p.astype("f8")) > SUSPECT
    assert fit(tokens(step=3), p.astype("f8")) < 1e-8


@pytest.mark.statistical
@pytest.mark.slow
def test_long_rows_fit_and_equal_distributions_always_accept():
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(2, 9001)) * 4).astype("f4")
    filters = {"top_p": 0.8, "temperature": 0.9}
    p = special.softmax(reference.filter_logits(logits, **filters), 1)
    q = special.softmax(logits[0] + rng.normal(size=9001).astype("f4"))
    firsts = []
    for step in range(16):
        for weights in (p[0], q):
            weights = many(weights[None], 128)
            drafts = xops.categorical(probs=weights, seed=0, step=step)
            tokens, counts = xops.verify_draft(
                many(logits, 128), drafts, draft_probs=weights, seed=0, step=step, **filters
            )
            assert (counts == 2).all() == (weights[0, 0] == p[0]).all()
        firsts.append(tokens[:, 0])
    assert fit(np.array(firsts), p[0].astype("f8")) > SUSPECT


def greedy_case():
    logits = np.zeros((5, 6, 40), "f4")
    logits[:, np.arange(6), [3, 1, 4, 1, 5, 9]] = logits[..., 39] = 2
    drafts = [[3, 1, 4, 1, 5], [3, 1, 39, 1, 5], [0], [3], []]
    expected = np.where(np.arange(6) < np.array([[6], [3], [1], [2], [1]]), [3, 1, 4, 1, 5, 9], -1)
    # What lies past a draft's end is padding.
    logits[3, 2:] = np.nan
    return logits, drafts, expected


def test_greedy_accepts_while_drafts_equal_the_first_maximum(framework, path):
    logits, drafts, expected = greedy_case()
    padded = np.array([[*row, *[-1] * (5 - len(row))] for row in drafts])
    probs = np.ones((5, 5, 40), "f4")
    probs[2:, 1:] = np.nan
    for given, q in [(drafts, None), (tensor(framework, padded), tensor(framework, probs))]:
        tokens, counts = xops.verify_draft(
            tensor(framework, logits), given, draft_probs=q, temperature=0, seed=0
        )
        assert_indices(tokens, expected, framework)
        assert_indices(counts, (expected >= 0).sum(1), framework)


def test_the_reference_and_a_trace_agree_when_greedy():
    logits, drafts, expected = greedy_case()
    assert_same(reference.verify_draft(logits, drafts, temperature=0)[0], expected)
    stray = np.array([[*row, *[99] * (5 - len(row))] for row in drafts])
    logits[1, 0, 0], expected[1] = np.inf, -1
    verify = jax.jit(jax.vmap(lambda x, d: xops.verify_draft(x, d, temperature=0, seed=0)))
    for tokens, counts in (
        verify(logits, stray),
        xops.verify_draft(logits, stray, temperature=0, check=False),
    ):
        assert values(tokens).tolist() == expected.tolist()
        assert counts.tolist() == [6, 0, 1, 2, 1]


def test_a_seeded_request_ignores_its_neighbours_and_the_drafts_width(path):
    logits = np.random.default_rng(0).normal(size=(3, 6, 40)).astype("f4") * 3
    drafts = logits.argmax(2)[:, :5]
    drafts[1, 2:] = -1
    for step in range(10):
        options = {"step": step, "top_k": 4}
        tokens, _ = xops.verify_draft(
            logits, drafts, seed=[4, 5, 6], temperature=[1, 2, 0], **options
        )
        alone, _ = xops.verify_draft(logits[1, :3], drafts[1, :2], seed=5, temperature=2, **options)
        assert tokens[1].tolist() == [*alone, -1, -1, -1]


@BOTH
def test_no_drafts_and_no_requests(module):
    tokens, counts = module.verify_draft(np.array([[[0, 99.0]]] * 3), [[], [], []], seed=0)
    assert (tokens.tolist(), counts.tolist()) == ([[1]] * 3, [1] * 3)
    tokens, counts = module.verify_draft(np.zeros((0, 3, 4)), np.zeros((0, 2), int), seed=0)
    assert (tokens.shape, counts.shape, counts.dtype) == ((0, 3), (0,), np.int64)


def spoilt(x, value):
    x = many(x, 3).copy()
    x[2, 1] = value
    return x


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"draft_tokens": spoilt(np.array([TARGET[0].argmax(), 1]), 4)},
            ValueError,
            "Row 2, 1 .* draft, 4, no weight",
        ),
        ({"draft_tokens": np.zeros((3, 3), int)}, ValueError, "3 tokens in each row; expected 2"),
        ({"draft_tokens": np.zeros((3, 2))}, TypeError, "integer token ids"),
        ({"logits": spoilt(np.log(TARGET), np.nan)}, ValueError, "Row 2, 1 of logits holds NaN"),
        ({"logits": np.zeros(4)}, ValueError, r"K \+ 1"),
        ({"draft_probs": spoilt(DRAFT, -1)}, ValueError, "Row 2, 1 of draft_probs .* negative"),
        ({"draft_probs": spoilt(DRAFT, 0)}, ValueError, "Row 2, 1 of draft_probs has no mass"),
        ({"draft_probs": many(TARGET, 3)}, ValueError, r"expected \(3, 2\) and then"),
        ({"temperature": np.ones((3, 3))}, ValueError, r"temperature has shape .* \(3,\)"),
    ],
)
def test_bad_arguments(path, options, error, words):
    # The first draft is the likeliest class, so a greedy request reaches the second.
    drafts = np.full((3, 2), TARGET[0].argmax())
    usual = {"logits": many(np.log(TARGET), 3), "draft_tokens": drafts, "temperature": 0}
    with pytest.raises(error, match=words):
        xops.verify_draft(**usual | {"draft_probs": many(DRAFT, 3)} | options)


REQUEST = {
    "repetition_penalty": 1.6,
    "frequency_penalty": 0.4,
    "presence_penalty": 0.2,
    "bias": {0: 0.7},
    "no_repeat_ngram_size": 2,
    "min_tokens": 2,
    "stop_tokens": [3],
}


def step_by_step(logits, masks, generated, **options):
    """`next_token`'s tokens at each position, with -1 after a stop token."""
    tokens = np.zeros((len(logits), 0), int)
    for j in range(logits.shape[1]):
        so_far = np.hstack(
            [np.broadcast_to(generated, (len(logits), np.shape(generated)[1])), tokens]
        )
        found = xops.next_token(logits[:, j], generated=so_far, bitmask=masks[:, j], **options)
        has_stopped = np.isin(tokens, options["stop_tokens"]).any(1)
        tokens = np.c_[tokens, np.where(has_stopped, -1, found.token)]
    return tokens


@pytest.mark.statistical
def test_with_a_servers_options_it_has_the_distribution_of_next_token():
    logits, masks = many(np.log(TARGET) - 1), np.array([[[0b1111], [0b1101], [0b1111]]], "i4")
    options = REQUEST | {"prompt": [[2, 1]], "temperature": 0.9, "top_k": 3}
    tokens, counts = xops.verify_draft(
        logits,
        drafts_with(7, 1),
        draft_probs=many(DRAFT),
        bitmask=masks,
        generated=[[2]],
        seed=7,
        **options,
    )
    assert (tokens[:, :2] == 3).any() and not (tokens[tokens[:, 1] == 3, 2] >= 0).any()
    # What was not accepted is drawn one token at a time, as a server's next rounds would.
    for j in (1, 2):
        so_far = np.c_[np.full(REQUESTS, 2), tokens[:, :j]]
        found = xops.next_token(
            logits[:, j], generated=so_far, bitmask=masks[:, j], seed=8, **options
        )
        is_missing = (counts <= j) & ~(tokens == 3).any(1)
        tokens[is_missing, j] = found.token[is_missing]
    expected = step_by_step(logits, masks, [[2]], seed=9, **options)
    texts = [(t + 1) @ [25, 5, 1] for t in (tokens, expected)]
    table = np.array([np.bincount(text, minlength=125) for text in texts])
    assert stats.chi2_contingency(table[:, table.sum(0) > 0]).pvalue > SUSPECT


def test_with_a_servers_options_greedy_equals_next_token(framework, path):
    rng = np.random.default_rng(1)
    logits, generated = rng.normal(size=(7, 4, 9)).astype("f4"), rng.integers(-1, 9, (7, 2))
    logits[..., 3] += 1
    masks = rng.integers(0, 512, (7, 4, 1)).astype("i4") | 0b111001001
    options = REQUEST | {"prompt": rng.integers(0, 9, (7, 5)), "temperature": 0, "seed": 0}
    expected = step_by_step(logits, masks, generated, **options)
    assert 0 < (expected[:, -1] < 0).sum() < 7
    # Drafts go on after a stop token. One is wrong.
    drafts = np.where(expected < 0, 0, expected)[:, :3]
    drafts[6, 0], expected[6, 1:] = (drafts[6, 0] + 1) % 9, -1
    given = {"generated": generated, "bitmask": masks}
    tensors = {name: tensor(framework, value) for name, value in given.items()}

    def verify(x, drafts, tensors):
        return xops.verify_draft(x, drafts, **tensors, **options, return_logprobs=True)

    verify = jax.jit(verify) if framework == "jax" else verify
    wanted = reference.verify_draft(logits, drafts, **given, **options, return_logprobs=True)
    assert_same(wanted[0], expected)
    for got, value in zip(
        verify(tensor(framework, logits), tensor(framework, drafts), tensors), wanted, strict=True
    ):
        assert_close(got, value)


@BOTH
def test_log_probabilities_are_raw_and_padded_with_0(module):
    logits = np.array([[0, 2, 0], [1, 0, 0], [0, 0, 3]], "f4")
    options = {"temperature": 0, "return_logprobs": True}
    assert_close(module.verify_draft(logits, [1, 0], **options)[2], [-0.240, -0.551, -0.095], 1e-3)
    logits[2] = np.nan
    found = module.verify_draft(logits, [1, 0], bias={2: 1.5}, **options)
    assert found[0].tolist() == [1, 2, -1]
    assert_close(found[2], [-0.240, -1.551, 0], 1e-3)


@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 1, 4), (2, 6, 4)], ids=str)
def test_a_dense_bias_is_for_each_request_or_each_position(path, shape):
    logits, bias = (
        np.zeros((2, 6, 4), "f4"),
        np.random.default_rng(0).normal(size=shape).astype("f4"),
    )
    best = (logits + (bias[:, None] if len(shape) == 2 else bias)).argmax(2)
    for module in (xops, reference):
        assert_same(module.verify_draft(logits, best[:, :5], bias=bias, temperature=0)[0], best)


def test_the_step_is_the_number_of_generated_tokens(path):
    logits, options = np.zeros((2, 1, 1000), "f4"), {"seed": [1, 1]}
    got = xops.verify_draft(logits, [[], []], generated=[[5, 6], [7]], **options)
    assert_same(got[0], xops.verify_draft(logits, [[], []], step=[2, 1], **options)[0])


def test_bad_options_of_a_request(path):
    logits, drafts = many(np.log(TARGET), 2), np.array([[3, 0]] * 2)
    for options, words in [
        ({"presence_penalty": np.ones(2)}, "presence_penalty is given with no history"),
        ({"bitmask": np.ones((2, 1), "i4")}, r"give it the shape \(2, 1\)"),
        (
            {"bitmask": np.array([[[15], [15], [15]], [[15], [0], [15]]], "i4")},
            "Row 1 of logits has no class",
        ),
    ]:
        with pytest.raises(ValueError, match=words):
            xops.verify_draft(logits, drafts, temperature=0, **options)
    assert not xops.verify_draft(logits, drafts, presence_penalty=1, check=False)[1].any()
