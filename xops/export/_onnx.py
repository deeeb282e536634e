"""A slice as an ONNX model."""

from typing import Any

import numpy as np

from interop._extend import dtype_name
from xops.export._spec import SliceSpec

# The oldest with Reshape's `allowzero`, so that most runtimes can load it.
_OPSET, _IR_VERSION = 14, 7


def _end(dim: int, start: int, size: int, stride: int) -> int:
    end = start + (size - 1) * stride + (1 if stride > 0 else -1)
    # ONNX counts -1 from the back, so "before the first" is one step past the whole axis.
    return end if end >= 0 else -dim - 1


def onnx_slice(spec: SliceSpec, dtype: Any = "float32") -> Any:
    """An `onnx.ModelProto` that takes "x" and gives "y". Needs the `onnx` extra.

    >>> model = xops.export.onnx_slice(xops.export.select_as_slice((4, 3), 0, -1))
    >>> [node.op_type for node in model.graph.node]
    ['Slice', 'Reshape']
    """
    try:
        from onnx import helper, numpy_helper
    except ImportError as error:
        raise ImportError(
            "onnx_slice needs onnx. Install xops with the extra '.[onnx]'."
        ) from error

    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype_name(dtype)))
    spans = zip(spec.input_shape, spec.start, spec.size, spec.stride, strict=True)
    constants = {
        "starts": spec.start,
        "ends": [_end(*span) for span in spans],
        "axes": range(len(spec.size)),
        "steps": spec.stride,
    }
    reshapes = spec.output_shape != spec.size
    nodes = [helper.make_node("Slice", ["x", *constants], ["sliced" if reshapes else "y"])]
    if not spec.size:
        constants, nodes = {}, [helper.make_node("Identity", ["x"], ["y"])]
    if reshapes:
        constants["shape"] = spec.output_shape
        nodes.append(helper.make_node("Reshape", ["sliced", "shape"], ["y"], allowzero=1))
    graph = helper.make_graph(
        nodes,
        "slice",
        [helper.make_tensor_value_info("x", element, spec.input_shape)],
        [helper.make_tensor_value_info("y", element, spec.output_shape)],
        [numpy_helper.from_array(np.array(v, np.int64), name) for name, v in constants.items()],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
