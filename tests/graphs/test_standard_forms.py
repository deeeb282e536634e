"""The standard forms in the graphs of Paddle and TensorFlow, against the kernels of eager calls."""

import gc

import numpy as np
import pytest
from harness import native
from harness.native import BFLOAT16, tensor, values
from hypothesis import example, given, settings
from strategies import slicings
from support import assert_close, assert_same

import xops
from xops import reference

pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.needs(n)) for n in ("paddle", "tensorflow")]
)
DURATIONS = np.array([[2, 0, 1], [1, 1, 0]])


def graph(name, fn, arrays):
    """`fn` of two tensors, with every size open."""
    module = native.load(name)
    if name == "tensorflow":
        specs = [module.TensorSpec([None] * a.ndim, a.dtype) for a in arrays]
        return module.function(fn, input_signature=specs, autograph=False)

    gc.collect()  # A dropped graph's garbage can crash the next one: see docs/interop.md.
    unread = module.jit.not_to_static(fn)

    def forward(x, d):
        return unread(x, d)

    specs = [module.static.InputSpec([None] * a.ndim, a.dtype.name) for a in arrays]
    return module.jit.to_static(forward, input_spec=specs, full_graph=True, backend=None)


def results(name, fn, *arrays):
    return graph(name, fn, arrays)(*(tensor(name, a) for a in arrays))


def gradients(name, fn, arrays, wanted):
    """Of the sum of each result times a fixed cotangent."""

    def flat(*varied):
        module, ys = native.load(name), fn(*varied, *inputs[wanted:])
        return module.concat([module.reshape(y, [-1]) for y in ys], 0)

    inputs = [tensor(name, a) for a in arrays]
    like = values(flat(*inputs[:wanted]))
    cotangent = tensor(name, np.cos(np.arange(like.size)).astype(like.dtype))
    return [values(g) for g in native.pull_back(name, flat, inputs[:wanted], cotangent)]


def data(shape, dtype="f4"):
    return np.random.default_rng(0).uniform(0, 50, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "c8"])
def test_data_of_any_dtype_moves_exactly(name, dtype):
    def moves(m, x, d):
        backwards = m.strided_slice(x, [1], [None], [0], [-1])
        return [m.expand(x, d, pad_value=1), backwards, m.select(x, 2, -1)]

    x = data((2, 3, 4), dtype) > 25 if dtype == "?" else data((2, 3, 4), dtype)
    found = results(name, lambda x, d: moves(xops, x, d), x, DURATIONS)
    for got, expected in zip(found, moves(reference, x, DURATIONS), strict=True):
        assert_same(got, expected)


def test_64_bits_are_kept(name):
    def wide(m, x, d):
        return [m.expand(x, d, pad_value=2**62 + 1), m.pool_by_duration(x, d, reduce="sum")]

    x = 2**60 + np.arange(6).reshape(2, 3)
    found = results(name, lambda x, d: wide(xops, x, d), x, DURATIONS)
    for got, expected in zip(found, wide(reference, x, DURATIONS), strict=True):
        assert_same(got, expected)


def test_gradients_are_the_kernels(name):
    def ops(x, d):
        whole = xops.scale_durations(d, 9)
        frames = xops.expand(x, whole, axis=-1, pad_value=x[0, 0, 0])
        return [
            frames,
            xops.pool_by_duration(frames, whole[:, ::-1], axis=-1, ignore=7),
            xops.gaussian_expand(x, d, axis=-1, delta=d[0, 0]),
            xops.as_strided(x, (3, 4), (2, 1), 1),
        ]

    x, d = data((2, 4, 3)) / 50, np.array([[0.5, 0, 2.25], [3, 1.5, 0]], "f4")
    x[1, 2] = 7
    found = gradients(name, graph(name, ops, (x, d)), (x, d), 2)
    for got, expected in zip(found, gradients(name, ops, (x, d), 2), strict=True):
        assert_close(got, expected, 1e-4)


def test_a_half_precision_gradient_adds_up_in_float32(name):
    """In bfloat16, a sum of ones stops at 256."""
    x, d = np.ones(2, BFLOAT16), np.array([1024, 3])
    fn, counts = graph(name, lambda x, d: xops.expand(x, d), (x, d)), tensor(name, d)
    ones = tensor(name, np.ones(1027, BFLOAT16))
    (found,) = native.pull_back(name, lambda x: fn(x, counts), [tensor(name, x)], ones)
    assert_same(found, d.astype(BFLOAT16))


@pytest.mark.parametrize(("shape", "batch"), [((2, 0, 4), 1), ((3,), 0), ((2, 1, 3, 2, 2), 2)])
def test_any_number_of_axes_and_no_tokens(name, shape, batch):
    def ops(m, x, d):
        pooled = m.pool_by_duration(x, d)
        return [m.expand(x, d), m.alignment(d, max_len=4), pooled, m.gaussian_expand(x, d)]

    x, d = data(shape), data(shape[: batch + 1], int) % 4
    found = results(name, lambda x, d: ops(xops, x, d), x, d)
    for got, expected in zip(found, ops(reference, x, d), strict=True):
        assert_close(got, expected)


def test_unchecked_values_act_as_in_a_kernel(name):
    def ops(x, d):
        return [
            xops.expand(x, d, max_len=5, pad_value=np.nan, check=False),
            xops.scale_durations(d, min_duration=1, check=False),
            xops.scale_durations(d, rounding="cumulative", check=False),
            xops.gaussian_expand(x, d, max_len=5, check=False),
        ]

    x, d = data((2, 3)), np.array([[np.nan, -1, 2.7], [-np.inf, 0.5, np.inf]], "f4")
    for got, expected in zip(results(name, ops, x, d), ops(x, d), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize(
    ("op", "durations", "words"),
    [
        (lambda x, d: xops.expand(x, d), [[1.5, 1]], "whole numbers"),
        (lambda x, d: xops.alignment(d), [[2**62, 1]], "too many to index"),
        (lambda x, d: xops.expand(x, d, check=False), [[1], [1]], "same batch axes and tokens"),
        (lambda x, d: xops.gaussian_expand(x, d, max_len=2), [[np.inf, 1]], "finite"),
        (lambda x, d: xops.select(x, 1, d), 2, "out of range"),
    ],
)
def test_a_graph_still_checks(name, op, durations, words, capfd):
    error = ValueError if name == "paddle" else native.load(name).errors.InvalidArgumentError
    with pytest.raises(error) as raised:
        results(name, op, data((1, 2)), np.array(durations))
    # Paddle's assertion has no message, so the graph prints it.
    assert words in str(raised.value) + capfd.readouterr().out


@settings(max_examples=12)
@given(slicings(open_ends=False))
@example(((5,), [0], [-6], [-7], [-1]))
@example(((5, 4), [0, 1], [-1, 2], [-4, -1], [-2, -1]))
def test_slices_by_numbers_and_by_tensors_are_pythons(name, case):
    shape, axes, *bounds = case

    def both(x, given):
        listed = [[given[i, j] for j in range(len(axes))] for i in range(3)]
        return [xops.strided_slice(x, axes, *entries) for entries in (bounds, listed)]

    x = data(shape)
    for got in results(name, both, x, np.array(bounds)):
        assert_same(got, reference.strided_slice(x, axes, *bounds))
