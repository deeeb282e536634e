import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.machine import compiles
from harness.native import BFLOAT16, values
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DTYPES,
    assert_close,
    assert_indices,
    assert_same,
    gradients,
    layouts,
    random_bits,
    tensor,
)

import xops
from xops import interop, reference

DURATIONS = np.array([[2, 0, 3, 1], [0, 1, 1, 0], [0, 0, 0, 0]])


def test_reference_on_a_worked_example():
    frames, lengths = reference.expand(
        [[1, 2, 3], [4, 5, 6]], [[2, 0, 1], [0, 1, 0]], pad_value=9, return_lengths=True
    )
    assert frames.tolist() == [[1, 1, 3], [5, 9, 9]]
    assert lengths.tolist() == [3, 1]


@given(st.integers(0, 2**32))
def test_random_cases_equal_the_reference(frameworks, path, seed):
    rng = np.random.default_rng(seed)
    batch = tuple(rng.choice([0, 1, 2, 3], rng.integers(3), p=[0.05, 0.25, 0.35, 0.35]))
    rest = list(rng.choice([0, 1, 3, 16], rng.integers(3), p=[0.05, 0.25, 0.35, 0.35]))
    place, tokens = int(rng.integers(len(rest) + 1)), rng.integers(7)
    rest.insert(place, tokens)
    x = random_bits(rng, (*batch, *rest), DTYPES[rng.integers(len(DTYPES))])
    durations = rng.integers(0, 5, (*batch, tokens)).astype(rng.choice(["i8", "u1", "f4"]))
    options = {
        "max_len": None if rng.random() < 0.5 else int(rng.integers(15)),
        "axis": len(batch) + place - int(rng.integers(2)) * x.ndim,
        "pad_value": int(rng.integers(2)),
        "return_lengths": True,
    }
    frames, lengths = reference.expand(x, durations, **options)
    for name in frameworks:
        lesser = tensor(rng.choice(frameworks), durations)
        got = xops.expand(tensor(name, x), lesser, **options)
        assert_same(got[0], frames, name)
        assert_indices(got[1], lengths, name)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_survives(framework, path, dtype):
    x = random_bits(np.random.default_rng(0), (3, 4, 333), dtype)
    result = xops.expand(tensor(framework, x), tensor(framework, DURATIONS))
    assert_same(result, reference.expand(x, DURATIONS), framework)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, BFLOAT16])
def test_every_layout(framework, path, dtype):
    x = np.arange(1, 61).reshape(3, 4, 5) * (1 + 2j if dtype == np.complex64 else 1)
    x = x.astype(dtype)
    for view in layouts(framework, x).values():
        assert_same(xops.expand(view, DURATIONS), reference.expand(x, DURATIONS), framework)
        assert_close(view, x, 0)


def test_broadcast_input(path):
    x = np.broadcast_to(np.arange(5.0), (3, 4, 5))
    durations = np.broadcast_to([1, 2, 0, 1], (3, 4))
    assert_same(xops.expand(x, durations), reference.expand(x, durations))


def test_a_trailing_zero_duration_is_not_padding(path):
    assert xops.expand([7, 8, 9], [1, 1, 0], max_len=4, pad_value=-1).tolist() == [7, 8, -1, -1]


def test_inf_stays_in_its_own_frames(path):
    assert xops.expand([[1.0], [np.inf], [3.0]], [1, 2, 1])[:, 0].tolist() == [1, np.inf, np.inf, 3]


def test_bfloat16_boundaries_are_exact(path):
    x, durations = np.arange(100).astype(BFLOAT16), np.full(100, 7).astype(BFLOAT16)
    assert_same(xops.expand(x, durations), x.repeat(7))
    assert_same(jax.jit(lambda d: xops.expand(x, d, max_len=700))(durations), x.repeat(7))


def test_an_all_zero_batch_has_no_frames(framework, path):
    result = xops.expand(tensor(framework, np.ones((2, 3, 4), "f4")), np.zeros((2, 3), int))
    assert tuple(result.shape) == (2, 0, 4)


