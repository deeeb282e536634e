"""Cases of the slicing ops: negative, open and huge bounds, and axes of length 1."""

import math

import numpy as np

from xops.testing._case import Case, Choices

_INT32_MAX = 2**31 - 1


def _data(c: Choices) -> np.ndarray:
    a, b, d = (c.size(3, 7) for _ in range(3))
    shapes = [(a, b), (a,), (a, 1, b), (a, b, d), (1,), (2, a, 1, b), (c.size(2100, 3000),), (1, a)]
    return c.floats(*shapes[c.kind])


def _bound(c: Choices, size: int) -> int:
    inside = c.rng.integers(-size, size, 6).tolist()
    return c.pick(*inside, 0, -1, size, -size, -size - 1, -size - 2, _INT32_MAX, -_INT32_MAX)


def strided_slice(c: Choices) -> Case:
    x = _data(c)
    axes = c.rng.permutation(x.ndim)[: c.rng.integers(1, x.ndim + 1)].tolist()
    starts, ends, strides = [], [], []
    for axis in axes:
        size, stride = x.shape[axis], c.pick(1, 1, 2, 3, -1, -1, -2, -3)
        # Most random bounds give nothing, which hides every other fault.
        for _ in range(c.pick(1, 9, 9, 9)):
            start, end = _bound(c, size), _bound(c, size)
            if range(size)[start:end:stride]:
                break
        starts.append(start)
        ends.append(end)
        strides.append(stride)
    axes = [axis - c.pick(0, 0, x.ndim) for axis in axes]
    bounds = {"axes": axes, "starts": starts, "ends": ends, "strides": strides}
    letters = {"x": "ijkl"[: x.ndim], **dict.fromkeys(bounds, "a")}
    return Case("strided_slice", {"x": x, **bounds}, letters)


def as_strided(c: Choices) -> Case:
    x = _data(c)
    shape = [c.size(1, 4) for _ in range(c.size(1, 3))]
    strides, room, signs = [], x.size - 1, c.pick((1,), (1,), (1, -1))
    for size in shape:
        most = room // max(size - 1, 1)
        stride = min(most, c.pick(0, 1, 1, 2, 3, math.isqrt(most), most))
        room -= stride * (size - 1)
        strides.append(stride * c.pick(*signs))
    below = sum(
        -stride * (size - 1) for size, stride in zip(shape, strides, strict=True) if stride < 0
    )
    offset = below + c.pick(0, room, int(c.rng.integers(room + 1)))
    values = {"x": x, "shape": shape, "strides": strides, "offset": offset}
    return Case("as_strided", values, {"x": "ijkl"[: x.ndim], "shape": "a", "strides": "a"})


def select(c: Choices) -> Case:
    x = _data(c)
    dim = int(c.rng.integers(-x.ndim, x.ndim))
    size = x.shape[dim]
    index = c.pick(0, -1, size - 1, -size, *c.rng.integers(-size, size, 3).tolist())
    return Case("select", {"x": x, "dim": dim, "index": index}, {"x": "ijkl"[: x.ndim]})
