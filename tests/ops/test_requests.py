"""What a server's requests bring, as they bring it: options, seeds, histories, masks and drafts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.fitness import fit
from harness.native import values
from support import assert_close, assert_same, tensor

import xops
from xops import reference

INF = np.inf
BOTH = pytest.mark.parametrize("m", [xops, reference], ids=["xops", "reference"])
FLAT = np.zeros((8, 1000), "f4")

# For two requests of one or two positions, and three classes.
BY_REQUEST = {
    "temperature": lambda m, x: m.filter_logits(x, temperature=[0.5, 1][: len(x)]),
    "top_k": lambda m, x: m.categorical(logits=x, top_k=np.array([1, 2][: len(x)]), seed=0),
    "step": lambda m, x: m.categorical(logits=x, seed=0, step=[1, 2][: len(x)]),
    "dicts": lambda m, x: m.adjust_logits(x, bias=[{0: 5.0}, None][: len(x)]),
    "bias": lambda m, x: m.adjust_logits(x, bias=x[:, 0]),
    "bitmask": lambda m, x: m.adjust_logits(x, bitmask=[[1], [3]][: len(x)]),
    "penalty": lambda m, x: m.adjust_logits(x, prompt=[[[0]]], presence_penalty=[1, 0][: len(x)]),
}


@pytest.mark.parametrize("name", BY_REQUEST)
@pytest.mark.parametrize("batch", [(2, 2), (2, 5), (1, 1)], ids=str)
def test_an_option_with_too_few_axes_is_refused_with_both_spellings(name, batch):
    x, count = np.zeros((*batch, 3), "f4"), batch[0]
    with pytest.raises(ValueError, match=rf"request.*\({count}, 1\).*position.*\(1, {count}\)"):
        BY_REQUEST[name](xops, x)
    with pytest.raises(ValueError):
        BY_REQUEST[name](reference, x)


def test_so_is_a_ragged_history_and_an_option_of_a_draft():
    with pytest.raises(ValueError, match=r"generated.*\(2, 1\).*\(1, 2\)"):
        xops.adjust_logits(np.zeros((2, 2, 3)), generated=[[0], [1, 2]], presence_penalty=1)
    with pytest.raises(ValueError, match=r"temperature.*\(2, 1\).*\(1, 2\)"):
        xops.verify_draft(
            np.zeros((2, 2, 1, 3)), np.zeros((2, 2, 0), int), temperature=[0, 1], seed=0
        )


@BOTH
def test_both_spellings_work(m):
    x = np.zeros((2, 2, 3), "f4")
    assert m.adjust_logits(x, bias=[[{0: 5.0}], [None]])[..., 0].tolist() == [[5, 5], [0, 0]]
    assert m.adjust_logits(x, bias=[[{0: 5.0}, None]])[..., 0].tolist() == [[5, 0], [5, 0]]


@pytest.mark.parametrize("rows", [8, 7, 1])
def test_one_element_is_the_one_seed(framework, path, rows):
    x = tensor(framework, FLAT[:rows])
    expected = values(xops.categorical(logits=x, seed=5))
    assert len(set(expected.tolist())) == rows
    for seed in ([5], [[5]], tensor(framework, np.array([5], "i4"))):
        assert_same(xops.categorical(logits=x, seed=seed), expected)
    keyed = [xops.categorical(logits=x, key=key) for key in ([3, 4], [[3, 4]])]
    assert_same(keyed[1], values(keyed[0]))


@BOTH
def test_seeds_do_not_broadcast(m):
    assert len(set(m.categorical(logits=FLAT, seed=[5]).tolist())) > 4
    for seed in ([[1], [2]], [1, 2, 3, 4]):
        with pytest.raises(ValueError, match="seed"):
            m.categorical(logits=FLAT.reshape(2, 4, -1), seed=seed)


@BOTH
def test_a_seeded_loop_draws_with_new_noise_at_each_step(m):
    drawn = []
    for step in range(5):
        drawn.append(
            int(m.next_token(FLAT[:1], seed=[1], prompt=[[3, 4]], generated=[drawn]).token[0])
        )
        assert drawn[-1] == m.categorical(logits=FLAT[:1], seed=[1], step=step)[0]
    assert len(set(drawn)) == 5


def test_the_default_step_counts_each_rows_own_tokens(framework, path):
    generated = np.array([[4, 5, -1], [-1, -1, -1], [-100, 7, 7]], "i4")
    expected = xops.categorical(logits=FLAT[:3], seed=9, step=[2, 0, 2])
    x, ids = tensor(framework, FLAT[:3]), tensor(framework, generated)
    assert_close(xops.next_token(x, seed=9, generated=ids, logprobs=None).token, expected, 0)
    traced = jax.jit(lambda ids: xops.next_token(FLAT[:3], seed=9, generated=ids, logprobs=None))
    assert_close(traced(generated).token, expected, 0)


@pytest.mark.parametrize("name", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_a_penalty_needs_a_history(framework, path, name):
    x, off = tensor(framework, FLAT[:2, :3]), float(name == "repetition_penalty")
    for penalty in (2, [off, 2], tensor(framework, np.array([off, 2], "f4"))):
        with pytest.raises(ValueError, match=f"{name} is given with no history"):
            xops.adjust_logits(x, **{name: penalty})
    assert_same(xops.adjust_logits(x, **{name: [off, None]}), FLAT[:2, :3])
    for m, data in ((xops, x), (reference, FLAT[:2, :3])):
        unchecked = values(m.adjust_logits(data, **{name: [off, 2]}, check=False))
        assert np.isnan(unchecked).all(1).tolist() == [False, True]


@BOTH
@pytest.mark.parametrize("bad", [np.nan, INF])
def test_a_mask_does_not_hide_a_bad_logit_from_the_raw_report(path, m, bad):
    options = {"bitmask": [0b110], "temperature": 0, "seed": 0}
    with pytest.raises(ValueError, match="holds NaN or"):
        m.next_token(np.array([bad, 2, 3]), top_logprobs=1, **options)
    found = m.next_token(np.array([bad, 2, 3]), top_logprobs=1, check=False, **options)
    assert (found.token, found.rank, found.top_tokens.tolist()) == (-1, -1, [-1])
    found = m.next_token(np.array([bad, 2, 3]), logprobs="processed", **options)
    assert (found.token, found.logprob) == (2, 0)


@BOTH
@pytest.mark.parametrize("bias", [{0: INF}, {0: np.nan}, [INF, 0, 0]], ids=str)
def test_no_bias_revives_a_forbidden_class(m, bias):
    assert m.adjust_logits([1.0, 2, 3], bitmask=[0b110], bias=bias).tolist() == [-INF, 2, 3]


def test_placeholders_in_a_prompt_are_padding(framework, path):
    x = np.array([[2, 4, -2, 3]], "f4")
    for prompt in ([[1, -200, 2]], tensor(framework, np.array([[1, 32000, -200, 2]], "i4"))):
        options = {"prompt": prompt, "repetition_penalty": 2}
        assert values(xops.adjust_logits(tensor(framework, x), **options)).tolist() == [
            [2, 2, -4, 3]
        ]
        with pytest.raises(ValueError, match=r"generated\[0, 1\] is 32000"):
            xops.adjust_logits(
                tensor(framework, x), generated=tensor(framework, np.array([[-9, 32000]], "i4"))
            )
    assert reference.adjust_logits(x, prompt=[[1, -200, 9, 2]], repetition_penalty=2).tolist() == [
        [2, 2, -4, 3]
    ]


@BOTH
def test_wider_masks_and_none_among_masks_and_options(m):
    x = np.arange(80, dtype="f4").reshape(2, 40)
    assert np.isfinite(m.adjust_logits(x, bitmask=[[5, 0, -1], [-1, -1, -1]])).sum(1).tolist() == [
        2,
        40,
    ]
    assert np.isfinite(m.adjust_logits(x, bitmask=[None, np.array([5], "i4")])).sum(1).tolist() == [
        40,
        2,
    ]
    assert_same(m.adjust_logits(x, bitmask=[None, None]), x)
    options = {
        "top_k": [5, None],
        "top_p": [None, 1],
        "min_p": [None, None],
        "temperature": [2, None],
    }
    found = m.filter_logits(x, **options)
    assert np.isfinite(found).sum(1).tolist() == [5, 40] and found[:, -1].tolist() == [19.5, 79]


@BOTH
def test_none_may_stand_for_an_array_or_for_a_whole_request(m):
    x, expected = np.zeros((2, 2, 3), "f4"), [[0, 0], [1, 0]]
    for bias in ([None, [{0: 1}, None]], [None, np.eye(2, 3)], [None, [np.eye(3)[0], None]]):
        assert m.adjust_logits(x, bias=bias)[..., 0].tolist() == expected
    found = m.adjust_logits(x, bitmask=[None, np.array([[6], [7]], "i4")])
    assert np.isinf(found)[..., 0].tolist() == expected


def test_a_history_may_be_a_list_of_tensors(framework, path):
    x, rows = np.ones((3, 5), "f4"), [[0, 0, 4], [], [2]]
    expected = reference.adjust_logits(x, generated=rows, frequency_penalty=1)
    history = [tensor(framework, np.array(row, "i4")) for row in rows]
    assert_same(
        xops.adjust_logits(tensor(framework, x), generated=history, frequency_penalty=1), expected
    )


def test_or_of_tracers():
    x, rows = np.ones((2, 5), "f4"), [jnp.array([0, 0, 4]), jnp.array([2])]
    found = jax.jit(lambda rows: xops.adjust_logits(x, generated=rows, frequency_penalty=1))(rows)
    assert_same(found, reference.adjust_logits(x, generated=rows, frequency_penalty=1))


@BOTH
def test_an_empty_batch_with_empty_lists(m):
    filters = {"temperature": [], "top_k": [], "top_p": [], "min_p": [], "seed": [], "step": []}
    request = {"prompt": [], "generated": [], "repetition_penalty": [], "bias": [], "bitmask": []}
    assert m.next_token(
        np.zeros((0, 9)), **filters, **request, top_logprobs=2
    ).top_tokens.shape == (0, 2)
    assert m.categorical(logits=np.zeros((0, 2, 9)), **filters).shape == (0, 2)
    assert m.verify_draft(np.zeros((0, 3, 9)), [], draft_probs=[], **filters)[0].shape == (0, 3)


@BOTH
def test_a_draft_of_no_weight_is_refused(path, m):
    x, q = np.array([[-20, 0, 0]] * 2, "f4"), [[0, 0.5, 0.5]]
    for draft in (0, 3):
        with pytest.raises(ValueError, match="no weight" if m is xops else "no mass"):
            m.verify_draft(x, [draft], draft_probs=q, seed=0)
        assert m.verify_draft(x, [draft], draft_probs=q, seed=0, check=False)[1] == 0


def test_logits_as_draft_probs_get_their_own_remedy():
    with pytest.raises(ValueError, match="If these are logits, pass their softmax"):
        xops.verify_draft(np.zeros((2, 3)), [0], draft_probs=[[1, -2, 0]], seed=0)


@BOTH
def test_a_position_that_is_not_reached_may_hold_anything(path, m):
    x = np.array([[0, -INF, 1], [-INF] * 3, [np.nan] * 3], "f4")
    for q in (None, [[1, 1, 1], [np.nan, 0, -1]]):
        tokens, count = m.verify_draft(x, [1, 1], draft_probs=q, temperature=0, seed=0)
        assert (tokens.tolist(), count) == ([2, -1, -1], 1)
    with pytest.raises(ValueError, match="no mass"):
        m.verify_draft(x, [2, 1], temperature=0, seed=0)


@BOTH
@pytest.mark.parametrize("q", [[0.7, 0.3], [0.1, 0.2, 0.1, 0.4, 0.2], None], ids=str)
def test_a_drafter_with_other_classes_leaves_the_targets_distribution(m, q):
    p, count = np.array([0.2, 0.3, 0.5]), 3000
    drafts = np.random.default_rng(0).choice(5 if q is None else len(q), (count, 1), p=q)
    weights = None if q is None else np.broadcast_to(q, (count, 1, len(q)))
    x = np.broadcast_to(np.log(p), (count, 2, 3))
    tokens, _ = m.verify_draft(x, drafts, draft_probs=weights, seed=1)
    assert fit(tokens[:, 0], p) > 1e-4