@pytest.mark.parametrize(
    ("durations", "error", "words"),
    [
        ([-1, 2, 3], ValueError, r"durations\[0\] is -1.*0 or more"),
        ([1, 2.5, 3], ValueError, r"durations\[1\] is 2.5.*scale_durations"),
        ([1, 2, np.nan], ValueError, r"durations\[2\] is nan"),
        ([1, np.inf, 2], ValueError, "finite"),
        ([2**62, 0, 0], ValueError, "too many to index"),
        ([2**62, 2**62, 2**62], ValueError, "too many to index"),
        (np.array([2**63, 2**63, 1], np.uint64), ValueError, "too many to index"),
        ([2**70, 0, 0], ValueError, "beyond 64 bits"),
        ([2**30, 0, 0], MemoryError, "GiB.*max_len"),
        ([1, 2], ValueError, r"shape \(3, 4096\) and durations \(2,\)"),
        ([[1, 2, 3]], ValueError, "same batch axes"),
        ([[1], [1, 2]], ValueError, "unequal length"),
        (3, ValueError, "scalar"),
        ([1j, 1, 1], TypeError, "real"),
        (["a", "b", "c"], TypeError, "dtype"),
        (None, TypeError, "durations is a NoneType"),
    ],
)
def test_bad_durations(path, durations, error, words):
    with pytest.raises(error, match=words):
        xops.expand(np.ones((3, 4096), "f4"), durations)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"max_len": -1}, ValueError, "max_len is -1"),
        ({"max_len": 2.0}, TypeError, "max_len"),
        ({"max_len": 2**40}, ValueError, "max_len"),
        ({"axis": 0}, ValueError, "batch axis"),
        ({"axis": 3}, IndexError, "axis is 3"),
        ({"pad_value": 300}, ValueError, "pad_value is 300"),
        ({"pad_value": 0.5}, ValueError, "pad_value"),
        ({"pad_value": np.nan}, ValueError, "pad_value"),
        ({"pad_value": [1, 2]}, ValueError, "one number"),
    ],
)
def test_bad_options(path, options, error, words):
    with pytest.raises(error, match=words):
        xops.expand(np.ones((3, 4, 2), np.uint8), DURATIONS, **options)


def test_padding_keeps_its_bits(path):
    assert xops.expand([1], [1], max_len=2, pad_value=2**62 + 1).tolist() == [1, 2**62 + 1]
    assert np.signbit(xops.expand([1.0], [1], max_len=2, pad_value=-0.0)[1])


@pytest.mark.parametrize("durations", [[-1, 2, 1], [np.nan, 2.9, 1.2], [-np.inf, 2, np.inf]])
def test_unchecked_and_traced_durations_agree(path, durations):
    x, expected = np.array([1, 2, 3], "i4"), np.array([2, 2, 3], "i4")
    assert_same(xops.expand(x, durations, max_len=3, check=False), expected)
    assert_same(jax.jit(lambda d: xops.expand(x, d, max_len=3))(jnp.array(durations)), expected)


def test_huge_durations_are_cut_and_never_wrap(path):
    x, huge = np.arange(1, 6, dtype="i4"), np.array([1, *[2**31 - 1] * 4], "i4")
    assert jax.jit(lambda d: xops.expand(x, d, max_len=3))(huge).tolist() == [1, 2, 2]
    wide = np.array([1, 2**32, 2**62, 0, 0])
    assert xops.expand(x, wide, max_len=3).tolist() == [1, 2, 2]
    assert jax.jit(lambda x: xops.expand(x, wide, max_len=3))(x).tolist() == [1, 2, 2]


def test_traced_durations_need_max_len():
    with pytest.raises(ValueError, match="max_len"):
        jax.jit(xops.expand)(jnp.ones(3), jnp.ones(3, int))


@pytest.mark.parametrize("options", [{}, {"max_len": 4}, {"axis": -1}, {"pad_value": 5}])
def test_gradients_are_sums_over_each_tokens_frames(differentiable, path, options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 4, 4)).astype("f4")
    cotangent = rng.integers(-9, 9, reference.expand(x, DURATIONS, **options).shape).astype("f4")
    (got,) = gradients(
        differentiable, lambda x: xops.expand(x, DURATIONS, **options), [x], cotangent
    )
    axis = options.get("axis")
    assert_close(got, reference.pool_by_duration(cotangent, DURATIONS, axis=axis, reduce="sum"), 0)


def test_half_precision_gradients_add_up_in_float32(differentiable, path):
    x, cotangent = np.ones((1, 2), BFLOAT16), np.ones((1024, 2), BFLOAT16)
    (got,) = gradients(differentiable, lambda x: xops.expand(x, [1024]), [x], cotangent)
    assert_same(got, np.full((1, 2), 1024, BFLOAT16))


