import numpy as np
import pytest
from hypothesis import example, given, settings
from strategies import slicings
from support import assert_same

from xops import export, reference


def run_onnx(spec, x):
    import onnx
    import onnxruntime

    model = export.onnx_slice(spec, x.dtype.name)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": x})[0]


def counting(shape, dtype="f4"):
    return np.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)


def test_select_starts_at_its_index_and_keeps_the_rank():
    assert export.select_as_slice((32, 50, 1, 512), 1, 7) == export.SliceSpec(
        (32, 50, 1, 512), (0, 7, 0, 0), (32, 1, 1, 512), (1, 1, 1, 1), (32, 1, 512)
    )
    assert export.select_as_slice((5,), 0, -1).start == (4,)


def test_bad_specs():
    with pytest.raises(IndexError, match="index is 5"):
        export.select_as_slice((5,), 0, 5)
    with pytest.raises(ValueError, match="size in shape is -1"):
        export.strided_slice_as_slice((-1, 5), [1], [0], [2])


@settings(max_examples=200)
@given(slicings())
def test_a_spec_read_as_tensorrt_reads_it_is_the_slice(case):
    spec, x = export.strided_slice_as_slice(*case), counting(case[0])
    axes = [
        s + np.arange(n) * k for s, n, k in zip(spec.start, spec.size, spec.stride, strict=True)
    ]
    assert all((axis >= 0).all() for axis in axes)
    assert_same(x[np.ix_(*axes)].reshape(spec.output_shape), reference.strided_slice(x, *case[1:]))


@pytest.mark.needs("onnx", "onnxruntime")
@settings(max_examples=100)
@given(slicings())
@example(((5,), [0], [-6], [-7], [-1]))
@example(((5,), [0], [4], [2**31 - 1], [-1]))
@example(((5,), [0], [None], [None], [-2]))
@example(((), [], [], [], []))
def test_onnxruntime_slices_as_python_does(case):
    x = counting(case[0])
    expected = reference.strided_slice(x, *case[1:])
    assert_same(run_onnx(export.strided_slice_as_slice(*case), x), expected)


@pytest.mark.needs("onnx", "onnxruntime")
@pytest.mark.parametrize(
    ("shape", "dim", "index"), [((4, 5, 1, 3), 1, 3), ((5,), 0, -1), ((3, 0, 2), 0, 1)]
)
def test_onnxruntime_selects(shape, dim, index):
    x = counting(shape, "i8")
    assert_same(run_onnx(export.select_as_slice(shape, dim, index), x), x.take(index, dim))


@pytest.mark.gpu
@pytest.mark.needs("torch")
def test_tensorrt_builds_and_runs_the_layers():
    trt = pytest.importorskip("tensorrt")
    import torch

    x = counting((4, 5, 1, 3))
    cases = [
        (export.select_as_slice(x.shape, 1, 3), x[:, 3]),
        (export.strided_slice_as_slice(x.shape, [1], [None], [None], [-2]), x[:, ::-2]),
    ]
    logger = trt.Logger()
    for spec, expected in cases:
        builder = trt.Builder(logger)
        network = builder.create_network(0)
        output = export.tensorrt_slice(network, network.add_input("x", trt.float32, x.shape), spec)
        network.mark_output(output)
        plan = builder.build_serialized_network(network, builder.create_builder_config())
        engine = trt.Runtime(logger).deserialize_cuda_engine(plan)
        buffers = torch.tensor(x, device="cuda"), torch.empty(tuple(output.shape), device="cuda")
        assert engine.create_execution_context().execute_v2([b.data_ptr() for b in buffers])
        assert_same(buffers[1], expected)
