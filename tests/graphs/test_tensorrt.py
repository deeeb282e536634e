import gc

import numpy as np
import pytest
from engines import OPEN_AXES, Engine, counting, opened
from hypothesis import example, given, settings
from strategies import slicings
from support import assert_same

from xops import export, reference

pytestmark = pytest.mark.needs("tensorrt_rtx")

SHAPE, OPEN = (4, 5, 1, 512), (None, None, 1, 512)
RANGE = [(1, 4, 1, 512), SHAPE, (32, 200, 1, 512)]
BACKWARDS = ([1, 3], [-2, 7], [None, None], [-2, 5])
SLICES = [
    (export.select_as_slice(SHAPE, 1, 3), np.s_[:, 3], (4, 1, 512)),
    (export.strided_slice_as_slice(SHAPE, *BACKWARDS), np.s_[:, -2::-2, :, 7::5], (4, 2, 1, 101)),
    (export.select_as_slice(OPEN, 1, -1), np.s_[:, -1], (-1, 1, 512)),
    (export.select_as_slice(OPEN, 1, 3), np.s_[:, 3], (-1, 1, 512)),
    (export.select_as_slice(OPEN, 3, -1), np.s_[..., -1], (-1, -1, 1)),
    (export.strided_slice_as_slice(OPEN, *BACKWARDS), np.s_[:, -2::-2, :, 7::5], (-1, -1, 1, 101)),
]


def ranges(spec):
    return {"x": RANGE} if -1 in spec.input_shape else {}


def built(spec):
    engine = Engine()
    x = engine.input(spec.input_shape)
    engine.network.mark_output(export.tensorrt_slice(engine.network, x, spec))
    # The network must keep its constants alive by itself.
    gc.collect()
    return engine, engine.build(**ranges(spec))


@pytest.mark.parametrize(("spec", "index", "shape"), SLICES)
def test_the_layers_build(spec, index, shape):
    assert built(spec)[0].output_shapes() == [shape] == [spec.output_shape]


@pytest.mark.needs("onnx")
@pytest.mark.parametrize(("spec", "index", "shape"), SLICES)
def test_an_onnx_slice_builds(spec, index, shape):
    engine = Engine()
    engine.parse(export.onnx_slice(spec).SerializeToString())
    engine.build(**ranges(spec))
    assert engine.output_shapes() == [shape]


def read_as_tensorrt_does(spec, x):
    """Given a fixed input, TensorRT works out the start and the size, and shows them as shapes."""
    engine = Engine()
    network = engine.network
    source = engine.input(x.shape)
    output = export.tensorrt_slice(network, source, spec)
    (layer,) = (layer for layer in network if layer.type == engine.trt.LayerType.SLICE)
    layer.__class__ = engine.trt.ISliceLayer
    if layer.num_inputs == 1:
        starts = layer.start
    else:
        probe = network.add_slice(source, layer.stride, layer.stride, layer.stride)
        probe.set_input(2, layer.get_input(1))
        starts = probe.get_output(0).shape
    spans = zip(starts, layer.get_output(0).shape, layer.stride, strict=True)
    axes = [start + np.arange(size) * stride for start, size, stride in spans]
    assert all((axis >= 0).all() for axis in axes)
    return x[np.ix_(*axes)].reshape(tuple(output.shape))


@settings(max_examples=150)
@given(slicings(), OPEN_AXES)
@example(((5,), [0], [-6], [-7], [-1]), {0})
@example(((5,), [0], [4], [2**31 - 1], [-1]), {0})
def test_the_bounds_that_tensorrt_works_out_are_pythons(case, axes):
    x = counting(case[0])
    spec = export.strided_slice_as_slice(opened(x.shape, axes), *case[1:])
    assert_same(read_as_tensorrt_does(spec, x), reference.strided_slice(x, *case[1:]))


@pytest.mark.parametrize("index", [0, 2, -1, -3])
@pytest.mark.parametrize("shape", [(3,), (2, 3, 4)])
def test_the_entry_that_tensorrt_selects(shape, index):
    x, dim = counting(shape), shape.index(3)
    spec = export.select_as_slice([None] * x.ndim, dim, index)
    assert_same(read_as_tensorrt_does(spec, x), x.take(index, dim))


def test_a_spec_for_another_shape_is_refused():
    engine = Engine()
    with pytest.raises(ValueError, match=r"shape \(-1, 5\); expected the spec's, \(4, 5\)"):
        spec = export.select_as_slice((4, 5), 1, 0)
        export.tensorrt_slice(engine.network, engine.input((None, 5)), spec)


@pytest.mark.gpu
@pytest.mark.needs("torch")
@pytest.mark.parametrize(("spec", "index", "shape"), SLICES)
def test_the_engine_runs(spec, index, shape):
    engine, plan = built(spec)
    for x in map(counting, [SHAPE, (2, 9, 1, 512)] if -1 in spec.input_shape else [SHAPE]):
        assert_same(engine.run(plan, {"x": x})[0], x[index])
