"""Ragged batches share programs on every path, and come out right whatever bucket they fall in."""

import jax
import numpy as np
import pytest
from harness import native
from harness.machine import compiles
from harness.native import BFLOAT16
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_same,
    gradients,
    layouts,
    numeric_gradient,
    spy_on_programs,
    tensor,
)

import xops
from interop._adapters import numpy as numpy_adapter
from interop._launch.program import DeviceProgram
from interop._memory import aligned_empty
from interop._op import Route
from xops import _buckets, reference
from xops._durations.expand import EXPAND, ExpandArgs


def ragged(count, channels=64):
    rng = np.random.default_rng(0)
    for _ in range(count):
        d = rng.integers(0, 12, (rng.integers(12, 17), rng.integers(20, 201)))
        yield rng.integers(-9, 9, (*d.shape, channels)).astype("f4"), d


def there_and_back(name, x, d):
    frames = xops.expand(tensor(name, x), tensor(name, d))
    assert_same(native.values(frames)[3, : d[3].sum()], x[3].repeat(d[3], 0))
    (back,) = native.pull_back(
        name, lambda x: xops.expand(x, tensor(name, d)), [tensor(name, x)], frames
    )
    assert_close(back, x * d[..., None], 0)


def channels_first(name, x, d):
    frames = xops.expand(tensor(name, x.mT), tensor(name, d), axis=-1)
    assert_same(native.values(frames)[-1, :, : d[-1].sum()], x[-1].T.repeat(d[-1], 1))


def pooling(name, x, d):
    frames = np.zeros((len(d), d.sum(1).max(), x.shape[2]), "f4")
    frames[-1, : d[-1].sum()] = x[-1].repeat(d[-1], 0)
    means = xops.pool_by_duration(tensor(name, frames), tensor(name, d))
    assert_close(native.values(means)[-1], x[-1] * (d[-1, :, None] > 0), 1e-6)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("job", [there_and_back, channels_first, pooling])
def test_ragged_batches_on_the_device_path(device_path, job):
    for x, d in ragged(4):
        job("torch", x, d)


@pytest.mark.host_only
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("route", [Route.HOST, Route.DEVICE], ids=str)
def test_300_ragged_batches_share_programs(route, axis):
    """Counts the programs that the plans name, since to compile them all takes a minute."""
    forward, backward, memory = set(), set(), aligned_empty((1 << 22,), np.dtype("f4"))

    def data(length, like):
        shape = (len(like), length, 64) if axis == 1 else (len(like), 64, length)
        array = memory[: np.prod(shape)].reshape(shape)
        return array if route is Route.HOST else numpy_adapter.buffer(array)

    def key(call):
        return (call.kernel, call.static, *[a is not None and a.shape for a in call.arrays])

    for _, d in ragged(300, 1):
        args = ExpandArgs(data(d.shape[1], d), d, None, axis, 0, False, True)
        forward.add(key(EXPAND.plan(args, route)))
        backward.add(key(EXPAND.vjp(args, ["encodings"], [data(int(d.sum(1).max()), d)], route)))
    assert len(forward) <= 24 and len(backward) <= 24, (len(forward), len(backward))


def test_eager_jax_gradients_of_ragged_batches_share_programs(path):
    x, rng = tensor("jax", np.ones((8, 40, 16), "f4")), np.random.default_rng(0)
    batches = [np.minimum(rng.integers(4, 9, (8, 40)), 8).astype("i4") for _ in range(10)]
    for i, d in enumerate(batches):
        d[0] = 7
        d[0, :i] = 8
    cotangents = [tensor("jax", np.ones((8, d.sum(1).max(), 16), "f4")) for d in batches]
    assert len({c.shape for c in cotangents}) == 10
    xops.clear_cache()
    with compiles() as seen:
        for d, cotangent in zip(batches, cotangents, strict=True):
            (got,) = jax.vjp(lambda x, d=d: xops.expand(x, d), x)[1](cotangent)
            assert_close(got, np.ones(x.shape) * d[..., None], 0)
    assert len(seen) == 2


def with_gradient(fn):
    def job(name, x, d):
        given, durations = tensor(name, x), tensor(name, d)
        result = fn(given, durations)
        if name != "numpy":
            native.pull_back(name, lambda x: fn(x, durations), [given], result)

    return job


FAMILY = {
    "expand": with_gradient(xops.expand),
    "unchecked": with_gradient(lambda x, d: xops.expand(x, d, max_len=3 * d.shape[1], check=False)),
    "pool": with_gradient(lambda x, d: xops.pool_by_duration(x, d, ignore=0)),
    "gaussian": with_gradient(lambda x, d: xops.gaussian_expand(x, d)),
    "(B, C, T)": lambda name, x, d: with_gradient(lambda x, d: xops.expand(x, d, axis=-1))(
        name, x.mT, d
    ),
    "(B, C, L)": lambda name, x, d: with_gradient(
        lambda x, d: xops.pool_by_duration(x, d, axis=-1)
    )(name, x.mT, d),
    "alignment": lambda name, x, d: xops.alignment(tensor(name, d)),
    "scale": lambda name, x, d: xops.scale_durations(tensor(name, d), 1.3),
    "cumulative": lambda name, x, d: xops.scale_durations(
        tensor(name, d), tensor(name, x[:, 0, 0] ** 2), rounding="cumulative"
    ),
}


@pytest.mark.parametrize("op", FAMILY)
def test_new_shapes_in_one_bucket_compile_nothing(frameworks, path, op):
    def batch(tokens):
        d = np.full((7, tokens), 3, "i4")
        return np.ones((7, tokens, 16), "f4"), d

    for name in frameworks:
        if name == "numpy" and path != "cpu":
            continue  # Its arrays' addresses fall anywhere in a line, which takes further programs.
        FAMILY[op](name, *batch(100))
        with compiles() as seen:
            for tokens in (101, 103, 104) if op == "alignment" else (101, 104, 107):
                FAMILY[op](name, *batch(tokens))
        assert not seen, name


