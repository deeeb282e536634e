"""`scale_durations`, in the kernel's own float32 steps."""

import functools
from typing import Any

from interop._extend import StandardOps, Tensor
from xops import _checks
from xops._checks import FLOAT32, INT64
from xops._durations.checks import LONGEST
from xops._durations.standard import common
from xops._standard import (
    at_most,
    integer,
    is_constant,
    positive_part,
    tensor,
    with_rank,
)


def _before(xp: StandardOps, ends: Tensor) -> Tensor:
    """Each token's predecessor's value, and 0 for the first."""
    axis, zeros = ends.ndim - 1, xp.broadcast(xp.constant(0), [*xp.shape(ends)[:-1], 1])
    return xp.slice(xp.concat([zeros, ends], axis), axis, 0, -1, 1)


def _running_maximum(xp: StandardOps, x: Tensor) -> Tensor:
    """No format has one. Each step doubles how far back it has looked."""
    axis, tokens = x.ndim - 1, xp.shape(x)[-1]
    positions = xp.arange(tokens)
    for step in range(((tokens if type(tokens) is int else common.MOST_TOKENS) - 1).bit_length()):
        earlier = xp.take(x, positive_part(xp, positions - xp.constant(1 << step)), axis)
        x = xp.where(x > earlier, x, earlier)
    return x


def _with_minimum(xp: StandardOps, ends: Tensor, minimum: Tensor) -> Tensor:
    """The kernel's `_with_minimum`, on the tokens' ends and each one's own minimum."""
    axis, needed = ends.ndim - 1, xp.cumsum(minimum, ends.ndim - 1)
    spare = xp.sum(ends - _before(xp, ends) - minimum, axis)
    spare = xp.unsqueeze(positive_part(xp, spare), axis)
    return at_most(xp, _running_maximum(xp, positive_part(xp, ends - needed)), spare) + needed


def _share(xp: StandardOps, amount: Tensor, bits: int, part: Tensor, whole: Tensor) -> Tensor:
    """The kernel's `_u64.share`, for an `amount` of so many bits."""

    def add_on(quotient: Tensor, rest: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
        carry = xp.cast(rest >= whole - term, INT64)
        return quotient + carry, rest - carry * whole + term

    quotient = rest = part - part
    for shift in reversed(range(bits)):
        bit = xp.cast(amount >= xp.constant(1 << shift), INT64)
        amount = amount - xp.multiply(bit, 1 << shift)
        quotient, rest = add_on(*add_on(quotient + quotient, rest, rest), bit * part)
    is_odd = quotient > xp.multiply(xp.quotient(quotient, 2), 2)
    return quotient + xp.cast((rest > whole - rest) | (is_odd & (rest >= whole - rest)), INT64)


def _shared(xp: StandardOps, args: Any, weights: Tensor, minimum: Tensor) -> Tensor:
    """The kernel's `_shared`, with each token's own minimum."""
    axis, total = weights.ndim - 1, common.whole_durations(xp, args.total, args.check)
    if total.ndim:
        complaint = "total must have the batch axes of durations."
        total = xp.unsqueeze(common.require_sizes(xp, total, weights, axis, complaint, total), axis)
    digits = common.byte_sums(xp, weights, xp.cumsum)
    sums = functools.reduce(lambda high, low: xp.multiply(high, 256) + low, digits)
    whole, needed, frames = (
        xp.slice(x, axis, -1, None, 1) for x in (sums, xp.cumsum(minimum, axis), digits[0])
    )
    rest, bits = total - needed, 31
    if is_constant(args.total):
        bits = int(
            _checks.as_array("total", args.total).max(initial=0).clip(0, LONGEST)
        ).bit_length()
    most = xp.constant(int(LONGEST))
    fits = (rest >= 0) & ((whole > 0) | (rest <= 0)) & (frames <= most) & (total <= most)
    ends = xp.where(fits & (whole > 0), _share(xp, rest, bits, sums, whole), 0)
    counts = ends - _before(xp, ends) + minimum
    complaint = "Each row's total must hold its min_duration, and needs a duration above 0."
    return xp.require(lambda: fits, complaint, counts) if args.check else counts


def scale_durations(xp: StandardOps, args: Any) -> list[Tensor]:
    durations, factor = tensor(xp, args.durations, FLOAT32), tensor(xp, args.scale, FLOAT32)
    least = integer(xp, args.min_duration)
    if factor.ndim:
        complaint = "scale must have the sizes of durations, or 1."
        factor = common.require_sizes(xp, factor, durations, factor.ndim, complaint, factor, True)
        factor = with_rank(xp, factor, durations.ndim)
    stretched = durations * factor
    scaled = xp.where((stretched > 0) & (factor > 0), stretched, 0)
    scaled = xp.where(common.is_below_2_to_31(xp, scaled), scaled, LONGEST)

    if args.total is not None:
        counts = _shared(xp, args, scaled, xp.cast(durations > 0, INT64) * least)
    elif args.rounding == "cumulative":
        ends = common.rounded_sum(xp, scaled, xp.cumsum, up=False)
        if not is_constant(args.min_duration) or _checks.integer("min_duration", args.min_duration):
            ends = _with_minimum(xp, ends, xp.cast(durations > 0, INT64) * least)
        counts = ends - _before(xp, ends)
    elif args.rounding == "half_up":
        counts = xp.cast(xp.floor(scaled + 0.5), INT64)
    else:
        counts = xp.cast(xp.ceil(scaled) if args.rounding == "ceil" else xp.round(scaled), INT64)
    counts = xp.where(durations > 0, xp.where(counts >= least, counts, least), counts)

    def is_good() -> Tensor:
        return (
            (durations >= 0) & (factor >= 0) & common.is_below_2_to_31(xp, stretched) & (least >= 0)
        )

    complaint = "durations and scale must be finite and not negative, with products under 2**31."
    return [xp.require(is_good, complaint, counts) if args.check else counts]
