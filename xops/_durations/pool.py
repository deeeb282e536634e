"""`pool_by_duration`: frames back to tokens, the transpose of `expand`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Array, Call, Op, Spec, Tensor, apply, entry_point, publish
from xops import _checks
from xops._durations import checks, kernels, padding, repeats, sizes, sums
from xops._durations.runs import MOST_ROWS, Runs, cut


@entry_point
def pool_by_duration(
    frames: Tensor,
    durations: Tensor,
    *,
    axis: int | None = None,
    reduce: str = "mean",
    ignore: Any = None,
    check: bool = True,
) -> Tensor:
    """The mean or sum of each token's frames: `(B, L, C), (B, T) -> (B, T, C)`.

    >>> xops.pool_by_duration([100.0, 0.0, 120.0, 0.0], [3, 1], ignore=0)
    array([110.,   0.])

    Args:
        frames: Starts with the batch axes of `durations`. Surplus and missing frames are left out.
        durations: As in `expand`.
        axis: The frame axis. By default the one after the batch axes.
        reduce: "mean", which needs real floats, or "sum". A token with no values gives 0.
        ignore: A value to leave out, such as 0 or NaN for unvoiced pitch.
        check: As in `expand`.
    """
    op = POOL if ignore is None else POOL_IGNORING
    return apply(op, frames, durations, axis, reduce, ignore, check)[0]


def _read(frames: Any, durations: Any, axis: Any, reduce: Any, ignore: Any) -> tuple[Any, ...]:
    frames = _checks.as_array("frames", frames)
    durations = checks.durations_array(durations)
    axis = checks.sequence_axis("frames", frames, durations, axis, tokens=False)
    mean = _checks.choice("reduce", reduce, ("mean", "sum")) == "mean"
    if mean:
        _checks.require_float("frames", frames)
    elif frames.dtype == bool:
        raise TypeError("frames has dtype bool; expected numbers. Cast it to an integer type.")
    if ignore is not None:
        ignore = checks.element("ignore", ignore, frames.dtype)
    return frames, durations, axis, mean, ignore


def _plan(*args: Any) -> Call:
    frames, durations, axis, mean, ignore = _read(*args[:-1])
    checks.frame_count(durations, frames.shape[axis], args[-1])
    checks.refuse_long(frames, durations, axis, durations.shape[-1])
    arrays = (frames, checks.for_kernel(durations), ignore)
    output_sharding = checks.batch_sharding(frames.ndim, axis)
    return Call(kernels.pool, arrays, (axis, mean), output_sharding=output_sharding)


def _results(*args: Any) -> list[Spec]:
    frames, durations, axis, _, _ = _read(*args[:-1])
    return [Spec(checks.resized(frames.shape, axis, durations.shape[-1]), frames.dtype)]


def _padded(frames: Array, counts: np.ndarray, axis: int, args: Sequence[Any]) -> list[Any]:
    batch, length = counts.ndim - 1, frames.shape[axis]
    tokens = sizes.bucket(counts.shape[-1], sizes.OCTAVES, least=16)
    shape = padding.padded_shape(frames.shape, batch, axis, sizes.bucket(length, least=16))
    counts = cut(counts, length)
    counts = padding.pad(counts, padding.padded_shape(counts.shape, batch, batch, tokens))
    return [padding.pad(frames, shape), counts, *args[2:-1], False]


def _runs(frames: Array, durations: np.ndarray, axis: int, check: bool) -> Runs | None:
    if 0 in frames.shape or not durations.size:
        return None
    runs = Runs(checks.host_counts(durations, check), frames.shape[axis])
    return runs if runs.frames < MOST_ROWS else None


def _on_host(*args: Any) -> list[np.ndarray] | None:
    frames, durations, axis, mean, ignore = _read(*args[:-1])
    runs = _runs(frames, durations, axis, args[-1])
    if runs is None:
        return None
    shape = checks.refuse_long(frames, durations, axis, runs.tokens)
    if axis == durations.ndim - 1:
        return [sums.add_up(frames, runs, ignore, mean, shape)]
    tokens = sums.add_up_across(frames, runs, axis, mean) if ignore is None else None
    if tokens is not None:
        return [tokens]
    padded = _padded(frames, runs.counts.reshape(durations.shape), axis, args)
    return [padding.run_padded(POOL, padded, shape)]


def _host_gradient(
    wanted: Sequence[int], cotangents: Sequence[np.ndarray], *args: Any
) -> list[np.ndarray] | None:
    frames, durations, axis, mean, ignore = _read(*args[:-1])
    runs = _runs(frames, durations, axis, check=False)
    if runs is None:
        return None
    (tokens,) = cotangents
    if ignore is not None or axis != durations.ndim - 1:
        padded = _padded(frames, runs.counts.reshape(durations.shape), axis, args)
        return padding.padded_gradients(POOL, padded, wanted, tokens, args)
    if mean:
        return [repeats.spread(tokens, runs, frames.shape)]
    return [repeats.repeat(tokens, runs, None, frames.shape)]


POOL: Op = publish(
    Op(
        "pool_by_duration",
        _plan,
        _results,
        linear=True,
        cpu=_on_host,
        cpu_vjp=_host_gradient,
        runtime_assert=lambda results, *args: checks.runtime_assert(args[1], args[-1]),
    )
)
# Its gradient depends on the frames, which must then be kept.
POOL_IGNORING = publish(dataclasses.replace(POOL, name="pool_ignoring", linear=False))