def test_complex_gradients(differentiable, path):
    x, cotangent = np.ones(2, "c8"), np.array([1 + 2j, 3j, 5 - 1j], "c8")
    (got,) = gradients(differentiable, lambda x: xops.expand(x, [2, 1]), [x], cotangent)
    assert_close(got, [1 + 5j, 5 - 1j], 0)


def test_a_learned_pad_value_gets_its_gradient(differentiable):
    def padded(x, pad):
        return xops.expand(x, [1, 1], max_len=5, pad_value=pad)

    got = gradients(differentiable, padded, [np.ones(2, "f4"), np.float32(0)], np.ones(5, "f4"))
    assert [g.tolist() for g in got] == [[1, 1], 3]


def test_composes_with_vmap_scan_and_grad():
    x = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("f4")
    expected = reference.expand(x, DURATIONS, max_len=5)

    def one(x, durations):
        return xops.expand(x, durations, max_len=5)

    assert_same(jax.vmap(one)(x, DURATIONS), expected)
    assert_same(jax.lax.scan(lambda _, row: (0, one(*row)), 0, (x, DURATIONS))[1], expected)
    twice = jax.jit(
        jax.grad(lambda s: jax.grad(lambda s: (one(x[0] * s, DURATIONS[0]) ** 2).sum())(s))
    )
    assert_close(twice(1.0), 2 * (expected[0] ** 2).sum())


def test_results_are_contiguous_writable_and_new(mutable, path):
    x = tensor(mutable, np.ones((3, 4, 16), "f4"))
    result = xops.expand(x, np.ones((3, 4), int))
    assert result.flags.c_contiguous if mutable == "numpy" else result.is_contiguous()
    result[0] = 5
    assert values(result)[0].min() == 5
    assert values(x).max() == 1
    assert not interop.shares_memory(x, result)


def test_ragged_batches_share_a_few_programs():
    rng = np.random.default_rng(0)
    xops.clear_cache()
    with compiles() as seen:
        for tokens in rng.integers(20, 201, 300):
            x, durations = rng.random((16, tokens, 2), "f4"), rng.integers(0, 12, (16, tokens))
            frames = xops.expand(x, durations)
            assert_same(frames[3, : durations[3].sum()], x[3].repeat(durations[3], 0))
    assert 0 < len(seen) <= 20


def test_a_pad_value_of_another_dtype_gets_its_gradient(differentiable):
    def padded(x, pad):
        return xops.expand(x, [1, 1], max_len=5, pad_value=pad)

    got = gradients(
        differentiable, padded, [np.ones(2, BFLOAT16), np.float32(0.5)], np.ones(5, BFLOAT16)
    )
    assert_same(got[1], np.float32(3))


def test_lists_of_tensors(differentiable):
    one = tensor(differentiable, np.int32(1))
    assert xops.expand([7, 8], [one, one + 1]).tolist() == [7, 8, 8]
    if differentiable == "jax":
        assert jax.jit(lambda d: xops.expand([7, 8], [d, 1], max_len=3))(2).tolist() == [7, 7, 8]
        return
    with pytest.raises(TypeError, match="Stack them"):
        xops.expand([7, 8], [tensor(differentiable, 1.0)] * 2)


def test_a_trace_never_wraps_wide_integers():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.jit(lambda d: xops.expand(np.array([2**40 + 1]), d, max_len=1))(jnp.ones(1, int))


@pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
def test_one_duration_for_every_token(module):
    assert module.expand(np.arange(3.0), 2).tolist() == [0, 0, 1, 1, 2, 2]
    frames, length = module.expand(np.eye(2), 2, axis=-1, max_len=3, return_lengths=True)
    assert (frames.tolist(), length.tolist()) == ([[1, 1, 0], [0, 0, 1]], 3)
    with pytest.raises(ValueError, match="expected axis"):
        module.expand(np.eye(2), 2)
    with pytest.raises(ValueError, match=r"is -1|negative"):
        module.expand(np.ones(2), -1)


def test_one_duration_as_a_tensor_and_with_a_gradient(differentiable, path):
    x, three = np.arange(24, dtype="f4").reshape(2, 3, 4), tensor(differentiable, np.int32(3))
    assert_same(xops.expand(tensor(differentiable, x), three, axis=1), x.repeat(3, 1))
    (got,) = gradients(differentiable, lambda x: xops.expand(x, 2, axis=1), [x], x.repeat(2, 1))
    assert_close(got, 2 * x, 0)


def test_one_traced_duration():
    assert jax.jit(lambda d: xops.expand(jnp.arange(2), d, max_len=5))(2).tolist() == [
        0,
        0,
        1,
        1,
        0,
    ]
