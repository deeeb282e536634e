"""Ops in torch operators that become standard ONNX ones, with no loop and no fixed size.

ONNX cannot raise, so bad durations act as they do under `check=False`.
"""

from typing import Any

import torch
from torch import Tensor

from xops._checks import axis_of, choice
from xops._durations.checks import ROUNDINGS, token_axis
from xops._slicing.bounds import read_bounds


def _tensor(value: Any, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, device=like.device)


def expand(
    encodings: Tensor, durations: Any, max_len: Any, axis: Any, pad: Any, lengths: bool, _: bool
) -> tuple[Tensor, ...]:
    counts = _tensor(durations, encodings).long().clamp(min=0)
    if not counts.ndim:
        counts = counts.expand(encodings.shape[token_axis(encodings, axis)])
    batch = counts.ndim - 1
    axis = batch if axis is None else axis_of("axis", axis, encodings.ndim)
    ends, totals = counts.cumsum(-1), counts.sum(-1)
    steps = torch.arange(totals.max() if max_len is None else max_len, device=encodings.device)
    length = steps.shape[0]

    # A frame's token is the number of tokens that have ended by then.
    ends = ends.reshape(-1, ends.shape[-1]).clamp(max=length)
    marks = ends.new_zeros(ends.shape[0], length + 1).scatter_add(1, ends, torch.ones_like(ends))
    tokens = marks.cumsum(1)[:, :-1]

    # One more token in each row holds the padding, and one Gather does the rest.
    rows = encodings.movedim(axis, batch)
    fill = torch.zeros_like(rows.narrow(batch, 0, 1)) + _tensor(pad, rows).to(rows.dtype)
    rows = torch.cat([rows, fill], batch)
    firsts = torch.arange(tokens.shape[0], device=rows.device)[:, None] * rows.shape[batch]
    index = (tokens + firsts).reshape(*counts.shape[:-1], length)
    frames = rows.flatten(0, batch)[index].movedim(batch, axis)
    return (frames, totals.clamp(max=length)) if lengths else (frames,)


def scale_durations(
    durations: Tensor, scale: Any, rounding: str, minimum: Any, _: bool
) -> tuple[Tensor]:
    factor = _tensor(scale, durations).float()
    if 0 < factor.ndim < durations.ndim:
        factor = factor[..., None]
    scaled = durations.float().clamp(min=0) * factor.clamp(min=0)
    if choice("rounding", rounding, ROUNDINGS) == "cumulative":
        ends = scaled.double().cumsum(-1).float().round().long()
        counts = ends - torch.nn.functional.pad(ends, (1, 0))[..., :-1]
    elif rounding == "half_up":
        counts = (scaled + 0.5).floor().long()
    else:
        counts = (scaled.ceil() if rounding == "ceil" else scaled.round()).long()
    return (torch.where(durations > 0, counts.clamp(min=minimum), counts),)


def select(x: Tensor, dim: int, index: Any) -> tuple[Tensor]:
    if isinstance(index, Tensor):
        return (x.index_select(dim, index.reshape(1)).squeeze(dim),)
    return (x.select(dim, index),)


def strided_slice(x: Tensor, *given: Any) -> tuple[Tensor]:
    for axis, (start, end, stride) in read_bounds(x.ndim, *given).items():
        if stride < 0:
            # Runtimes disagree with Python on negative steps, but not on their mirror image.
            x = x.flip(axis)
            start, end = (None if bound is None else -1 - bound for bound in (start, end))
        x = x[(slice(None),) * axis + (slice(start, end, abs(stride)),)]
    return (x,)
