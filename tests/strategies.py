"""Random slicing cases."""

import math

from hypothesis import strategies as st

_LIMITS = st.sampled_from([2**31 - 1, -(2**31), 2**63 - 1, -(2**63) + 1, 99999])


@st.composite
def slicings(draw, open_ends=True, every_axis=False):
    """Shape, axes, starts, ends and strides."""
    sizes = st.sampled_from([5, 4, 7, 3, 2, 1] + [0] * open_ends)
    shape = tuple(draw(st.lists(sizes, min_size=1, max_size=3)))
    axes = list(range(len(shape)))
    if not every_axis:
        axes = draw(st.permutations(axes))[: draw(st.integers(1, len(shape)))]
        axes = [axis - len(shape) * draw(st.booleans()) for axis in axes]
    bound = st.integers(-8, 8) | _LIMITS | (st.none() if open_ends else st.just(-(2**63)))
    stride = st.sampled_from([1, 2, -1, -2, 3, -3, 2**63 - 1, -(2**63)])
    columns = [[draw(entry) for _ in axes] for entry in (bound, bound, stride)]
    return shape, axes, *columns


@st.composite
def patterns(draw, negative=True):
    """The input's shape, and a shape, strides and offset that stay inside it."""
    shape = draw(st.lists(st.sampled_from([3, 2, 4, 1, 5, 0]), max_size=3))
    strides = [draw(st.integers(-9 * negative, 21)) for _ in shape]
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    offset = draw(st.integers(0, 3)) - sum(r for r in reaches if r < 0)
    needed = offset + sum(r for r in reaches if r > 0) + 1
    rows = draw(st.integers(1, 3))
    return (rows, math.ceil(needed / rows)), shape, strides, offset
