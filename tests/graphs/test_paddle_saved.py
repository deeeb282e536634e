import numpy as np
import pytest
from harness import native
from saved_cases import BAD, GOOD, INPUTS, assert_right, model, open_shape, run_without_xops
from support import assert_close, run

import xops

paddle = native.load("paddle")


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gain = self.create_parameter([], default_initializer=paddle.nn.initializer.Constant(1))

    def forward(self, x, channels_first, durations, predicted, pitch, mask, pace):
        # As in a real model, the ops' inputs are results of oneDNN, and serve more than once.
        x, predicted, pitch = x * self.gain, predicted * self.gain, pitch * self.gain
        return model(xops, x, channels_first, durations, predicted, pitch, mask, pace)


def test_a_saved_layer_runs_at_other_sizes_without_xops_and_still_checks(tmp_path):
    specs = [paddle.static.InputSpec(open_shape(name), INPUTS[name][0], name) for name in INPUTS]
    paddle.jit.save(Model(), str(tmp_path / "model"), specs)
    targets, said = run_without_xops(tmp_path, "paddle_layer", "paddle_predictor")
    for results in targets.values():
        for case in GOOD:
            assert_right(results[case], case)
        for case in BAD:
            assert results[case].startswith("ValueError") and "Assert" in results[case]
    assert "durations must be whole numbers, and not negative" in said


def predicted(fn, arrays, folder, open_axes):
    path = str(folder / "model")
    shapes = [[None] * open_axes + list(a.shape[open_axes:]) for a in arrays]
    paddle.jit.save(fn, path, list(map(paddle.static.InputSpec, shapes, [a.dtype for a in arrays])))
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    results = paddle.inference.create_predictor(config).run(list(map(paddle.to_tensor, arrays)))
    return [y.numpy() for y in results]


@pytest.mark.parametrize("open_axes", [0, 1])
def test_the_predictor_at_fixed_lengths_where_it_works_in_place(tmp_path, open_axes):
    assert_right(predicted(Model(), GOOD["larger"].values(), tmp_path, open_axes), "larger")


@pytest.mark.parametrize("open_axes", [0, 1, 2])
def test_the_predictor_keeps_what_follows_any_result(tmp_path, open_axes):
    """It drops the `* 3` of `(a + b) * 3` in any dtype but float32, so no form may end in a sum."""

    def tripled(m, d, whole, wide):
        results = [m.scale_durations(d, rounding=rounding) for rounding in ("cumulative", "ceil")]
        for x in (whole, wide):
            results += [*m.expand(x, whole, return_lengths=True), m.select(x, 1, 0)]
            results += [m.pool_by_duration(x, whole, reduce="sum"), m.as_strided(x, [2], [1])]
        results += [m.pool_by_duration(wide, whole), m.alignment(whole, dtype="float64")]
        results += m.gaussian_expand(wide, d, return_lengths=True)
        return [y * 3 for y in results]

    def saved(d, whole, wide):
        return tripled(xops, d, whole, wide)

    arrays = [np.array([[1, 2, 3]], dtype) for dtype in ("f4", "i8", "f8")]
    found = predicted(saved, arrays, tmp_path, open_axes)
    for got, expected in zip(found, tripled(xops.reference, *arrays), strict=True):
        assert_close(got, expected)


def test_a_predictor_can_be_made_after_a_python_operator(tmp_path):
    (tmp_path / "both.py").write_text(
        """
import paddle, xops

def greedy(x):
    return xops.categorical(logits=x, temperature=0, seed=0)

def doubled(x):
    return xops.expand(x, 2)

x, path = paddle.to_tensor([1.0, 5.0]), __file__.removesuffix(".py")
assert paddle.jit.to_static(greedy, full_graph=True, backend=None)(x).item() == 1
paddle.jit.save(doubled, path, [paddle.static.InputSpec([2], "float32")])
config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
print(paddle.inference.create_predictor(config).run([x])[0].tolist())
"""
    )
    assert "[1.0, 1.0, 5.0, 5.0]" in run(tmp_path / "both.py")


def test_mixed_precision_leaves_the_durations_alone():
    def scaled(d):
        return xops.scale_durations(d, 1.001)

    static = paddle.jit.to_static(scaled, full_graph=True, backend=None)
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        assert static(paddle.to_tensor([1001.0])).tolist() == [1002]


_double = xops.interop.wrap(lambda x: 2 * x)


def sampled(x):
    return xops.categorical(logits=x, seed=0)


def wrapped(x):
    return _double(x)


@pytest.mark.parametrize("fn", [sampled, wrapped])
def test_what_cannot_be_saved_says_why(fn, tmp_path):
    with pytest.raises(NotImplementedError, match=r"no form in standard Paddle.*Keep it outside"):
        paddle.jit.save(fn, str(tmp_path / "model"), [paddle.static.InputSpec([2, 3], "float32")])
