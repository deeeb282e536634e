"""`strided_slice`, `select` and `as_strided` in standard operators, for saved graphs."""

from typing import Any

import numpy as np

from interop._extend import StandardOps, Symbol, Tensor
from xops import _checks, _standard
from xops._checks import INT64
from xops._kernels import fill_value
from xops._slicing import bounds
from xops._standard import (
    MOST_INDEXED,
    at_most,
    integer,
    is_constant,
    positive_part,
    product,
    tensor,
)


def _entries(xp: StandardOps, values: Any) -> Any:
    """A vector of the graph as a list of its elements."""
    if not isinstance(values, Symbol):
        return values
    vector = tensor(xp, values, INT64)
    return [Symbol((), INT64, xp.select(vector, 0, i)) for i in range(values.shape[0])]


def _by_constants(xp: StandardOps, x: Tensor, axis: int, entry: bounds.Bounds) -> Tensor:
    start, end, stride = entry
    if stride > 0:
        return xp.slice(x, axis, start, end, stride)
    x = xp.flip(xp.slice(x, axis, *bounds.covered(start, end), 1), axis)
    return x if stride == -1 else xp.slice(x, axis, None, None, -stride)


def _by_tensors(xp: StandardOps, x: Tensor, axis: int, entry: bounds.Bounds) -> Tensor:
    """`bounds.resolve` at run time, and a gather."""
    size, stride = xp.constant(xp.shape(x)[axis]), integer(xp, entry[2])
    if not is_constant(entry[2]):
        stride = xp.insist(lambda: ~(stride == 0), "strides must not be 0.", stride)
    forward = stride > 0

    def passed(bound: Any, default: Tensor) -> Tensor:
        """How many elements come before `bound`, going the stride's way."""
        if bound is None:
            return default
        at = integer(xp, bound)
        at = xp.where(at >= 0, at, at + size)
        return at_most(xp, positive_part(xp, xp.where(forward, at, size - 1 - at)), size)

    start, end = passed(entry[0], xp.constant(0)), passed(entry[1], size)
    step = xp.where(forward, stride, xp.multiply(stride, -1))
    step = xp.where((step > 0) & (step < MOST_INDEXED), step, MOST_INDEXED)
    count = xp.where(end > start, xp.quotient(positive_part(xp, end - start - 1), step) + 1, 0)
    index = start + xp.arange(xp.as_size(count)) * step
    return xp.take(x, xp.where(forward, index, size - 1 - index), axis)


def strided_slice(xp: StandardOps, args: Any) -> list[Tensor]:
    x = xp.movable(tensor(xp, args.x))
    lists = (_entries(xp, values) for values in (args.starts, args.ends, args.strides))
    for axis, entry in bounds.read_bounds(x.ndim, args.axes, *lists).items():
        size = xp.shape(x)[axis]
        if type(size) is int and is_constant(entry):
            entry = bounds.in_range(size, entry)
        x = (_by_constants if is_constant(entry) else _by_tensors)(xp, x, axis, entry)
    return [x]


def select(xp: StandardOps, args: Any) -> list[Tensor]:
    x, dtype = xp.movable(tensor(xp, args.x)), _checks.as_array("x", args.x).dtype
    axis = _checks.axis_of("dim", args.dim, x.ndim)
    size, index = xp.shape(x)[axis], args.index
    if is_constant(index) and type(size) is int:
        return [xp.select(x, axis, _checks.integer("index", index))]
    index = integer(xp, index)
    inside = (index + size >= 0) & (index < size)
    # Left out of range, so that a runtime whose gather checks its indices still raises.
    index = xp.where(inside & (index < 0), index + size, index)
    index = xp.require(lambda: inside, "select's index is out of range.", index)
    entry = xp.select(xp.take(x, xp.unsqueeze(index, 0), axis), axis, 0)
    fill = xp.movable(xp.constant(np.array(fill_value(dtype), dtype)))
    return [xp.where(inside, entry, fill)]


def as_strided(xp: StandardOps, args: Any) -> list[Tensor]:
    x = xp.movable(tensor(xp, args.x))
    size, offset = product(xp, xp.shape(x)), integer(xp, args.offset)
    shape, strides = (
        list(bounds.entries(name, _entries(xp, getattr(args, name))))
        for name in ("shape", "strides")
    )
    sizes = [_standard.size(xp, "shape", n) for n in shape]
    index = offset
    for axis, (n, stride) in enumerate(zip(sizes, strides, strict=True)):
        index = xp.unsqueeze(index, axis) + xp.arange(n) * integer(xp, stride)
    if type(size) is not int or not is_constant([shape, strides, args.offset]):
        reached = index
        complaint = "as_strided reaches outside x."
        index = xp.insist(lambda: (reached >= 0) & (reached < size), complaint, index)
    flat = xp.reshape(x, [size])
    if not sizes:
        return [xp.select(xp.take(flat, xp.unsqueeze(index, 0), 0), 0, 0)]
    return [xp.take(flat, index, 0)]
