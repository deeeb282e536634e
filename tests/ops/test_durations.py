"""scale_durations, alignment, pool_by_duration and gaussian_expand."""

import jax
import numpy as np
import pytest
from harness.machine import compiles
from harness.native import BFLOAT16, values
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_indices,
    assert_same,
    gradients,
    layouts,
    numeric_gradient,
    tensor,
)

import xops
from xops import reference

DURATIONS = np.array([[2, 0, 3, 1], [0, 1, 1, 0], [0, 0, 0, 0]])
ROUNDINGS = ["half_even", "half_up", "ceil", "cumulative"]
BOTH = pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])


@BOTH
@pytest.mark.parametrize(
    ("rounding", "expected"),
    list(zip(ROUNDINGS, [[0, 2, 2], [1, 2, 3], [1, 2, 3], [0, 2, 2]], strict=True)),
)
def test_rounding_of_halves(module, rounding, expected):
    assert module.scale_durations([1, 3, 5], 0.5, rounding=rounding).tolist() == expected


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("shape", [(), (5,), (5, 1), (5, 300)])
def test_scaling_equals_the_reference(frameworks, path, rounding, shape):
    rng = np.random.default_rng(0)
    durations = rng.integers(0, 20, (5, 300))
    scale = rng.integers(1, 30, shape) / 10
    options = {"rounding": rounding, "min_duration": len(shape)}
    expected = reference.scale_durations(durations, scale, **options)
    for name in frameworks:
        got = xops.scale_durations(tensor(name, durations), tensor(name, scale), **options)
        assert_indices(got, expected, name)
    traced = jax.jit(lambda d, s: xops.scale_durations(d, s, **options))(durations, scale)
    assert_indices(traced, expected, "jax")


def test_cumulative_rounding_never_drifts(path):
    counts = xops.scale_durations(np.ones(100_000), 0.7, rounding="cumulative")
    assert counts.sum() == 70_000
    assert set(counts) == {0, 1}


@BOTH
def test_min_duration_leaves_padding_alone(module):
    assert module.scale_durations([0.1, 4, 0], 0.5, min_duration=1).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        (([1, -2],), {}, r"durations\[1\] is -2"),
        (([1, np.nan],), {}, "nan"),
        (([1, 2], -1), {}, "scale is -1"),
        (([0, 0], np.inf), {}, "scale is inf"),
        (([1, 2], 1e30), {}, "under 2"),
        (([[1, 2, 3]] * 2, [1, 2, 3]), {}, "scale has shape"),
        (([1],), {"rounding": "floor"}, "half_even"),
        (([1],), {"min_duration": -1}, "min_duration"),
    ],
)
def test_bad_scaling(path, args, options, words):
    with pytest.raises(ValueError, match=words):
        xops.scale_durations(np.array(args[0]), *args[1:], **options)


def test_unchecked_scaling(path):
    got = xops.scale_durations(np.array([-1, np.nan, 2, np.inf]), check=False)
    assert got.tolist() == [0, 0, 2, 2**31 - 128]


@pytest.mark.parametrize("max_len", [None, 0, 4, 9])
def test_alignment_times_encodings_is_expand(framework, path, max_len):
    x = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("f4")
    matrix = xops.alignment(tensor(framework, DURATIONS), max_len=max_len)
    assert_same(matrix, reference.alignment(DURATIONS, max_len=max_len), framework)
    assert_close(values(matrix) @ x, xops.expand(x, DURATIONS, max_len=max_len), 0)


@pytest.mark.parametrize("dtype", [bool, "int64", BFLOAT16])
def test_alignment_dtypes(framework, path, dtype):
    expected = reference.alignment(DURATIONS, dtype=dtype)
    spelt = tensor(framework, expected).dtype
    assert_same(xops.alignment(tensor(framework, DURATIONS), dtype=spelt), expected, framework)


@BOTH
def test_pooling_leaves_out_ignored_surplus_and_missing_frames(module):
    pitch = [100, np.nan, 120, np.nan, 7]
    assert module.pool_by_duration(pitch, [3, 0, 1], ignore=np.nan).tolist() == [110, 0, 0]
    assert module.pool_by_duration([1.0, 2.0, 6.0], [1, 5, 2]).tolist() == [1, 4, 0]
    assert module.pool_by_duration([1, 2, 6], [2, 1], reduce="sum").tolist() == [3, 6]
    assert module.pool_by_duration([1, np.inf, 2], [1, 1, 1]).tolist() == [1, np.inf, 2]


