import pytest
from graph_cases import CASES, DURATIONS, X
from harness import native
from harness.native import tensor, values
from support import assert_close, run_code, slow

import xops

paddle = native.load("paddle")
MODES = pytest.mark.parametrize("full_graph", [False, True])


def outcome(fn, durations):
    x = paddle.to_tensor(X, stop_gradient=False)
    results = fn(x, paddle.to_tensor(durations))
    sum((r * r).sum() for r in results if not r.stop_gradient).backward()
    return [*results, x.grad]


@MODES
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_to_static(case, full_graph):
    static = paddle.jit.to_static(case, full_graph=full_graph, backend=None)
    # Many runs, since Paddle's threads could deadlock on one in a few.
    for d in DURATIONS * 5:
        for got, expected in zip(outcome(static, d), outcome(case, d), strict=True):
            assert got.dtype == expected.dtype
            assert_close(got, values(expected))


@MODES
def test_a_parameter_as_the_data(full_graph):
    class Table(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.rows = self.create_parameter([3, 2])

        def forward(self, d):
            return xops.expand(self.rows, d) * 2

    layer = Table()
    paddle.jit.to_static(layer, full_graph=full_graph, backend=None)(
        paddle.to_tensor([2, 0, 1])
    ).sum().backward()
    assert layer.rows.grad.tolist() == [[4, 4], [0, 0], [2, 2]]


@MODES
def test_a_static_sampler_draws_afresh(full_graph):
    def sample(x):
        return xops.categorical(logits=x)

    static, logits = (
        paddle.jit.to_static(sample, full_graph=full_graph, backend=None),
        paddle.zeros([8, 1000]),
    )
    assert static(logits).tolist() != static(logits).tolist()


@pytest.mark.parametrize("full_graph", [slow(False), True])
def test_to_static_as_the_first_call_of_a_process(full_graph, tmp_path):
    script = tmp_path / "first.py"
    script.write_text(
        "import paddle, xops\n"
        f"@paddle.jit.to_static(full_graph={full_graph})\n"
        "def model(x, d):\n"
        "    return xops.expand(x * 2, d) + 1\n"
        "x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)\n"
        "model(x, paddle.to_tensor([3, 1])).sum().backward()\n"
        "assert x.grad.tolist() == [6, 2]\n"
    )
    run_code(f"import runpy; runpy.run_path({str(script)!r})")


def test_a_second_derivative():
    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    cubes = (xops.expand(x, [2, 1]) ** 3).sum()
    (first,) = paddle.grad(cubes, x, create_graph=True)
    assert paddle.grad(first.sum(), x)[0].tolist() == [12, 12]
    (first,) = paddle.grad(
        xops.interop.wrap(lambda x: x**2)(x).square().sum(), x, create_graph=True
    )
    assert paddle.grad(first.sum(), x)[0].tolist() == [12, 48]


def test_a_strided_input_keeps_its_layout(path):
    view = tensor("paddle", X)[:, ::2]
    xops.select(view, 0, 0)
    assert not view.is_contiguous()


def test_uint16_is_refused_since_paddle_would_read_it_as_bfloat16():
    with pytest.raises(TypeError, match="uint16"):
        xops.interop.to(X.astype("u2"), "paddle")


def test_a_backward_pass_that_leaves_results_unused():
    x = paddle.ones([2])
    x.stop_gradient = False
    frames = xops.expand(x, [2, 1], return_lengths=True)[0]
    tenfold = xops.interop.wrap(lambda x: (x * 5, x * 10))(x)[1]
    assert paddle.grad(frames.sum() + tenfold.sum(), x)[0].tolist() == [12, 11]
