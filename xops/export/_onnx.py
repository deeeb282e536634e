"""A slice as an ONNX model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from interop._extend import dtype_name
from xops._slicing import bounds
from xops.export._spec import OPEN, SliceSpec, open_parts

# The oldest with Reshape's `allowzero`, so that most runtimes can load it.
_OPSET, _IR_VERSION = 14, 7
_PAST = 2**63 - 1


class _Node(NamedTuple):
    """An operator on the last result."""

    kind: str
    constants: dict[str, Any]
    attributes: dict[str, int]


def _slice(entries: dict[int, bounds.Bounds]) -> list[_Node]:
    """For bounds that every runtime reads alike."""
    starts = [start or 0 for start, _, _ in entries.values()]
    # ONNX counts -1 from the back, so "before the first" is a step past any axis.
    ends = [(_PAST if k > 0 else -_PAST) if end is None else end for _, end, k in entries.values()]
    steps = [stride for _, _, stride in entries.values()]
    constants = {"starts": starts, "ends": ends, "axes": list(entries), "steps": steps}
    return [_Node("Slice", constants, {})] if entries else []


def _fixed_bounds(spec: SliceSpec, axis: int) -> bounds.Bounds:
    return bounds.from_resolved(spec.start[axis], spec.size[axis], spec.stride[axis])


def _fixed_nodes(spec: SliceSpec) -> list[_Node]:
    nodes = _slice({axis: _fixed_bounds(spec, axis) for axis in range(len(spec.size))})
    if spec.output_shape != spec.size:
        nodes.append(_Node("Reshape", {"shape": spec.output_shape}, {"allowzero": 1}))
    return nodes


def _open_nodes(spec: SliceSpec) -> list[_Node]:
    entries, dropped = open_parts(spec)
    if dropped is not None:
        # Unlike an empty slice, this raises if the index is out of range.
        return [_Node("Gather", {"index": spec.start[dropped]}, {"axis": dropped})]
    forwards, backwards = {}, {}
    for axis, (start, end, stride) in enumerate(entries):
        if spec.input_shape[axis] != OPEN:
            forwards[axis] = _fixed_bounds(spec, axis)
        elif stride > 0:
            forwards[axis] = (start, end, stride)
        else:
            forwards[axis], backwards[axis] = (*bounds.covered(start, end), 1), (-1, None, stride)
    return _slice(forwards) + _slice(backwards)


def _declared(shape: Sequence[int]) -> list[int | None]:
    return [None if size == OPEN else size for size in shape]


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

    steps = _open_nodes(spec) if OPEN in spec.input_shape else _fixed_nodes(spec)
    steps = steps or [_Node("Identity", {}, {})]
    values = ["x", *["sliced"] * (len(steps) - 1), "y"]
    nodes, constants = [], {}
    for step, source, result in zip(steps, values, values[1:], strict=False):
        named = {name + "_2" * (name in constants): v for name, v in step.constants.items()}
        nodes.append(helper.make_node(step.kind, [source, *named], [result], **step.attributes))
        constants.update(named)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype_name(dtype)))
    graph = helper.make_graph(
        nodes,
        "slice",
        [helper.make_tensor_value_info("x", element, _declared(spec.input_shape))],
        [helper.make_tensor_value_info("y", element, _declared(spec.output_shape))],
        [numpy_helper.from_array(np.array(v, np.int64), name) for name, v in constants.items()],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