@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_random_pooling_equals_the_reference(frameworks, path, seed):
    rng = np.random.default_rng(seed)
    batch, rest = (tuple(rng.integers(1, 4, rng.integers(3))) for _ in range(2))
    length, last = rng.integers(12), rng.random() < 0.4
    shape = (*batch, *rest, length) if last else (*batch, length, *rest)
    frames = rng.integers(-2, 3, shape).astype([np.float32, np.float64, BFLOAT16][seed % 3])
    durations = rng.integers(0, 5, (*batch, rng.integers(6)))
    options = {
        "axis": -1 if last else None,
        "reduce": str(rng.choice(["mean", "sum"])),
        "ignore": 0 if rng.random() < 0.5 else None,
    }
    expected = reference.pool_by_duration(frames, durations, **options)
    for name in frameworks:
        got = xops.pool_by_duration(tensor(name, frames), tensor(name, durations), **options)
        assert values(got).dtype == frames.dtype
        assert_close(got, expected, 1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"reduce": "sum"}, {"ignore": 0}, {"axis": -1}, {"ignore": 0, "axis": -1}]
)
def test_pooling_gradients(differentiable, path, options):
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 3, (3, 5, 5)).astype("f4")
    cotangent = rng.normal(size=reference.pool_by_duration(frames, DURATIONS, **options).shape)

    def expected(x):
        ignored = np.where(frames == options.get("ignore"), 0, x)
        return reference.pool_by_duration(ignored, DURATIONS, **options)

    def pool(x):
        return xops.pool_by_duration(x, DURATIONS, **options)

    (got,) = gradients(differentiable, pool, [frames], cotangent.astype("f4"))
    assert_close(got, numeric_gradient(expected, frames, cotangent))


def test_means_and_gaussians_need_floats():
    for op in (xops.pool_by_duration, xops.gaussian_expand):
        with pytest.raises(TypeError, match="real floats"):
            op([1, 2], [1, 1])


@BOTH
def test_gaussian_on_a_worked_example(module):
    # The centres are 0.5 and 2, so frame f gives token 1 the odds exp(3f - 3.75).
    odds = np.exp(3 * np.arange(3) - 3.75)
    assert_close(module.gaussian_expand([0.0, 1.0], [1, 2], delta=1), odds / (1 + odds))


@pytest.mark.parametrize(
    "options",
    [{}, {"max_len": 4, "delta": 2.0}, {"max_len": 12, "axis": -1}, {"mask": DURATIONS != 3}],
)
def test_gaussian_equals_the_reference(frameworks, path, options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 4, 4)).astype("f4")
    durations = (DURATIONS * rng.uniform(0.5, 1.5, (3, 4))).astype("f4")
    options = {**options, "return_lengths": True}
    expected, lengths = reference.gaussian_expand(x, durations, **options)
    for name in frameworks:
        got = xops.gaussian_expand(tensor(name, x), tensor(name, durations), **options)
        assert values(got[0]).dtype == np.float32
        assert_close(got[0], expected)
        assert_indices(got[1], lengths, name)


@BOTH
def test_gaussian_lengths_are_ceilings_capped_at_the_length(module, path):
    durations, options = np.array([[1.5, 1], [0, 0], [4, 3.5]]), {"return_lengths": True}
    assert module.gaussian_expand(durations, durations, **options)[1].tolist() == [3, 0, 8]
    assert module.gaussian_expand(durations, durations, max_len=5, **options)[1].tolist()[2] == 5
    assert_same(module.gaussian_expand(durations[0], durations[0], **options)[1], np.int64(3))


def test_gaussian_lengths_in_a_trace():
    def call(x):
        return xops.gaussian_expand(x, x, max_len=3, return_lengths=True)[1]

    assert_indices(jax.jit(jax.vmap(call))(np.float32([[0.5, 1], [2, 2]])), [2, 3], "jax")


def test_gaussian_ignores_what_padding_holds(path):
    got = xops.gaussian_expand(np.array([3, np.nan]), [1.5, -7], mask=[True, False], max_len=3)
    assert got.tolist() == [3, 3, 0]


def test_gaussian_length_is_not_tipped_by_float32(path):
    assert xops.gaussian_expand(np.ones(10), np.full(10, 0.1, "f4")).tolist() == pytest.approx([1])


def test_gaussian_gradients_reach_the_durations(differentiable, path):
    rng = np.random.default_rng(0)
    x, durations = rng.normal(size=(2, 3, 2)), np.array([[1.5, 2.2, 0.7], [2.4, 1.3, 0]])
    cotangent, options = rng.normal(size=(2, 5, 2)), {"mask": durations > 0, "max_len": 5}
    got = gradients(
        differentiable,
        lambda x, d: xops.gaussian_expand(x, d, return_lengths=True, **options)[0],
        [x.astype("f4"), durations.astype("f4")],
        cotangent.astype("f4"),
    )
    by_x = numeric_gradient(
        lambda x: reference.gaussian_expand(x, durations, **options), x, cotangent
    )
    by_d = numeric_gradient(
        lambda d: reference.gaussian_expand(x, d, **options), durations, cotangent
    )
    assert_close(got[0], by_x)
    assert_close(got[1], by_d)


