"""Slices for inference engines: TensorRT's slice layer, and ONNX graphs."""

from xops.export._onnx import onnx_slice
from xops.export._spec import SliceSpec, select_as_slice, strided_slice_as_slice
from xops.export._tensorrt import tensorrt_slice

__all__ = [
    "SliceSpec",
    "onnx_slice",
    "select_as_slice",
    "strided_slice_as_slice",
    "tensorrt_slice",
]