@settings(max_examples=10)
@given(st.integers(0, 2**32))
def test_random_batches_there_and_back(frameworks, path, seed):
    rng = np.random.default_rng(seed)
    batch, tokens = tuple(rng.integers(1, 4, rng.integers(3))), int(rng.integers(1, 30))
    before, after = (tuple(rng.choice([1, 3, 16], rng.integers(2))) for _ in range(2))
    axis, name = len(batch + before), str(rng.choice(frameworks))
    x = rng.integers(-3, 4, (*batch, *before, tokens, *after)).astype(rng.choice(["f4", "f2"]))
    d = rng.integers(0, rng.choice([2, 6, 40]), (*batch, tokens))
    options = {"axis": axis, "max_len": int(rng.integers(1, 99)), "check": bool(seed % 2)}
    frames, durations = reference.expand(x, d, pad_value=7, **options), tensor(name, d)
    assert_same(xops.expand(tensor(name, x), durations, pad_value=7, **options), frames)
    del options["max_len"]
    options |= {"reduce": str(rng.choice(["mean", "sum"])), "ignore": rng.choice([None, 0])}
    pooled = xops.pool_by_duration(tensor(name, frames), durations, **options)
    assert_close(pooled, reference.pool_by_duration(frames, d, **options), 1e-6)


@pytest.mark.parametrize(("batch", "axis"), [((), 0), ((5,), 1), ((2, 3), 2), ((5,), 2)])
def test_a_gaussian_result_is_cropped_from_its_bucket(frameworks, path, batch, axis):
    rng = np.random.default_rng(0)
    x, durations = rng.normal(size=(*batch, 9, 2, 3)), rng.random((*batch, 9)) * 8
    x = np.moveaxis(x, len(batch), axis)
    for max_len in (None, 7):
        options = {"axis": axis, "max_len": max_len, "mask": rng.random((*batch, 9)) < 0.8}
        options["return_lengths"] = True
        got = xops.gaussian_expand(tensor(frameworks[-1], x), durations, **options)
        expected = reference.gaussian_expand(x, durations, **options)
        for ours, theirs in zip(got, expected, strict=True):
            assert_close(ours, theirs, 1e-9)


@pytest.mark.parametrize("dtype", ["f4", BFLOAT16], ids=str)
def test_every_layout_of_frames_and_durations(mutable, path, dtype):
    frames = np.arange(105).reshape(3, 7, 5).astype(dtype)
    d = np.arange(105).reshape(3, 7, 5) % 3
    for data, durations in zip(*(layouts(mutable, a).values() for a in (frames, d)), strict=False):
        got = xops.pool_by_duration(data, durations, reduce="sum", check=False)
        assert_close(got, reference.pool_by_duration(frames, d, reduce="sum"), 0)


def test_the_gradient_of_a_pad_value_beside_that_of_the_encodings(differentiable, path):
    x, d = np.ones((3, 2, 5), "f4"), np.arange(15).reshape(3, 5) % 3
    cotangent = np.random.default_rng(0).integers(-9, 9, (3, 2, 5)).astype("f4")

    def padded(module, x, pad):
        return module.expand(x, d, axis=-1, max_len=5, pad_value=pad)

    got = gradients(differentiable, lambda *a: padded(xops, *a), [x, np.float32(2)], cotangent)
    assert_close(got[0], numeric_gradient(lambda x: padded(reference, x, 2), x, cotangent))
    assert_close(got[1], (padded(reference, x * 0, 1) * cotangent).sum(), 0)


@pytest.mark.host_only
def test_no_large_bucket_is_an_eighth_over():
    for rows in np.geomspace(2**14, 2**28, 999).astype(int).tolist():
        assert rows <= _buckets.result_bucket(rows, 1024, _buckets.OCTAVES, 64) <= 1.125 * rows


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("op", "most"),
    [
        (lambda x, d: xops.expand(x, d, max_len=513), 1.3),
        (lambda x, d: xops.expand(x.mT, d, max_len=513, axis=-1), 1.3),
        (lambda x, d: xops.alignment(d, max_len=2049), 1.3),
        # Its padded result is cropped by a copy.
        (lambda x, d: xops.gaussian_expand(x, d, max_len=513), 2.2),
        (lambda x, d: xops.gaussian_expand(x.mT, d, max_len=513, axis=-1), 2.2),
        (lambda x, d: xops.pool_by_duration(x, jax.numpy.ones((33, 513), "i4")), 1.3),
    ],
    ids=["expand", "(B, C, T)", "alignment", "gaussian", "gaussian (B, C, T)", "pool"],
)
def test_peak_memory_against_the_exact_program(device_path, monkeypatch, op, most):
    def peak(compiled):
        memory = compiled.memory_analysis()
        return memory.output_size_in_bytes + memory.temp_size_in_bytes

    # As NumPy's own arrays mostly are, this one is not aligned.
    x = aligned_empty((33 * 65 * 256 + 4,), np.dtype("f4"))[4:].reshape(33, 65, 256)
    x[...], d = 1, np.full((33, 65), 7, "i4")
    # The CPU's compiler is the one that is asked, so it gets the CPU's branches.
    monkeypatch.delattr(DeviceProgram, "_settings")
    launched = spy_on_programs(monkeypatch)
    assert op(x, d).nbytes >= 16 << 20
    assert peak(launched[0].executable) <= most * peak(jax.jit(op).lower(x, d).compile())
