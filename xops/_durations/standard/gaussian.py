"""`gaussian_expand`: a softmax over the tokens, and a matmul."""

import math
from typing import Any

import numpy as np

from interop._extend import Size, StandardOps, Tensor
from xops import _checks
from xops._durations import checks
from xops._durations.standard import common
from xops._standard import (
    at_most,
    dtype_of,
    is_constant,
    moveaxis,
    product,
    tensor,
    with_rank,
)

_BOOL = np.dtype(bool)


def _durations(xp: StandardOps, args: Any) -> tuple[Tensor, Tensor]:
    """The time that each token takes, and which tokens are real."""
    dtype = _checks.at_least_float32(_checks.as_array("durations", args.durations).dtype)
    raw = tensor(xp, args.durations, dtype)
    if args.mask is None:
        real = raw > 0
    else:
        real, complaint = tensor(xp, args.mask, _BOOL), "mask must have the shape of durations."
        raw = common.require_sizes(xp, real, raw, raw.ndim, complaint, raw)
        raw = xp.where(real, raw, 0)
    durations = at_most(xp, xp.where(real & (raw >= 0), raw, 0), 2.0**30)
    if args.check:
        complaint = "durations must be finite and not negative."
        durations = xp.require(lambda: (raw >= 0) & (raw < math.inf), complaint, durations)
    return durations, real


def _length(xp: StandardOps, args: Any, totals: Tensor) -> Size:
    if args.max_len is None and is_constant([args.durations, args.mask]):
        durations = _checks.as_array("durations", args.durations)
        mask = None if args.mask is None else _checks.as_array("mask", args.mask)
        return checks.fractional_length(durations, mask, None, args.check)
    return common.result_length(xp, totals, args.max_len)


def _delta(xp: StandardOps, args: Any, dtype: np.dtype) -> Tensor:
    delta = tensor(xp, args.delta, dtype)
    if is_constant(args.delta) or not args.check:
        return delta
    complaint = "delta must be finite and not negative."
    return xp.require(lambda: (delta >= 0) & (delta < math.inf), complaint, delta)


def gaussian_expand(xp: StandardOps, args: Any) -> list[Tensor]:
    durations, real = _durations(xp, args)
    x, axis, durations = common.sequence_first(
        xp, "encodings", args.encodings, args.axis, durations, tokens=True
    )
    dtype, batch = _checks.at_least_float32(dtype_of(xp, x)), durations.ndim - 1
    totals = common.rounded_sum(xp, durations, xp.sum, up=True)
    length = _length(xp, args, totals)

    # A spare frame, since oneDNN and XNNPACK fail on the empty tensors of a silent batch.
    spare = type(length) is not int or not length
    steps = xp.unsqueeze(xp.arange(length + 1 if spare else length), 1)
    centres = xp.cast(xp.cumsum(durations, batch) - xp.multiply(durations, 0.5), dtype)
    distance = xp.cast(steps, dtype) - xp.unsqueeze(centres, batch)
    energy, lowest = (
        xp.multiply(_delta(xp, args, dtype), -1) * (distance * distance),
        float(np.finfo(dtype).min),
    )
    energy = xp.where(energy > xp.constant(np.asarray(lowest / 2, dtype)), energy, lowest / 2)
    weights = xp.softmax(xp.where(xp.unsqueeze(real, batch), energy, lowest))

    # What lies under the mask may be NaN, and a weight of 0 would not hide it.
    x = xp.where(with_rank(xp, real, x.ndim), xp.cast(x, dtype), 0)
    sizes, channels = xp.shape(durations), xp.shape(x)[batch + 1 :]
    values = x if len(channels) == 1 else xp.reshape(x, [*sizes, product(xp, channels)])
    frames = xp.where(steps < with_rank(xp, totals, batch + 2), xp.matmul(weights, values), 0)
    if len(channels) != 1:
        frames = xp.reshape(frames, [*xp.shape(frames)[:-1], *channels])
    frames = moveaxis(xp, frames, batch, axis)
    frames = xp.slice(frames, axis, 0, -1, 1) if spare else frames
    if args.return_lengths:
        return [frames, at_most(xp, totals, xp.constant(length))]
    return [frames]
