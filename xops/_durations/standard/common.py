"""Durations, and the data that goes with them, as tensors of a graph."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Size, StandardOps, Symbol, Tensor, is_float
from xops import _checks
from xops._checks import FLOAT32, INT64
from xops._durations import checks
from xops._standard import (
    at_most,
    checked_size,
    dtype_of,
    is_constant,
    moveaxis,
    positive_part,
    product,
    size,
    tensor,
)


def row_numbers(xp: StandardOps, batch: Sequence[Size]) -> Tensor:
    """`(*batch, 1)`: each row's place once the batch axes are flattened."""
    return xp.reshape(xp.arange(product(xp, batch)), [*batch, 1])


def require_shape(
    xp: StandardOps, x: Tensor, sizes: Sequence[Size], complaint: str, gated: Tensor
) -> Tensor:
    """`gated`, once the leading sizes of `x` prove to be `sizes`."""
    pairs = [
        (m, n)
        for m, n in zip(xp.shape(x), sizes, strict=False)
        if not (type(m) is int and type(n) is int)
    ]

    def agree() -> Tensor:
        return functools.reduce(operator.and_, [xp.constant(m) == xp.constant(n) for m, n in pairs])

    return xp.require(agree, complaint, gated) if pairs else gated


def sequence_first(
    xp: StandardOps, name: str, data: Any, axis: Any, durations: Tensor, tokens: bool
) -> tuple[Tensor, int, Tensor]:
    """`data` with its token or frame axis after the batch axes; that axis; and the durations."""
    x, batch = tensor(xp, data), durations.ndim - 1
    axis = batch if axis is None else _checks.axis_of("axis", axis, x.ndim)
    x = moveaxis(xp, xp.movable(x), axis, batch)
    complaint = f"{name} and durations must have the same batch axes{' and tokens' * tokens}."
    sizes = xp.shape(durations)[: batch + tokens]
    return x, axis, require_shape(xp, x, sizes, complaint, durations)


def whole_durations(xp: StandardOps, durations: Any, check: bool) -> Tensor:
    """As int64: fractions cut, negatives and NaN as 0, and none so large that a sum overflows."""
    if is_constant(durations):
        return xp.constant(checks.host_counts(_checks.as_array("durations", durations), check))
    given = tensor(xp, durations)
    dtype = dtype_of(xp, given)
    given = xp.cast(given, _checks.at_least_float32(dtype) if is_float(dtype) else INT64)

    def is_countable() -> Tensor:
        # Infinity less its floor is NaN.
        return (given >= 0) & (given - xp.floor(given) <= 0) if is_float(dtype) else given >= 0

    counts = xp.cast(at_most(xp, positive_part(xp, given), 2**31), INT64)
    complaint = "durations must be whole numbers, and not negative."
    return xp.require(is_countable, complaint, counts) if check else counts


def result_length(xp: StandardOps, totals: Tensor, max_len: Any) -> Size:
    """`max_len`, or else the largest of `totals`, of which there may be none."""
    if max_len is not None:
        return size(xp, "max_len", max_len)
    rows = xp.reshape(totals, [product(xp, xp.shape(totals))])
    rows = xp.concat([rows, xp.constant(np.zeros(1, INT64))], 0)
    # A running sum of one term. Without it TensorRT takes small durations of a fixed shape, and all
    # that made them, for shape arithmetic, and fails.
    longest = xp.max(xp.cumsum(xp.unsqueeze(rows, 1), 1))
    complaint = f"durations add up to 2**31 frames or more, too many to index. {checks.REMEDY}"
    return checked_size(xp, longest, complaint)


def rounded_sum(xp: StandardOps, x: Tensor, add: Any, rounding: Any) -> Tensor:
    """`rounding` of the float32 nearest to the exact `add(x, axis)`, for `x` from 0 up to 2**31.

    TensorRT and TFLite have no float64, so whole parts and fractions add up as integers.
    """

    def in_frames(units: Tensor) -> Tensor:
        return xp.multiply(xp.cast(units, FLOAT32), 2.0**-32)

    axis, unit, floors = x.ndim - 1, xp.constant(1 << 32), xp.floor(x)
    fraction = add(xp.cast(xp.multiply(x - floors, 2.0**32), INT64), axis)
    # The carry may be rounded up, which leaves `rest` just under 0.
    carry = xp.cast(in_frames(fraction), INT64)
    whole = add(xp.cast(floors, INT64), axis) + carry
    base, rest = xp.cast(whole, FLOAT32), in_frames(fraction - carry * unit)
    return whole + xp.cast(rounding(base + rest), INT64) - xp.cast(base, INT64)


def as_argument(xp: StandardOps, size: Size) -> Any:
    """A size as if the caller had passed it."""
    return size if xp.describe(size) is None else Symbol((), INT64, size)


def element(xp: StandardOps, name: str, value: Any, data: Any) -> Tensor:
    """One number in the dtype of `data`, made `movable` as that is."""
    dtype = _checks.as_array("the data", data).dtype
    if is_constant(value):
        value = checks.element(name, value, dtype, check=True)
    return xp.movable(tensor(xp, value, dtype))
