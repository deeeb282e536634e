"""Seeds, shapes, errors and warnings of `categorical`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import native
from harness.machine import compiles
from harness.native import BFLOAT16, values
from support import assert_close, assert_indices, assert_same, tensor

import xops

LOGITS = np.random.default_rng(0).normal(size=(6, 300)).astype("f4")


def draw(logits=LOGITS, **options):
    return values(xops.categorical(logits=logits, **options)).tolist()


def test_the_input_must_be_named():
    with pytest.raises(TypeError, match=r"logits= for .* probs= for"):
        xops.categorical(LOGITS)
    for given in ({}, {"logits": LOGITS, "probs": LOGITS}):
        with pytest.raises(TypeError, match="exactly one"):
            xops.categorical(**given)


@pytest.mark.parametrize("dtype", ["f4", BFLOAT16])
def test_probabilities_given_as_logits_warn_at_the_callers_line(framework, path, dtype):
    probs = tensor(framework, np.array([[0.7, 0.2, 0.1], [1, 0, 0]], dtype))
    with pytest.warns(UserWarning, match="probs=") as caught:
        xops.categorical(logits=probs, seed=0)
    # On a GPU, a frame of the tests' own carries NumPy's arrays there.
    is_carried = (framework, path) == ("numpy", "gpu")
    assert caught[0].filename == __file__ or framework == "tensorflow" or is_carried
    xops.categorical(logits=probs, seed=0, check=False)
    xops.categorical(probs=probs, seed=0)


@pytest.mark.parametrize("logits", [[0.5, 0.5], [0.0, 1.0, 0.0], [0.5, 0.4, 0.3], [0.5, 0.7, -0.2]])
def test_other_logits_do_not_warn(path, logits):
    assert 0 <= draw(np.array(logits), seed=0) < 3


@pytest.mark.parametrize("shape", [(2, 3, 5), (0, 5)])
@pytest.mark.parametrize("count", [None, 0, 1, 3])
def test_shapes(shape, count):
    samples, logprobs = xops.categorical(
        logits=np.zeros(shape, "f2"), seed=0, num_samples=count, return_logprobs=True
    )
    assert samples.shape == logprobs.shape == shape[:-1] + (() if count is None else (count,))
    assert (samples.dtype, logprobs.dtype) == (np.int64, np.float32)
    assert_close(logprobs, np.full(samples.shape, -np.log(5)))


def test_a_seed_gives_the_same_draw_everywhere(framework, path):
    seeds = [0, 1, -1, 2**63 - 1, -(2**63), 2**40]
    expected = draw(seed=seeds, step=3)
    got = xops.categorical(
        logits=tensor(framework, LOGITS), seed=tensor(framework, seeds), step=tensor(framework, 3)
    )
    assert_indices(got, expected, framework)


def test_seeds_use_all_their_bits_whatever_the_mode():
    seeds = [5, 5 + 2**32, 5 + 2**63, -5]
    eager = [draw(seed=seed) for seed in seeds]
    assert len(set(map(tuple, eager))) == 4
    assert draw(seed=2**64 - 5) == draw(seed=np.int8(-5)) == eager[3]
    assert jax.jit(lambda x: xops.categorical(logits=x, seed=seeds[2]))(LOGITS).tolist() == eager[2]
    assert jax.jit(lambda s: xops.categorical(logits=LOGITS, seed=s))(-5).tolist() == eager[3]
    with jax.enable_x64(True):
        assert draw(jnp.asarray(LOGITS), seed=seeds[1]) == eager[1]


def test_keys():
    key, keys = jax.random.key(1), jax.random.split(jax.random.key(2), 6)
    assert draw(key=key) == draw(key=jax.random.PRNGKey(1)) != draw(key=key, step=1)
    assert jax.vmap(lambda x, k: xops.categorical(logits=x, key=k))(LOGITS, keys).tolist() == draw(
        key=keys
    )
    assert draw(key=jax.random.key(1, impl="rbg")) != draw(key=jax.random.key(2, impl="rbg"))


def test_a_seeded_row_ignores_its_place_and_its_neighbours():
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(6, 9001)) * 2).astype("f4")
    rows = [
        {},
        {"top_k": 20, "top_p": 0.8},
        {"top_p": 0.4},
        {"temperature": 0},
        {"top_k": 200},
        {"top_k": 4000},
    ]
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
    for step in range(8):
        alone = [draw(logits[i], seed=i, step=step, **rows[i]) for i in range(6)]
        order = rng.permutation(6)
        options = {name: [rows[i].get(name, value) for i in order] for name, value in off.items()}
        assert draw(logits[order], seed=order, step=step, **options) == [alone[i] for i in order]
    assert alone[3] == logits[3].argmax()


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 9}, {"top_p": 0.5}, {"num_samples": 999}], ids=str
)
def test_greedy_takes_the_first_maximum(options):
    logits = np.zeros((2, 9001), "f4")
    logits[0, [8000, 4000, 4001]] = 1e-6
    got = xops.categorical(logits=logits, temperature=0, seed=0, **options)
    assert (got.T == [4000, 0]).all()


def test_the_frameworks_generator_governs_an_unseeded_draw(framework):
    x, module = tensor(framework, LOGITS), native.load(framework)
    if framework == "jax":
        with pytest.raises(ValueError, match="seed= or key="):
            draw(x)
        return
    seed = {"torch": "manual_seed", "tensorflow": "set_seed"}.get(framework, "seed")
    seed = getattr(module if framework in ("torch", "paddle") else module.random, seed)
    seed(1)
    first, second = draw(x), draw(x)
    seed(1)
    assert draw(x) == first != second


def test_new_option_values_compile_nothing():
    draw(seed=0, temperature=1.0, top_k=5, top_p=1.0, min_p=0)
    with compiles() as seen:
        for i in range(1, 50):
            draw(seed=2**i, step=i, temperature=i % 3, top_k=i, top_p=1 / i, min_p=i / 99)
    assert not seen


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 5}, {"top_p": 0.5}, {"num_samples": 999}, {"num_samples": 2, "replace": False}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_a_bad_row_is_named_or_gives_minus_one(kind, options):
    nothing = -np.inf if kind == "logits" else 0
    x = np.random.default_rng(0).uniform(2, 3, (5, 9001)).astype("f4")
    x[1, 7000], x[2, 7000], x[3] = np.nan, np.inf, nothing
    x[4, 7000] = -1e-9
    got = xops.categorical(**{kind: x}, seed=0, check=False, **options).reshape(5, -1)
    assert (got == -1).all(1).tolist() == [False, True, True, True, kind == "probs"]
    assert (got[0] >= 0).all()
    for row, words in [(1, "NaN"), (2, r"\+inf"), (3, "no mass"), (4, "negative")][
        : 3 + (kind == "probs")
    ]:
        with pytest.raises(ValueError, match=f"Row 2 of {kind} .*{words}"):
            xops.categorical(**{kind: x[[0, 0, row, 0, 0]]}, seed=0, **options)


@pytest.mark.parametrize("probs", [[1, 0, 0], [1]])
def test_too_few_classes_without_replacement(path, probs):
    with pytest.raises(ValueError, match="fewer than 2 classes"):
        xops.categorical(probs=np.array(probs), num_samples=2, replace=False, seed=0)


def test_one_class_or_none():
    assert draw(np.zeros((2, 1)), seed=0, top_p=0.5) == [0, 0]
    with pytest.raises(ValueError, match="no mass"):
        draw(np.zeros((2, 0)), seed=0)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"temperature": np.inf}, ValueError, "temperature"),
        ({"temperature": np.array([1, 1, np.nan, 1, 1, 1])}, ValueError, r"temperature\[2\]"),
        ({"temperature": [1, 2]}, ValueError, r"one for each row: \(6,\)"),
        ({"top_k": -2}, ValueError, "top_k is -2"),
        ({"top_k": 0.5}, TypeError, "top_k"),
        ({"top_p": 90}, ValueError, "top_p is 90"),
        ({"min_p": -0.1}, ValueError, "min_p"),
        ({"method": "sorted"}, ValueError, "systematic"),
        ({"method": "stratified", "replace": False}, ValueError, "replace=True"),
        ({"num_samples": -1}, ValueError, "num_samples"),
        ({"num_samples": 2**62}, ValueError, "num_samples"),
        ({"num_samples": 2**40}, MemoryError, "num_samples"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"seed": 2**64}, ValueError, "64 bits"),
        ({"seed": [1, 2]}, ValueError, "seed has shape"),
        ({"key": np.zeros(2, "u4")}, TypeError, "one at most"),
        ({"key": 3, "seed": None}, TypeError, "seed="),
        ({"logits": np.ones((2, 3), int)}, TypeError, "real floats"),
        ({"logits": 1.0}, ValueError, "scalar"),
    ],
)
def test_bad_arguments(path, options, error, words):
    with pytest.raises(error, match=words):
        draw(**{"seed": 0, **options})


def test_a_policy_under_jit_vmap_scan_and_grad():
    mask = jnp.array([0, -jnp.inf, 0, 0])

    def episode(logits, key):
        def act(_, step):
            return None, xops.categorical(
                logits=logits + mask, key=key, step=step, return_logprobs=True
            )

        return jax.lax.scan(act, None, jnp.arange(20))[1]

    def objective(logits):
        actions, logprobs = jax.vmap(episode, (None, 0))(
            logits, jax.random.split(jax.random.key(0), 30)
        )
        return logprobs.mean(), actions

    gradient, actions = jax.jit(jax.grad(objective, has_aux=True))(jnp.zeros(4))
    shares = np.bincount(np.ravel(actions), minlength=4) / actions.size
    assert shares[1] == 0
    assert_close(gradient, shares - np.array([1, 0, 1, 1]) / 3)


def test_traced_bad_rows_give_minus_one_and_spoil_no_gradient():
    def total(scale):
        logits = scale + jnp.array([[0, 1.0], [-jnp.inf, -jnp.inf], [0, 1.0]])
        options = {"temperature": jnp.array([1, 1, -1]), "return_logprobs": True}
        samples, logprobs = xops.categorical(logits=logits, seed=0, **options)
        return logprobs[0], (samples, logprobs)

    gradient, (samples, logprobs) = jax.jit(jax.grad(total, has_aux=True))(jnp.zeros(2))
    assert_same(samples[1:], np.array([-1, -1], "i4"))
    assert np.isnan(logprobs[1:]).all()
    assert np.isfinite(gradient).all()


def test_a_check_beside_a_seed_from_another_framework(frameworks, source, path):
    seeds, bad = tensor(source, np.arange(6, dtype="i4")), LOGITS.copy()
    bad[4] = np.nan
    for name in frameworks:
        assert draw(tensor(name, LOGITS), seed=seeds) == draw(seed=list(range(6)))
        with pytest.raises(ValueError, match="Row 4 of logits"):
            draw(tensor(name, bad), seed=seeds)
