"""The duration ops on large or awkward batches."""

import jax.numpy as jnp
import numpy as np
import pytest
from harness.native import BFLOAT16
from support import assert_close, assert_same, gradients, random_bits

import xops
from interop import _cpu
from interop._memory import aligned_empty
from interop._op import Call
from xops import reference


def shifted(x, by):
    """`x`, starting `by` elements after an aligned address."""
    moved = aligned_empty((x.size + by,), x.dtype)[by:].reshape(x.shape)
    moved[...] = x
    return moved


def ragged(rng, longest, shape):
    return rng.integers(0, longest + 1, shape) * (rng.random(shape) < 0.7)


@pytest.mark.parametrize(
    ("dtype", "lead", "axis", "ignore"),
    [("f4", 0, 1, None), ("f8", 3, 2, None), (BFLOAT16, 8, 1, 0), ("i2", 1, 2, 0)],
    ids=str,
)
def test_pooling_adds_up_every_frame_once(path, dtype, lead, axis, ignore):
    rng = np.random.default_rng(0)
    options = {"axis": axis, "ignore": ignore, "reduce": "sum" if dtype == "i2" else "mean"}
    for longest in (1, 2, 40, 300) * 4:
        # From views that nearly coincide to views that barely meet.
        length = int(rng.integers(171, 341))
        shape = (3, length, 32) if axis == 1 else (3, 32, length)
        frames = shifted(rng.integers(-9, 10, shape).astype(dtype), lead)
        durations = ragged(rng, longest, (3, 20))
        durations[:, 0] += longest // 40 * 99
        expected = reference.pool_by_duration(frames, durations, **options)
        got = xops.pool_by_duration(frames, durations, **options)
        assert got.dtype == expected.dtype
        assert_close(got, expected, 1e-6)


def test_pooling_reads_any_layout():
    rng = np.random.default_rng(0)
    whole, durations = rng.integers(-9, 10, (3, 250, 64)).astype("f4"), ragged(rng, 40, (3, 20))
    for frames in (whole[..., 5:37], whole[..., ::2], whole[:, ::-1, :32], whole[:1, :, :32]):
        frames = np.broadcast_to(frames, (3, 250, 32))
        expected = reference.pool_by_duration(frames, durations)
        assert_close(xops.pool_by_duration(frames, durations), expected, 1e-6)
        assert_close(xops.pool_by_duration(frames.mT, durations, axis=-1), expected.mT, 1e-6)


def test_pooling_keeps_nan_and_inf_to_their_own_tokens():
    frames = np.tile([np.nan, 1, 2, np.inf, 4, np.nan], (16, 1))
    durations, expected = [0, 1, 0, 2, 1, 1], np.tile([0, np.nan, 0, 1.5, np.inf, 4], (16, 1))
    np.testing.assert_array_equal(xops.pool_by_duration(frames.T, durations), expected.T)
    np.testing.assert_array_equal(xops.pool_by_duration(frames, durations, axis=-1), expected)


def test_a_frame_on_the_seam_of_views_that_barely_meet(path):
    frames = shifted(np.arange(1365 * 24.0).reshape(1365, 24), 1)
    for first in (0, 681, 682, 683, 1364):
        durations = [first, 1, 1364]
        expected = reference.pool_by_duration(frames, durations, reduce="sum")
        assert_close(xops.pool_by_duration(frames, durations, reduce="sum"), expected, 0)


def test_a_large_batch_goes_there_and_back(frameworks):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 10, (8, 60, 1024)).astype("f4")
    durations = rng.integers(0, 30, (8, 60))
    frames = xops.expand(x, durations)
    assert_same(frames, reference.expand(x, durations))
    totals = reference.pool_by_duration(frames, durations, reduce="sum")
    assert_same(xops.pool_by_duration(shifted(frames, 4), durations, reduce="sum"), totals)
    for name in set(frameworks) - {"numpy"}:
        (got,) = gradients(name, lambda x: xops.expand(x, durations), [x], frames)
        assert_close(got, totals, 0)
        (got,) = gradients(name, lambda x: xops.expand(x, durations, axis=-1), [x.mT], frames.mT)
        assert_close(got, totals.mT, 0)


@pytest.mark.parametrize("shape", [(3, 70, 5), (2, 2, 40), (1, 9, 1), (2, 3, 4, 6)], ids=str)
@pytest.mark.parametrize("max_len", [None, 1, 50])
def test_channels_first_with_more_or_fewer_channels_than_frames(path, shape, max_len):
    rng = np.random.default_rng(0)
    x = random_bits(rng, shape, np.dtype("f2"))
    durations = rng.integers(1, 4, (shape[0], shape[-1]))
    options = {"axis": -1, "max_len": max_len, "pad_value": 7}
    assert_same(xops.expand(x, durations, **options), reference.expand(x, durations, **options))


@pytest.mark.parametrize("tokens", [1, 3, 16, 31, 33, 64, 127, 128, 300])
def test_alignments_of_any_width(path, tokens):
    durations = np.random.default_rng(tokens).integers(0, 3, (2, tokens))
    durations[0, -1] = 2
    assert_same(xops.alignment(durations), reference.alignment(durations))


def test_a_frame_count_on_the_edge_of_its_bucket(path):
    for frames in range(253, 258):
        assert_same(xops.alignment([frames - 1, 1]), reference.alignment([frames - 1, 1]))


def test_a_zero_pad_under_a_trace_keeps_nan_out_of_the_gradient():
    cotangent = np.array([1, 2, 4, np.nan], "f4")
    x = np.ones(2, "f4")
    (got,) = gradients(
        "jax", lambda x: xops.expand(x, jnp.array([2, 1]), max_len=4), [x], cotangent
    )
    assert_close(got, np.array([3, 4]), 0)


@pytest.mark.host_only
def test_a_compile_option_that_xla_has_dropped_is_left_out(monkeypatch):
    monkeypatch.setattr(_cpu, "_OPTIONS", {"xla_cpu_no_such_option": 1})
    (result,) = _cpu.run_on_cpu(Call(lambda x: (x + 1,), (np.arange(3),)))
    assert result.tolist() == [1, 2, 3]
