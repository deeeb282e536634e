"""`pool_by_duration`: frames back to tokens, the transpose of `expand`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Route,
    Spec,
    Tensor,
    adapter_of,
    apply,
    entry_point,
    fetch,
    publish,
)
from xops import _checks
from xops._buckets import Rows
from xops._durations import checks
from xops._durations.batch import Batch
from xops._durations.segment_sum import Summation, repeat, segment_sum
from xops._durations.segments import Segments
from xops._durations.standard import pool as standard
from xops._kernels import index_dtype, widened


class PoolArgs(NamedTuple):
    frames: Array
    durations: Array
    axis: Any
    reduce: str
    ignore: Any
    check: bool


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
        reduce: "mean", which needs real floats, or "sum". A token with no values gives 0. Sums of
            bool, or of integers under 32 bits, have the type of lengths.
        ignore: A value to leave out, such as 0 or NaN for unvoiced pitch.
        check: As in `expand`.
    """
    args = PoolArgs(frames, durations, axis, reduce, ignore, check)
    return apply(op_for(frames, ignore), args)[0]


def op_for(frames: Tensor, ignore: Any) -> Op:
    adapter = adapter_of(frames)
    if adapter is not None and adapter.NAME == "jax" and _would_wrap(frames.dtype):
        return POOL_COUNTING
    return POOL if ignore is None else POOL_IGNORING


def _would_wrap(dtype: np.dtype) -> bool:
    """Whether sums of this type would soon wrap, and so are made in the type of lengths."""
    return dtype.kind in "biu" and dtype.itemsize < 4


def _is_kept(frames: jax.Array, ignore: jax.Array) -> jax.Array:
    ignore = ignore.astype(frames.dtype)
    return (frames != ignore) & ~(jnp.isnan(frames) & jnp.isnan(ignore))


def _mean(
    totals: jax.Array, segments: Segments, how: Summation, frames: Rows, ignore: jax.Array | None
) -> jax.Array:
    """`totals` over the number of values that each token has."""
    if ignore is None:
        counts = jnp.expand_dims(segments.counts, range(segments.counts.ndim, totals.ndim))
    else:
        ones = frames.map(lambda x: _is_kept(x, ignore).astype(jnp.int32))
        counts = segment_sum(ones, segments, how)
    return totals / jnp.maximum(counts, 1).astype(totals.dtype)


def _kernel(
    segments: Segments, how: Summation, frames: Rows, ignore: jax.Array | None, mean: bool
) -> tuple[jax.Array]:
    dtype = index_dtype() if _would_wrap(frames.dtype) else frames.dtype

    def term(x: jax.Array) -> jax.Array:
        value = widened(x.astype(dtype))
        return value if ignore is None else jnp.where(_is_kept(x, ignore), value, 0)

    totals = segment_sum(frames.map(term), segments, how)
    return ((_mean(totals, segments, how, frames, ignore) if mean else totals).astype(dtype),)


def _gradient_kernel(
    segments: Segments,
    how: Summation,
    cotangent: Rows,
    frames: Rows,
    ignore: jax.Array | None,
    mean: bool,
) -> tuple[jax.Array]:
    """Each frame's share of its token's cotangent. Only `ignore` needs the frames themselves."""
    if mean:
        totals = widened(cotangent.leading(segments.counts.shape))
        shares = _mean(totals, segments, how, frames, ignore).astype(cotangent.dtype)
        cotangent = Rows(lax.optimization_barrier(shares.reshape(-1, shares.shape[-1])))
    gradient = repeat(cotangent, segments, how)
    if ignore is None:
        return (gradient,)
    return (jnp.where(_is_kept(frames.leading(segments.frame_tokens.shape), ignore), gradient, 0),)


def _read(args: PoolArgs) -> PoolArgs:
    frames = _checks.as_array("frames", args.frames)
    durations = checks.durations_array(args.durations)
    axis = checks.sequence_axis("frames", frames, durations, args.axis, tokens=False)
    if _checks.choice("reduce", args.reduce, ("mean", "sum")) == "mean":
        _checks.require_float("frames", frames)
    ignore = (
        None
        if args.ignore is None
        else checks.element("ignore", args.ignore, frames.dtype, args.check)
    )
    return PoolArgs(frames, durations, axis, args.reduce, ignore, args.check)


def _result(args: PoolArgs) -> Spec:
    """For arguments that have been read."""
    dtype = _checks.INT64 if _would_wrap(args.frames.dtype) else args.frames.dtype
    return Spec(checks.resized(args.frames.shape, args.axis, args.durations.shape[-1]), dtype)


def _batch(args: PoolArgs, route: Route) -> Batch:
    durations, _ = checks.read_durations(args.durations, args.frames.shape[args.axis], args.check)
    return Batch(args.frames.shape, durations, args.axis, route)


def _plan(args: PoolArgs, route: Route) -> Call:
    args = _read(args)
    batch, result, static = _batch(args, route), _result(args), (args.reduce == "mean",)
    checks.checked_shape(args.frames, args.durations, args.axis, args.durations.shape[-1])
    if not batch.is_bucketed:
        return batch.exact_call(_kernel, args.frames, args.ignore, static)
    arrays, results = (batch.frames(args.frames), args.ignore), [(result.shape, result.dtype)]
    return batch.bucketed_call(_kernel, arrays, static, results, "tokens", "sums")


def _plan_gradient(
    args: PoolArgs, wanted: Sequence[str], cotangents: Sequence[Array], route: Route
) -> Call | None:
    args = _read(args._replace(check=False))
    batch, mean = _batch(args, route), args.reduce == "mean"
    if not batch.is_bucketed:
        return None
    frames = None if args.ignore is None else batch.frames(args.frames)
    return batch.bucketed_call(
        _gradient_kernel,
        (batch.tokens(cotangents[0]), frames, args.ignore),
        (mean,),
        [(args.frames.shape, args.frames.dtype)],
        "frames",
        "sums" if mean and frames is not None else "counts",
    )


def _on_rows(args: PoolArgs, local: Callable[[Any], Any], first_row: int) -> LocalCall | None:
    if _checks.rank_of(args.durations) < 2:
        return None
    if args.check:
        # Each process checks all the durations, so that all raise or none.
        checks.host_counts(checks.durations_array(fetch(args.durations)), check=True)
    op = POOL if args.ignore is None else POOL_IGNORING
    return op, args._replace(durations=local(args.durations)), False


POOL: Op = publish(
    Op(
        "pool_by_duration",
        PoolArgs,
        _plan,
        lambda args: [_result(_read(args))],
        vjp=_plan_gradient,
        decomposition=standard.pool_by_duration,
        on_rows=_on_rows,
        wrt=("frames",),
        linear=True,
    )
)
# Its gradient depends on the frames, which must then be kept.
POOL_IGNORING: Op = publish(dataclasses.replace(POOL, name="pool_ignoring", linear=False))
# JAX callers get these sums in their default integer type.
POOL_COUNTING: Op = publish(dataclasses.replace(POOL, name="pool_counting", indices=(0,)))
