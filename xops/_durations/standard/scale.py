"""`scale_durations`, in the kernel's own float32 steps."""

from typing import Any

from interop._extend import StandardOps, Tensor
from xops._checks import FLOAT32, INT64
from xops._durations.scale_kernels import LONGEST
from xops._durations.standard import common
from xops._standard import (
    at_most,
    integer,
    tensor,
    with_rank,
)


def scale_durations(xp: StandardOps, args: Any) -> list[Tensor]:
    durations, factor = tensor(xp, args.durations, FLOAT32), tensor(xp, args.scale, FLOAT32)
    least, axis = integer(xp, args.min_duration), durations.ndim - 1
    if factor.ndim:
        factor = with_rank(xp, factor, durations.ndim)
    stretched = durations * factor
    scaled = at_most(xp, xp.where((stretched > 0) & (factor > 0), stretched, 0), LONGEST)

    if args.rounding == "cumulative":
        ends = common.rounded_sum(xp, scaled, xp.cumsum, xp.round)
        zeros = xp.broadcast(xp.constant(0), [*xp.shape(ends)[:-1], 1])
        counts = ends - xp.slice(xp.concat([zeros, ends], axis), axis, 0, -1, 1)
    elif args.rounding == "half_up":
        counts = xp.cast(xp.floor(scaled + 0.5), INT64)
    else:
        counts = xp.cast(xp.ceil(scaled) if args.rounding == "ceil" else xp.round(scaled), INT64)
    counts = xp.where(durations > 0, xp.where(counts >= least, counts, least), counts)

    def is_good() -> Tensor:
        return (durations >= 0) & (factor >= 0) & (stretched < 2.0**31) & (least >= 0)

    complaint = "durations and scale must be finite and not negative, with products under 2**31."
    return [xp.require(is_good, complaint, counts) if args.check else counts]