def test_every_layout(framework):
    x = np.arange(1, 61, dtype="f4").reshape(3, 4, 5)
    for view in layouts(framework, x).values():
        assert_close(
            xops.pool_by_duration(view, DURATIONS), reference.pool_by_duration(x, DURATIONS)
        )
        assert_close(xops.gaussian_expand(view, DURATIONS), reference.gaussian_expand(x, DURATIONS))
        assert_indices(
            xops.scale_durations(view, 0.3), reference.scale_durations(x, 0.3), framework
        )


@pytest.mark.parametrize(
    "op",
    [
        lambda module, x, d: module.scale_durations(d, 1.3, rounding="cumulative"),
        lambda module, x, d: module.alignment(d, max_len=5),
        lambda module, x, d: module.pool_by_duration(x, d),
        lambda module, x, d: module.gaussian_expand(x, d, max_len=5),
    ],
)
def test_composes_with_jit_and_vmap(op):
    x = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("f4")
    got = jax.jit(jax.vmap(lambda x, d: op(xops, x, d)))(x, DURATIONS)
    assert_close(got, op(reference, x, DURATIONS))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, d: xops.scale_durations(d, 1.3),
        lambda x, d: xops.alignment(d),
        lambda x, d: xops.pool_by_duration(np.ones((16, d.sum(1).max())), d),
        lambda x, d: xops.gaussian_expand(x, d),
        lambda x, d: xops.expand(x.transpose(0, 2, 1), d, axis=-1),
    ],
    ids=["scale", "alignment", "pool", "gaussian", "channels first"],
)
def test_ragged_batches_share_a_few_programs(op):
    rng = np.random.default_rng(0)
    xops.clear_cache()
    with compiles() as seen:
        for tokens in rng.integers(50, 101, 60):
            op(np.ones((16, tokens, 2), "f4"), rng.integers(0, 12, (16, tokens)))
    assert 0 < len(seen) <= 8


@pytest.mark.parametrize("durations", [[0.1, 2.7, 0.2], [0.1] * 30])
def test_gaussian_length_is_not_tipped_by_float64(path, durations):
    assert_close(xops.gaussian_expand(np.ones(len(durations)), durations), np.ones(3))


@pytest.mark.parametrize(
    ("call", "value", "words"),
    [
        (lambda x, v: xops.expand(x, [1, 0], pad_value=v), np.int32(300), "pad_value is 300"),
        (
            lambda x, v: xops.pool_by_duration(x, [2], reduce="sum", ignore=v),
            np.float32(0.5),
            "ignore is 0.5",
        ),
        (lambda x, v: xops.gaussian_expand(x, [1, 1], delta=v), np.float32(-1), "delta is -1"),
        (lambda x, v: xops.filter_logits(x, top_p=v), np.float32(2), "top_p is 2"),
    ],
)
def test_a_bad_option_that_comes_as_a_tensor(framework, path, call, value, words):
    x = np.ones(2, "u1" if words.startswith(("pad", "ignore")) else "f4")
    with pytest.raises(ValueError, match=words):
        call(tensor(framework, x), tensor(framework, value))


def test_a_flag_that_comes_as_a_tensor(framework, path):
    x, no = tensor(framework, np.ones(2, "f4")), tensor(framework, False)
    assert values(xops.expand(x, [-1, 1], max_len=2, check=no)).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "i2"])
def test_sums_of_narrow_integers_do_not_wrap(framework, path, dtype):
    most = 1 if dtype == "?" else np.iinfo(dtype).max
    frames, expected = np.full((2, 301), most, dtype), [[300 * most, most], [0, 2 * most]]
    options = {"durations": [[300, 1], [0, 2]], "reduce": "sum"}
    assert_indices(xops.pool_by_duration(tensor(framework, frames), **options), expected, framework)
    assert_indices(jax.jit(lambda x: xops.pool_by_duration(x, **options))(frames), expected, "jax")
    assert_indices(reference.pool_by_duration(frames, **options), expected, "numpy")


def test_the_minimum_keeps_a_cumulative_total(path):
    options = {"rounding": "cumulative", "min_duration": 1}
    assert xops.scale_durations([0.05, 0.003, 0.047], 100, **options).tolist() == [5, 1, 4]
    rng = np.random.default_rng(0)
    durations = (rng.exponential(3, (200, 9)) * (rng.random((200, 9)) < 0.8)).astype("f4")
    totals = xops.scale_durations(durations, rounding="cumulative").sum(1)
    for minimum in (1, 3, 2**30):
        options["min_duration"] = minimum
        found, least = xops.scale_durations(durations, **options), minimum * (durations > 0)
        assert_same(found, reference.scale_durations(durations, **options))
        assert (found >= least).all() and not found[durations == 0].any()
        assert_same(found.sum(1), np.maximum(totals, least.sum(1)))


def test_vits_durations_are_told_to_drop_their_axis():
    with pytest.raises(ValueError, match=r"Drop the axis of length 1 from durations\.$"):
        xops.expand(np.ones((2, 4, 3)), np.ones((2, 1, 3), int), axis=-1)
