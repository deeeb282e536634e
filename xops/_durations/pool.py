"""`pool_by_duration`: frames back to tokens, the transpose of `expand`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Shape,
    Spec,
    Tensor,
    adapter_of,
    apply,
    entry_point,
    fetch,
    publish,
    run_on_cpu,
)
from xops import _checks
from xops._durations import buckets, checks, cpu, kernels
from xops._durations.standard import pool as standard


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
    op, adapter = POOL if ignore is None else POOL_IGNORING, adapter_of(frames)
    if adapter is not None and adapter.NAME == "jax" and kernels.is_counted(frames.dtype):
        op = POOL_COUNTING
    return apply(op, PoolArgs(frames, durations, axis, reduce, ignore, check))[0]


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


def _checked(args: PoolArgs) -> tuple[PoolArgs, Shape]:
    """The arguments as a kernel takes them, and the result's shape."""
    frames, durations, axis, reduce, ignore, check = _read(args)
    durations, _ = checks.read_durations(durations, frames.shape[axis], check)
    shape = checks.refuse_long(frames, durations, axis, durations.shape[-1])
    return PoolArgs(frames, durations, axis, reduce, ignore, check), shape


def _exact(args: PoolArgs) -> Call:
    return Call(
        kernels.pool,
        (args.frames, args.durations, args.ignore),
        (args.axis, args.reduce == "mean"),
        deterministic=kernels.pool_in_order,
        output_sharding=checks.batch_sharding(args.frames.ndim, args.axis),
    )


def _plan(args: PoolArgs) -> Call:
    return _exact(_checked(args)[0])


def _flat(args: PoolArgs) -> buckets.Flat:
    return buckets.Flat(args.frames.shape, args.durations, args.axis, args.frames.shape[args.axis])


def _eager(args: PoolArgs) -> Call:
    args, shape = _checked(args)
    flat, mean = _flat(args), args.reduce == "mean"
    if not flat.fits:
        return _exact(args)
    return buckets.segment_sum(args.frames, args.durations, flat, args.ignore, mean, shape)


def _eager_gradient(
    args: PoolArgs, wanted: Sequence[str], cotangents: Sequence[Array]
) -> Call | None:
    args, _ = _checked(args._replace(check=False))
    flat, mean = _flat(args), args.reduce == "mean"
    if not flat.fits:
        return None
    return buckets.share(cotangents[0], args.durations, flat, args.frames, args.ignore, mean)


def _on_cpu(args: PoolArgs) -> Sequence[Array] | None:
    (frames, durations, axis, reduce, ignore, _), _ = _checked(args)
    if kernels.is_counted(frames.dtype):
        return None
    return cpu.segment_sum(frames, durations, axis, reduce == "mean", ignore)


def _gradient_on_cpu(
    args: PoolArgs, wanted: Sequence[str], cotangents: Sequence[Array]
) -> Sequence[Array] | None:
    args, _ = _checked(args._replace(check=False))
    (frames, durations, axis, reduce, ignore, _), (cotangent,) = args, cotangents
    if ignore is None:
        counts = durations.astype(_checks.INT64)
        found = cpu.expand(cotangent, counts, axis, frames.shape[axis], None, reduce == "mean")
        return found and [found[0]]
    if reduce == "sum" or not (flat := _flat(args)).fits:
        return None
    shares = cpu.segment_sum(frames, durations, axis, True, ignore, dividends=cotangent)
    return shares and run_on_cpu(
        buckets.share(shares[0], durations, flat, frames, ignore, mean=False)
    )


def _abstract_eval(args: PoolArgs) -> list[Spec]:
    frames, durations, axis, *_ = _read(args)
    dtype = _checks.INT64 if kernels.is_counted(frames.dtype) else frames.dtype
    return [Spec(checks.resized(frames.shape, axis, durations.shape[-1]), dtype)]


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
        _abstract_eval,
        wrt=("frames",),
        linear=True,
        eager=_eager,
        eager_vjp=_eager_gradient,
        cpu=_on_cpu,
        cpu_vjp=_gradient_on_cpu,
        on_rows=_on_rows,
        decomposition=standard.pool_by_duration,
    )
)
# Its gradient depends on the frames, which must then be kept.
POOL_IGNORING: Op = publish(dataclasses.replace(POOL, name="pool_ignoring", linear=False))
# JAX callers get these sums in their default integer type.
POOL_COUNTING: Op = publish(dataclasses.replace(POOL, name="pool_counting", indices=(0,)))
