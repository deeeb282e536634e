"""`expand`: the length regulator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import (
    Array,
    Call,
    Op,
    Spec,
    Tensor,
    aligned_copy,
    apply,
    entry_point,
    is_float,
    publish,
)
from xops import _checks
from xops._durations import checks, kernels, padding, repeats, sizes, sums
from xops._durations.runs import MOST_ROWS, Runs
from xops.export._standard_ops import decomposition


@entry_point
def expand(
    encodings: Tensor,
    durations: Tensor,
    *,
    max_len: int | None = None,
    axis: int | None = None,
    pad_value: Any = 0,
    return_lengths: bool = False,
    check: bool = True,
) -> Any:
    """Repeats token `t` `durations[..., t]` times: `(B, T, C), (B, T) -> (B, L, C)`.

    >>> xops.expand(np.array([[1, 2, 3], [4, 5, 6]]), [[2, 0, 1], [1, 1, 0]])
    array([[1, 1, 3],
           [4, 5, 0]])

    Args:
        encodings: Starts with the batch axes of `durations`, and may have any further axes.
        durations: `(*batch, T)` integers or whole floats, none negative.
        max_len: The length to pad or cut to. By default the longest row's; required under jit.
        axis: The token axis. By default the one after the batch axes; -1 serves `(B, C, T)`.
        pad_value: What output_sharding a short row.
        return_lengths: Whether to return `(frames, lengths)`, with the lengths capped at `L`.
        check: If False, or if the durations are traced, fractions are cut and negatives are 0.
    """
    results = apply(EXPAND, encodings, durations, max_len, axis, pad_value, return_lengths, check)
    return (results[0], results[1]) if return_lengths else results[0]


def _read(encodings: Any, durations: Any, axis: Any) -> tuple[Array, Array, int]:
    encodings = _checks.as_array("encodings", encodings)
    durations = checks.durations_array(durations)
    axis = checks.sequence_axis("encodings", encodings, durations, axis, tokens=True)
    return encodings, durations, axis


def _fill(pad: Any, dtype: np.dtype) -> Array | None:
    return None if type(pad) is int and pad == 0 else checks.element("pad_value", pad, dtype)


def _plan(
    encodings: Any, durations: Any, max_len: Any, axis: Any, pad: Any, lengths: Any, check: Any
) -> Call:
    encodings, durations, axis = _read(encodings, durations, axis)
    checked = _fill(pad, encodings.dtype)
    # A float tensor may need a gradient, so it goes on as it is, for the kernel to cast.
    pad = pad if isinstance(pad, np.ndarray) and is_float(pad.dtype) else checked
    length = checks.frame_count(durations, max_len, check)
    checks.refuse_long(encodings, durations, axis, length)
    return Call(
        kernels.expand,
        (encodings, checks.for_kernel(durations), pad),
        (length, axis, bool(lengths)),
        output_sharding=checks.batch_sharding(encodings.ndim, axis),
    )


def _results(
    encodings: Any, durations: Any, max_len: Any, axis: Any, pad: Any, lengths: Any, check: Any
) -> list[Spec]:
    encodings, durations, axis = _read(encodings, durations, axis)
    length = checks.graph_length(durations, max_len, check)
    frames = Spec(checks.resized(encodings.shape, axis, length), encodings.dtype)
    return [frames, Spec(durations.shape[:-1], _checks.INT64)] if lengths else [frames]


def _padded(encodings: Array, counts: np.ndarray, axis: int, length: int) -> list[Any]:
    batch = counts.ndim - 1
    tokens = sizes.bucket(counts.shape[-1], sizes.OCTAVES, least=16)
    return [
        padding.pad(encodings, padding.padded_shape(encodings.shape, batch, axis, tokens)),
        padding.pad(counts, padding.padded_shape(counts.shape, batch, batch, tokens)),
        *(sizes.bucket(length, least=16), axis, 0, False, False),
    ]


def _on_host(
    encodings: Any, durations: Any, max_len: Any, axis: Any, pad: Any, lengths: Any, check: Any
) -> list[np.ndarray] | None:
    encodings, durations, axis = _read(encodings, durations, axis)
    if not encodings.size:
        return None
    counts = checks.host_counts(durations, check)
    runs = Runs(counts, checks.fixed_length(max_len))
    if not 0 < runs.frames < MOST_ROWS:
        return None
    shape = checks.refuse_long(encodings, counts, axis, runs.length)
    fill = _fill(pad, encodings.dtype)
    series = math.prod(shape[counts.ndim - 1 : axis])
    if series == 1:
        frames = repeats.repeat(encodings, runs, fill, shape)
    elif series * max(runs.frames, counts.size) < MOST_ROWS:
        frames = repeats.repeat_across(encodings, runs, series, fill, shape)
    else:
        return None
    return [frames, aligned_copy(runs.lengths.reshape(counts.shape[:-1]))] if lengths else [frames]


def _host_gradient(
    wanted: Sequence[int], cotangents: Sequence[np.ndarray], *args: Any
) -> list[np.ndarray] | None:
    encodings, durations, axis = _read(args[0], args[1], args[3])
    (frames,) = cotangents
    if tuple(wanted) != (0,) or not frames.size or 0 in encodings.shape:
        return None
    counts = checks.host_counts(durations, check=False)
    runs = Runs(counts, frames.shape[axis])
    if runs.frames >= MOST_ROWS:
        return None
    if axis == counts.ndim - 1:
        return [sums.add_up(frames, runs, None, False, encodings.shape)]
    gradient = sums.add_up_across(frames, runs, axis, mean=False)
    if gradient is not None:
        return [gradient]
    padded = _padded(encodings, counts, axis, frames.shape[axis])
    return padding.padded_gradients(EXPAND, padded, wanted, frames, args)


EXPAND: Op = publish(
    Op(
        "expand",
        _plan,
        _results,
        wrt=lambda *args: (0, 4),
        linear=True,
        indices=(1,),
        cpu=_on_host,
        cpu_vjp=_host_gradient,
        runtime_assert=lambda results, *args: checks.runtime_assert(args[1], args[-1]),
        decomposition=decomposition("expand"),
    )
)
