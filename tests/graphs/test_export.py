import numpy as np
import pytest
from engines import OPEN_AXES, counting, opened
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


def test_select_starts_at_its_index_and_keeps_the_rank():
    assert export.select_as_slice((32, 50, 1, 512), 1, 7) == export.SliceSpec(
        (32, 50, 1, 512), (0, 7, 0, 0), (32, 1, 1, 512), (1, 1, 1, 1), (32, 1, 512)
    )
    assert export.select_as_slice((5,), 0, -1).start == (4,)


def test_an_open_size_is_minus_one():
    spec = export.select_as_slice((None, -1, 1, 512), 1, -1)
    assert spec == export.select_as_slice((-1, None, 1, 512), -3, -1)
    assert (spec.input_shape, spec.start) == ((-1, -1, 1, 512), (0, -1, 0, 0))
    assert (spec.size, spec.output_shape) == ((-1, 1, 1, 512), (-1, 1, 512))
    spec = export.strided_slice_as_slice((None, 5), [0, 1], [None, 99], [2, None], [-1, -2])
    assert (spec.start, spec.size, spec.stride) == ((-1, 4), (-1, 3), (-1, -2))
    assert spec != export.strided_slice_as_slice((None, 5), [0, 1], [None, 99], [3, None], [-1, -2])


def test_bad_specs():
    with pytest.raises(IndexError, match="index is 5"):
        export.select_as_slice((None, 5), 1, 5)
    with pytest.raises(ValueError, match="size in shape is -2"):
        export.strided_slice_as_slice((-2, 5), [1], [0], [2])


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
@settings(max_examples=150)
@given(slicings(), OPEN_AXES)
@example(((5,), [0], [-6], [-7], [-1]), set())
@example(((5,), [0], [-6], [-7], [-1]), {0})
@example(((5,), [0], [4], [2**31 - 1], [-1]), set())
@example(((5,), [0], [4], [2**31 - 1], [-1]), {0})
@example(((5,), [0], [None], [None], [-2]), set())
@example(((0,), [0], [None], [None], [-2]), {0})
@example(((), [], [], [], []), set())
def test_onnxruntime_slices_as_python_does(case, axes):
    x = counting(case[0])
    spec = export.strided_slice_as_slice(opened(x.shape, axes), *case[1:])
    assert_same(run_onnx(spec, x), reference.strided_slice(x, *case[1:]))


@pytest.mark.needs("onnx", "onnxruntime")
@pytest.mark.parametrize("axes", [(), (0,), (0, 1)])
@pytest.mark.parametrize(
    ("shape", "dim", "index"), [((4, 5, 1, 3), 1, 3), ((5,), 0, -1), ((3, 0, 2), 0, 1)]
)
def test_onnxruntime_selects(shape, dim, index, axes):
    x, spec = counting(shape, "i8"), export.select_as_slice(opened(shape, axes), dim, index)
    assert_same(run_onnx(spec, x), x.take(index, dim))


@pytest.mark.needs("onnx", "onnxruntime")
def test_open_axes_are_checked():
    with pytest.raises(Exception, match="out of data bounds"):
        run_onnx(export.select_as_slice((None,), 0, 5), counting((5,)))
    with pytest.raises(ValueError, match="Make it with select_as_slice"):
        export.onnx_slice(export.SliceSpec((-1,), (0,), (-1,), (1,), (-1,)))
