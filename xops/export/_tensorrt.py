"""A slice as TensorRT layers."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from xops._slicing.bounds import Bounds
from xops.export._spec import OPEN, WHOLE, SliceSpec, open_parts

# TensorRT's sizes are under this, and sums of a few such bounds stay far inside int64.
_FAR = 2**31 - 1


class _Sizes:
    """Arithmetic on ints and on shape tensors of one element, which TensorRT does on the host."""

    def __init__(self, network: Any) -> None:
        # Either `tensorrt` or `tensorrt_rtx`.
        self._network, self._trt = network, sys.modules[type(network).__module__]

    def _tensor(self, n: Any) -> Any:
        if type(n) is not int:
            return n
        weights = self._trt.Weights(np.array([n], np.int64))
        return self._network.add_constant((1,), weights).get_output(0)

    def __call__(self, operation: str, a: Any, b: Any) -> Any:
        kind = getattr(self._trt.ElementWiseOperation, operation)
        return self._network.add_elementwise(self._tensor(a), self._tensor(b), kind).get_output(0)

    def of(self, tensor: Any, axis: int) -> Any:
        shape = self._network.add_shape(tensor).get_output(0)
        return self._network.add_gather(shape, self._tensor(axis), 0).get_output(0)

    def vector(self, sizes: Sequence[Any]) -> Any:
        return self._network.add_concatenation(list(map(self._tensor, sizes))).get_output(0)


def _near(n: int) -> int:
    return max(min(n, _FAR), -_FAR)


def _resolve(do: _Sizes, dim: Any, entry: Bounds) -> tuple[Any, Any]:
    """The start and the size of `bounds.resolve`, at run time."""
    if entry == WHOLE:
        return 0, dim
    stride = _near(entry[2])
    low, high = (0, dim) if stride > 0 else (-1, do("SUB", dim, 1))

    def clamped(bound: int | None, default: Any) -> Any:
        if bound is None:
            return default
        bound = _near(bound)
        return do("MAX", do("SUM", dim, bound), low) if bound < 0 else do("MIN", high, bound)

    first, last = (low, high) if stride > 0 else (high, low)
    start, end = clamped(entry[0], first), clamped(entry[1], last)
    reach = do("MAX", do("SUB", end, start) if stride > 0 else do("SUB", start, end), 0)
    size = do("FLOOR_DIV", do("SUM", reach, abs(stride) - 1), abs(stride))
    # An empty slice starts at 0, since its own start may lie outside the axis.
    return do("PROD", start, do("MIN", size, 1)), size


def _add_open(network: Any, tensor: Any, spec: SliceSpec) -> Any:
    (entries, dropped), do = open_parts(spec), _Sizes(network)
    starts, sizes = list(spec.start), list(spec.size)
    for axis, entry in enumerate(entries):
        if spec.input_shape[axis] == OPEN and axis != dropped:
            starts[axis], sizes[axis] = _resolve(do, do.of(tensor, axis), entry)
        elif starts[axis] < 0:
            starts[axis] = do("SUM", do.of(tensor, axis), starts[axis])
    unset = (0,) * len(sizes)
    layer = network.add_slice(tensor, unset, unset, tuple(map(_near, spec.stride)))
    layer.set_input(1, do.vector(starts))
    layer.set_input(2, do.vector(sizes))
    if dropped is None:
        return layer.get_output(0)
    shuffle, kept = _shuffle(network, layer.get_output(0)), sizes[:dropped] + sizes[dropped + 1 :]
    if OPEN in spec.output_shape:
        shuffle.set_input(1, do.vector(kept))
    else:
        shuffle.reshape_dims = spec.output_shape
    return shuffle.get_output(0)


def _shuffle(network: Any, tensor: Any) -> Any:
    shuffle = network.add_shuffle(tensor)
    # By default a 0 would mean "as in the input".
    shuffle.zero_is_placeholder = False
    return shuffle


def tensorrt_slice(network: Any, tensor: Any, spec: SliceSpec) -> Any:
    """Adds `spec` to an `INetworkDefinition`, and returns the output `ITensor`.

    The slice layer has one output and keeps the rank, so a shuffle drops a selected axis. On an
    open axis, further layers work out the bounds at run time.
    """
    shape = tuple(tensor.shape)
    pairs = zip(spec.input_shape, shape, strict=False)
    if len(shape) != len(spec.input_shape) or any(n not in (OPEN, found) for n, found in pairs):
        raise ValueError(
            f"tensor has shape {shape}; expected the spec's, {spec.input_shape}. "
            "Make the spec from this tensor's shape."
        )
    if OPEN in spec.input_shape:
        return _add_open(network, tensor, spec)
    output = network.add_slice(tensor, spec.start, spec.size, spec.stride).get_output(0)
    if spec.output_shape == spec.size:
        return output
    shuffle = _shuffle(network, output)
    shuffle.reshape_dims = spec.output_shape
    return shuffle.get_output(0)
