import numpy as np
import pytest
from harness import native
from saved_cases import BAD, GOOD, INPUTS, assert_right, model, open_shape, run_without_xops
from support import run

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


def test_the_predictor_keeps_what_follows_an_integer_result(tmp_path):
    """It drops the `* 3` of an int64 `(a + b) * 3`, so no form may end in such a sum."""

    def tripled(d):
        whole = xops.scale_durations(d, rounding="cumulative")
        return whole * 3, xops.expand(d, whole, return_lengths=True)[1] * 3

    results = predicted(tripled, [np.array([[1, 2]], "f4")], tmp_path, open_axes=2)
    assert [y.tolist() for y in results] == [[[3, 6]], [9]]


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
