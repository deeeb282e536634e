"""Durations, and the data that goes with them, as tensors of a graph."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Size, StandardOps, Symbol, Tensor, is_float
from xops import _checks
from xops._checks import INT64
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

MOST_TOKENS = 1 << 23
"""In a row whose fractions are added up."""


def row_numbers(xp: StandardOps, batch: Sequence[Size]) -> Tensor:
    """`(*batch, 1)`: each row's number once the batch axes are flattened."""
    return xp.reshape(xp.arange(product(xp, batch)), [*batch, 1])


def require_sizes(
    xp: StandardOps,
    x: Tensor,
    durations: Tensor,
    count: int,
    complaint: str,
    gated: Tensor,
    may_be_1: bool = False,
) -> Tensor:
    """`gated`, once `x` proves to have the first `count` sizes of `durations`, in any format."""
    pairs = zip(xp.shape(x)[:count], xp.shape(durations), strict=False)
    axes = [i for i, (m, n) in enumerate(pairs) if not (type(m) is int and type(n) is int)]

    def agrees(axis: int) -> Tensor:
        size = xp.measure(x, axis)
        is_equal = size == xp.measure(durations, axis)
        if may_be_1 and (xp.open_axes_broadcast() or type(xp.shape(x)[axis]) is int):
            return is_equal | (size == xp.constant(1))
        return is_equal

    def all_agree() -> Tensor:
        return functools.reduce(operator.and_, map(agrees, axes))

    return xp.insist(all_agree, complaint, gated, of_sizes=True) if axes else gated


def sequence_first(
    xp: StandardOps, name: str, data: Any, axis: Any, durations: Tensor, tokens: bool
) -> tuple[Tensor, int, Tensor]:
    """`data` with its token or frame axis after the batch axes; that axis; and the durations."""
    x, batch = tensor(xp, data), durations.ndim - 1
    axis = batch if axis is None else _checks.axis_of("axis", axis, x.ndim)
    x = moveaxis(xp, xp.movable(x), axis, batch)
    complaint = f"{name} and durations must have the same batch axes{' and tokens' * tokens}."
    return x, axis, require_sizes(xp, x, durations, batch + tokens, complaint, durations)


def capped(xp: StandardOps, x: Tensor, most: int) -> Tensor:
    """`x`, from 0 up, as int64 with its fraction cut, and as `most` from 2**31 on."""
    if not is_float(dtype_of(xp, x)):
        return at_most(xp, x, most)
    return xp.where(is_below_2_to_31(xp, x), xp.cast(x, INT64), most)


def is_below_2_to_31(xp: StandardOps, x: Tensor) -> Tensor:
    """With constants that survive a model's conversion to float16."""
    return xp.multiply(x, 2.0**-18) < 2.0**13


def whole_durations(xp: StandardOps, durations: Any, check: bool) -> Tensor:
    """As int64: fractions cut, negatives and NaN as 0, and none so large that a sum overflows."""
    if is_constant(durations):
        return xp.constant(checks.host_counts(_checks.as_array("durations", durations), check))
    values = tensor(xp, durations)
    dtype = dtype_of(xp, values)
    values = xp.cast(values, _checks.at_least_float32(dtype) if is_float(dtype) else INT64)

    def is_countable() -> Tensor:
        # Infinity less its floor is NaN.
        return (values >= 0) & (values - xp.floor(values) <= 0) if is_float(dtype) else values >= 0

    counts = capped(xp, positive_part(xp, values), 2**31)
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


def byte_sums(xp: StandardOps, x: Tensor, add: Any) -> list[Tensor]:
    """`add(., axis)` of the whole parts of `x`, and of each of four bytes of its fractions."""
    axis, digits = x.ndim - 1, []
    for _ in range(5):
        digit = xp.floor(x)
        digits.append(add(xp.cast(digit, INT64), axis))
        x = xp.multiply(x - digit, 256.0)
    return digits


def rounded_sum(xp: StandardOps, x: Tensor, add: Any, up: bool) -> Tensor:
    """The float32 nearest to the exact `add(x, axis)`, rounded up or else half to even.

    `x` is from 0 to 2**31, in rows of under `MOST_TOKENS`. TensorRT and TFLite have no float64, and
    a model may be converted to float16, so the sum is made in integers, a byte at a time.
    """
    digits = byte_sums(xp, x, add)
    total, fraction = digits.pop(), None
    for shift in range(0, 32, 8):
        carry = xp.quotient(total, 256)
        byte = xp.multiply(total - xp.multiply(carry, 256), 1 << shift)
        total, fraction = digits.pop() + carry, byte if fraction is None else fraction + byte

    # In units of 2**-32, half of float32's step at this total. The float is off by at most that.
    error = xp.cast(total > 0, INT64)
    for bits in (16, 8, 4, 2, 1):
        larger = xp.multiply(error, 1 << bits)
        error = xp.where(larger <= total, larger, error)
    error = xp.multiply(error, 256)
    if up:
        return total + xp.cast(fraction > error, INT64)
    half, is_odd = xp.constant(1 << 31), total > xp.multiply(xp.quotient(total, 2), 2)
    error = xp.where(total > 0, xp.where(error < half, error, 0), 128)
    rounds_up = (is_odd & (fraction + error >= half)) | (fraction > half + error)
    return total + xp.cast(rounds_up & (total < 1 << 24), INT64)


def as_argument(xp: StandardOps, size: Size) -> Any:
    """A size as if the caller had passed it."""
    return size if xp.describe(size) is None else Symbol((), INT64, size)


def element(xp: StandardOps, name: str, value: Any, data: Any) -> Tensor:
    """One number in the dtype of `data`, made `movable` as that is."""
    dtype = _checks.as_array("the data", data).dtype
    if is_constant(value):
        value = checks.element(name, value, dtype, check=True)
    return xp.movable(tensor(xp, value, dtype))
