"""Cases of `expand` in a saved model: in onnxruntime, and in Paddle's predictor. On the CPU."""

import functools
import io
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from harness import native

import xops
from benchmarks.cases import Case, Entry, Settings, Target, equals, label
from benchmarks.expand import LARGE, SMALL, inputs
from benchmarks.expand_peers import LOOP, Regulator

ADDING = "scatter-add + gather"
MASK = "mask + matmul"


def _by_adding(x: Any, d: Any) -> Any:
    """The shortest form in ONNX, which TensorRT refuses."""
    torch, ends = native.load("torch"), d.cumsum(1)
    length = torch.arange(d.sum(1).max()).shape[0]
    marks = ends.new_zeros(ends.shape[0], length + 1).scatter_add(1, ends, torch.ones_like(ends))
    rows = torch.cat([x, torch.zeros_like(x[:, :1])], 1)
    firsts = torch.arange(x.shape[0])[:, None] * rows.shape[1]
    return rows.flatten(0, 1)[marks.cumsum(1)[:, :-1] + firsts]


def _by_loop(x: Any, d: Any) -> Any:
    paddle = native.load("paddle")
    batch, tokens = paddle.shape(d)[0], paddle.shape(d)[1]
    matrix = paddle.zeros([batch, d.sum(1).max(), tokens], x.dtype)
    for row in range(batch):
        start = paddle.zeros([], "int64")
        for token in range(tokens):
            end = start + d[row, token]
            matrix[row, start:end, token] = 1
            start = end
    return paddle.matmul(matrix, x)


def _by_mask(x: Any, d: Any) -> Any:
    paddle, ends = native.load("paddle"), d.cumsum(1).unsqueeze(1)
    frames = paddle.arange(d.sum(1).max()).unsqueeze(1)
    return paddle.matmul(((frames < ends) & (frames >= ends - d.unsqueeze(1))).astype(x.dtype), x)


def _by_xops(x: Any, d: Any) -> Any:
    return xops.expand(x, d)


def _in_onnxruntime(fn: Regulator, x: np.ndarray, d: np.ndarray) -> Callable[[], Any]:
    import onnxruntime

    torch, file, axes = native.load("torch"), io.BytesIO(), {0: "batch", 1: "tokens"}

    class Model(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, x: Any, d: Any) -> Any:
            return fn(x, d)

    example = torch.tensor(x), torch.tensor(d)
    torch.onnx.export(Model().eval(), example, dynamic_shapes=(axes, axes), verbose=False).save(
        file
    )
    options = onnxruntime.SessionOptions()
    # Its idle threads would take the cores from the next contestant.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x, "d": d})[0]


def _in_predictor(fn: Regulator, x: np.ndarray, d: np.ndarray) -> Callable[[], Any]:
    paddle = native.load("paddle")
    shapes = {"x": [None, None, x.shape[2]], "d": [None, None]}
    specs = [
        paddle.static.InputSpec(shape, array.dtype.name, name)
        for (name, shape), array in zip(shapes.items(), (x, d), strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(fn, f"{folder}/model", specs)
        config = paddle.inference.Config(f"{folder}/model.json", f"{folder}/model.pdiparams")
        config.disable_glog_info()
        predictor = paddle.inference.create_predictor(config)
    tensors = [native.tensor("paddle", array) for array in (x, d)]
    return lambda: predictor.run(tensors)[0]


def _case(
    settings: Settings,
    shape: Sequence[int],
    framework: str,
    peers: dict[str, Regulator],
    target: Target,
) -> Case:
    x, d = inputs(settings, shape)
    expected = xops.reference.expand(x, d)
    runtime, load = {
        "torch": ("onnxruntime", _in_onnxruntime),
        "paddle": ("Paddle's predictor", _in_predictor),
    }[framework]

    def entries(name: str) -> Iterator[Entry]:
        if name != framework or (name == "torch" and not native.is_installed("onnxruntime")):
            return
        with warnings.catch_warnings(action="ignore"):
            runs = {title: load(fn, x, d) for title, fn in {"xops": _by_xops, **peers}.items()}
        for title, run in runs.items():
            yield Entry(title, run, "xops" if title == "xops" else "peer", device="cpu")

    title = f"expand {label(shape, x.dtype)} in {runtime}"
    return Case(title, entries, equals(expected), expected.nbytes, [target])


def cases(settings: Settings) -> Iterator[Case]:
    case = functools.partial(_case, settings)
    ahead = Target("the saved loop", 1, "paddle", (LOOP,))
    close = Target("the form that TensorRT refuses", 1 / 1.3, "torch")
    yield case(settings.shape or LARGE, "torch", {ADDING: _by_adding}, close)
    for shape in [settings.shape] if settings.shape else [SMALL, LARGE]:
        yield case(shape, "paddle", {LOOP: _by_loop, MASK: _by_mask}, ahead)
