import functools
import io
import math

import paired_cases
import pytest
import torch
from engines import Engine
from saved_cases import BAD, GOOD, INPUTS, SAVED_AT, assert_right, model, run_without_xops
from support import assert_close, slow

import xops

pytestmark = [
    pytest.mark.needs("onnx", "onnxruntime", "onnxscript"),
    pytest.mark.filterwarnings("ignore:You are using the legacy TorchScript-based ONNX export"),
]
EXPORTERS = pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
DYNAMO_IF_SLOW = pytest.mark.parametrize("exporter", [slow("dynamo"), "torchscript"])


class Module(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *inputs):
        return self.fn(*inputs)


def exported(exporter, fn, inputs, axes):
    """`inputs` are named arrays, and `axes` names the open axes of each."""
    module, example = Module(fn).eval(), tuple(map(torch.tensor, inputs.values()))
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
        program = torch.onnx.export(module, example, input_names=list(inputs), **options)
        return program.model_proto.SerializeToString()
    file = io.BytesIO()
    torch.onnx.export(
        module, example, file, input_names=list(inputs), dynamic_axes=axes, dynamo=False
    )
    return file.getvalue()


def every_op(exporter):
    axes = {
        name: {axis: n for axis, n in enumerate(shape) if type(n) is str}
        for name, (_, shape) in INPUTS.items()
    }
    return exported(exporter, lambda *inputs: model(xops, *inputs), SAVED_AT, axes)


def built(file):
    engine, ranges = Engine(), [(1, 1, 1), (4, 50, 400), (16, 200, 16000)]
    ranges = [dict(zip(("batch", "tokens", "frames"), sizes, strict=True)) for sizes in ranges]
    engine.parse(file)
    profile = {
        name: [[sizes.get(n, n) for n in shape] for sizes in ranges]
        for name, (_, shape) in INPUTS.items()
    }
    return engine, engine.build(**profile)


# One test, since an export takes many seconds, and each worker would repeat a fixture's.
@DYNAMO_IF_SLOW
@pytest.mark.needs("tensorrt_rtx")
def test_an_export_runs_at_other_sizes_without_xops_and_builds_in_tensorrt(exporter, tmp_path):
    import onnx

    file = every_op(exporter)
    nodes = onnx.load_from_string(file).graph.node
    assert {node.domain for node in nodes} == {""}
    assert not {"Loop", "Scan", "If", "SequenceAt"} & {node.op_type for node in nodes}
    # Those of the two Gaussian expansions. Every other op is linear in its result.
    assert sum(node.op_type == "MatMul" for node in nodes) == 2

    (tmp_path / f"{exporter}.onnx").write_bytes(file)
    results = run_without_xops(tmp_path, exporter)[0][exporter]
    for case in GOOD | BAD:
        assert_right(results[case], case)

    # TensorRT must infer each size that all cases share, and leave the others open.
    columns = zip(*([y.shape for y in results[case]] for case in GOOD), strict=True)
    shapes = [
        tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*column, strict=True))
        for column in columns
    ]
    assert built(file)[0].output_shapes() == shapes


@pytest.mark.needs("tensorrt_rtx")
def test_tensorrt_builds_at_fixed_sizes():
    """There it treats small tensors as shapes, and counts a scatter's indices."""

    def both(x, durations):
        return xops.expand(x, durations), xops.alignment(durations, max_len=2)

    engine, inputs = Engine(), {name: SAVED_AT[name] for name in ("x", "durations")}
    engine.parse(exported("torchscript", both, inputs, {}))
    engine.build()
    assert engine.output_shapes() == [(2, -1, 4), (2, 2, 5)]


@pytest.mark.gpu
@pytest.mark.needs("tensorrt_rtx")
@EXPORTERS
def test_the_engine_runs(exporter):
    engine, plan = built(every_op(exporter))
    for case in ("larger", "smaller"):
        expected = model(xops.reference, *GOOD[case].values())
        for got, wanted in zip(engine.run(plan, GOOD[case]), expected, strict=True):
            # TensorRT may multiply matrices in TF32.
            assert_close(got, wanted, 5e-3)


@DYNAMO_IF_SLOW
def test_options_may_be_sizes_tensors_and_lists(exporter):
    import onnxruntime

    def options(m, x, durations, pitch):
        frames, first = pitch.shape[2], durations[0, 0]
        return [
            m.expand(x, durations, max_len=frames, pad_value=x[0, 0, 0]),
            m.expand(x, [1, 0, 2, 1], axis=2),
            m.expand(x[..., 0], durations, pad_value=-math.inf),
            m.strided_slice(pitch, [2], [x.shape[1]], [first], [-2]),
            m.select(x > 0, 2, first % 4 - 4),
        ]

    def some(inputs):
        return {name: inputs[name] for name in ("x", "durations", "pitch")}

    sizes = {0: "batch", 1: "tokens"}
    axes = {"x": sizes, "durations": sizes, "pitch": {0: "batch", 2: "frames"}}
    file = exported(exporter, lambda *inputs: options(xops, *inputs), some(SAVED_AT), axes)
    session = onnxruntime.InferenceSession(file)
    for inputs in map(some, (GOOD["larger"], GOOD["smaller"])):
        expected = options(xops.reference, *inputs.values())
        for got, wanted in zip(session.run(None, inputs), expected, strict=True):
            assert_close(got, wanted, 0)


_double = xops.interop.wrap(lambda x: 2 * x)


@EXPORTERS
@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: xops.categorical(logits=x, seed=0), "categorical has no form.*Keep it outside"),
        (_double, "<lambda> has no form in standard ONNX operators. Keep it outside"),
        (lambda x: xops.expand(x, [1, 2], axis=2), "expected the same batch axes and number"),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_what_cannot_be_exported_says_why(exporter, fn, words):
    with pytest.raises(Exception, match=words):
        exported(exporter, fn, {"x": SAVED_AT["x"]}, {"x": {}})


@EXPORTERS
def test_sizes_that_disagree_fail_and_float16_keeps_the_results(exporter):
    import onnx
    import onnxruntime
    from onnxruntime.transformers.float16 import convert_float_to_float16

    def runner(file):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(file, options)
        return lambda inputs: session.run(None, inputs)

    axes = {name: dict(enumerate(shape)) for name, (_, shape) in paired_cases.INPUTS.items()}
    file = exported(
        exporter, functools.partial(paired_cases.model, xops), paired_cases.inputs(), axes
    )
    paired_cases.assert_right(runner(file), 1e-4)
    paired_cases.assert_refuses_every_mismatch(runner(file))
    half = convert_float_to_float16(onnx.load_from_string(file), keep_io_types=True)
    paired_cases.assert_right(runner(half.SerializeToString()), 1e-2)
