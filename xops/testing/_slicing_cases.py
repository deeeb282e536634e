"""Cases of the slicing ops."""

import math

import numpy as np

from xops.testing._case import Case
from xops.testing._choices import Choices


def _data(c: Choices) -> np.ndarray:
    sizes = c.form.permutation(range(3, 8)).tolist()[: c.setting(1, 2, 2, 3, 3, 4)]
    axis = c.size(0, len(sizes) - 1)
    kind = c.one_of(*("plain", "length-1", "square", "plain", "long-rows") * 2)
    long = c.size(2100, 3000) if len(sizes) > 2 else 70_001
    sizes[axis] = {"length-1": 1, "long-rows": long}.get(kind, sizes[axis])
    return c.floats(*(sizes[:1] * len(sizes) if kind == "square" else sizes))


def _bound(c: Choices, size: int) -> int | None:
    bounds: list[int | None] = [0, size - 1, size, *c.rng.integers(size, size=3).tolist()]
    if c.has("negative", 0.75):
        bounds += [-1, -size, *c.rng.integers(-size, 0, 3).tolist()]
    if c.has("out-of-range", 0.7):
        far = [size + 1, size + 2, 2 * size, 2**31 - 1]
        bounds += [*far, 2**63 - 1, *(-bound for bound in far if "negative" in c.kinds)]
    return c.pick(*bounds, *[None] * 4 * c.has("open-bounds"))


def strided_slice(c: Choices) -> Case:
    x = _data(c)
    axes = c.rng.permutation(x.ndim)[: c.rng.integers(1, x.ndim + 1)].tolist()
    starts, ends, strides = [], [], []
    for axis in axes:
        size = x.shape[axis]
        sign = c.pick(1, -1, -1) if c.has("negative-strides", 0.65) else 1
        stride = sign * c.pick(1, 1, 2, 2, 3, size + 1)
        # Most random bounds give nothing, which hides every other fault.
        for _ in range(1 if c.has("empty", 0.45) else 30):
            start, end = _bound(c, size), _bound(c, size)
            if range(size)[start:end:stride]:
                break
        if {"empty", "out-of-range"} <= c.kinds and c.pick(False, True):
            # Both past the end that the steps lead to. To clamp them to an element keeps it.
            side = sign if "negative" in c.kinds else 1
            start, end = side * (size + 1), side * (size + 2)
        starts.append(start)
        ends.append(end)
        strides.append(stride)
    axes = [axis - c.pick(0, x.ndim) * c.has("negative", 0.75) for axis in axes]
    bounds = {"axes": axes, "starts": starts, "ends": ends, "strides": strides}
    letters = {"x": "ijkl"[: x.ndim], **dict.fromkeys(bounds, "a")}
    return Case("strided_slice", {"x": x, **bounds} | c.wanted(copy=True), letters)


def as_strided(c: Choices) -> Case:
    x = _data(c)
    shape = [c.size(1, 4) for _ in range(c.size(1, 3))]
    shape[-1] *= c.setting(1, 100) if "long-rows" in c.kinds else not c.has("empty", 0.1, True)
    strides, room = [], x.size - 1
    for size in shape:
        most = room // max(size - 1, 1)
        stride = min(most, c.pick(0, 1, 1, 2, 3, math.isqrt(most), most))
        room -= stride * max(size - 1, 0)
        strides.append(stride * (c.pick(1, -1) if c.has("negative-strides") else 1))
    reaches = [stride * max(size - 1, 0) for size, stride in zip(shape, strides, strict=True)]
    offset = -sum(min(r, 0) for r in reaches) + c.pick(0, room, int(c.rng.integers(room + 1)))
    values = {"x": x, "shape": shape, "strides": strides, "offset": offset} | c.wanted(copy=True)
    return Case("as_strided", values, {"x": "ijkl"[: x.ndim], "shape": "a", "strides": "a"})


def select(c: Choices) -> Case:
    x = _data(c)
    dim = int(c.rng.integers(x.ndim))
    size = x.shape[dim]
    index = c.pick(0, size - 1, *c.rng.integers(size, size=2).tolist())
    if c.has("negative", 0.6):
        dim, index = dim - c.pick(0, x.ndim), index - c.pick(0, size, size)
    values = {"x": x, "dim": dim, "index": index} | c.wanted(copy=True)
    return Case("select", values, {"x": "ijkl"[: x.ndim]})
