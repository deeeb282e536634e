"""`scale_durations`: whole durations from predicted ones."""

import math
from collections.abc import Callable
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
    Planned,
    Route,
    Spec,
    Tensor,
    apply,
    entry_point,
    fetch,
    publish,
)
from xops import _checks, _u64
from xops._buckets import COARSE, MOST_ROWS, OCTAVES, bucket, pack_and_crop, padded
from xops._checks import INT64
from xops._durations import checks
from xops._durations.standard import scale as standard
from xops._kernels import index_dtype

_ZERO = np.zeros((), np.float32)


class ScaleArgs(NamedTuple):
    durations: Array
    scale: Any
    rounding: str
    min_duration: Any
    check: bool
    total: Any = None


@entry_point
def scale_durations(
    durations: Tensor,
    scale: Any = 1.0,
    *,
    rounding: str = "half_even",
    min_duration: int = 0,
    total: Any = None,
    check: bool = True,
) -> Tensor:
    """Integer durations from `durations * scale`, computed in float32 as the toolkits do.

    >>> xops.scale_durations([1, 3, 5], 0.5)
    array([0, 2, 2])
    >>> xops.scale_durations([1, 3, 5], 0.5, rounding="half_up")
    array([1, 2, 3])
    >>> xops.scale_durations([1, 3, 5], total=20)
    array([ 2,  7, 11])

    Args:
        durations: `(*batch, T)`, finite and not negative.
        scale: A number, one for each row `(*batch,)`, or one for each token `(*batch, T)`.
        rounding: "half_even" (ESPnet, PaddleSpeech, Transformers), "half_up" (NeMo), "ceil"
            (VITS), or "cumulative", which rounds the running sum so that the total never drifts.
            That sum is the float32 nearest to the exact one, and so the same on every device.
        min_duration: Applies last, to tokens whose input is above 0, so padding stays padding.
            With "cumulative", the frames come from the tokens that follow, or at the row's end from
            those before, if they have enough.
        total: The frames that a row is to have: a number, or one for each row. Each token above 0
            gets `min_duration`, and the rest is shared in proportion to `durations * scale`, by
            cumulative rounding whatever `rounding` is.
        check: If False, or if traced, negatives and NaN give 0, and huge values stop below 2**31.
            A row that cannot have its `total` gets `min_duration` alone.
    """
    return apply(SCALE, ScaleArgs(durations, scale, rounding, min_duration, check, total))[0]


def _kernel(
    durations: jax.Array,
    scale: jax.Array,
    minimum: jax.Array,
    total: jax.Array | None,
    rounding: str,
    with_status: bool,
) -> tuple[jax.Array, ...]:
    """The counts, and as a status, whether the input was good."""
    durations, scale = (lax.stop_gradient(x.astype(jnp.float32)) for x in (durations, scale))
    scale = _per_token(scale, durations)
    product = durations * scale
    is_good = jnp.all((durations >= 0) & (scale >= 0) & (product < 2.0**31)) & (minimum >= 0)
    scaled = jnp.where((scale > 0) & (product > 0), jnp.minimum(product, checks.LONGEST), 0)
    if total is not None:
        counts, fits = _shared(scaled, durations > 0, jnp.maximum(minimum, 0), total[..., None])
        is_good &= fits
    elif rounding == "cumulative":
        counts = jnp.diff(_u64.rounded_running_sum(scaled, jnp.round), prepend=jnp.uint32(0))
        counts = _with_minimum(counts, durations > 0, jnp.maximum(minimum, 0).astype(jnp.uint32))
    elif rounding == "half_up":
        counts = jnp.floor(scaled + 0.5)
    else:
        counts = jnp.ceil(scaled) if rounding == "ceil" else jnp.round(scaled)
    counts = counts.astype(index_dtype())
    counts = jnp.where(durations > 0, jnp.maximum(counts, minimum.astype(counts.dtype)), counts)
    return (counts, is_good) if with_status else (counts,)


def _shared(
    weights: jax.Array, real: jax.Array, minimum: jax.Array, total: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The counts that add up to `total`, and whether every row has such."""
    wanted = lax.stop_gradient(total).astype(jnp.float32)
    is_count = (wanted >= 0) & (wanted < 2.0**31)
    frames, minimum = jnp.where(is_count, total, 0).astype(jnp.uint32), minimum.astype(jnp.uint32)
    tokens = real.sum(-1, jnp.uint32, keepdims=True)
    sums = _u64.running_sum(_u64.from_float(weights))
    whole = _u64.U64(*(jnp.sum(word[..., -1:], -1, jnp.uint32, keepdims=True) for word in sums))
    rest, has_weight = frames - minimum * tokens, (whole.high | whole.low) > 0
    fits = (tokens == 0) | (minimum <= frames // jnp.maximum(tokens, 1))
    fits &= is_count & (has_weight | (rest == 0)) & (sums.high >> 31 == 0).all(-1, keepdims=True)
    ends = jnp.where(fits & has_weight, _u64.share(rest, sums, whole), 0)
    counts = jnp.diff(ends, prepend=jnp.uint32(0)) + minimum * real
    return counts, (fits & (wanted == jnp.floor(wanted))).all()


def _with_minimum(counts: jax.Array, real: jax.Array, minimum: jax.Array) -> jax.Array:
    """Keeps each row's total. A short token takes its frames from the tokens that follow it, or at
    the row's end from those before. If the minimum does not fit, every real token gets just that.
    """
    ends, tokens = (jnp.cumsum(x, -1, dtype=jnp.uint32) for x in (counts, real))
    # The frames that the tokens so far have above their minimum, which must never fall.
    fits = minimum <= ends[..., -1:] // jnp.maximum(tokens[..., -1:], 1)
    spare = jnp.where(fits, ends - jnp.minimum(ends, minimum * tokens), 0)
    spare = jnp.minimum(lax.cummax(spare, spare.ndim - 1), spare[..., -1:])
    # A total of 2**32 frames or more has wrapped, and cannot be kept.
    has_wrapped = (ends < counts).any(-1, keepdims=True)
    return jnp.where(has_wrapped, counts, jnp.diff(spare, prepend=jnp.uint32(0)) + minimum * real)


def _read(args: ScaleArgs) -> tuple[Array, Array, Array]:
    durations, minimum = checks.durations_array(args.durations), args.min_duration
    scale = _checks.as_array("scale", args.scale)
    _checks.require_real("scale", scale)
    _checks.choice("rounding", args.rounding, checks.ROUNDINGS)
    if scale.ndim:
        wanted = durations.shape[: scale.ndim]
        have = [w if type(n) is int and n == 1 else n for n, w in zip(scale.shape, wanted)]  # noqa: B905
        if not 0 <= durations.ndim - scale.ndim <= 1 or _checks.differ(have, wanted):
            raise ValueError(
                f"scale has shape {scale.shape}; expected a number, {durations.shape[:-1]} for "
                f"each row, or {durations.shape} for each token. Axes of length 1 broadcast."
            )
    if _checks.is_concrete(minimum) and not _checks.is_symbolic_size(minimum):
        minimum = _checks.count("min_duration", minimum)
        if minimum > checks.MOST_FRAMES:
            raise ValueError(f"min_duration is {minimum}; expected under 2**31.")
        minimum = np.array(minimum, np.int32)
    return durations, scale, minimum


def _read_total(args: ScaleArgs, durations: Array) -> Array:
    if args.total is None:
        return None
    total, batch = _checks.as_array("total", args.total), durations.shape[:-1]
    _checks.require_real("total", total)
    if total.ndim and _checks.differ(total.shape, batch):
        raise ValueError(
            f"total has shape {total.shape}; expected a number, or one for each row: {batch}."
        )
    if type(total) is not np.ndarray:
        return total
    frames = total.astype(np.float64)
    is_count = (frames >= 0) & (frames <= checks.LONGEST)
    if args.check and (is_bad := ~is_count | (frames != np.floor(frames))).any():
        index = _checks.first_where(is_bad)
        raise ValueError(
            f"{_checks.entry('total', index)} is {total[index]}; expected a whole number of "
            "frames, from 0 to under 2**31. Round it."
        )
    return np.where(is_count, frames, -1).astype(np.int32)


def _refuse_unfit(args: ScaleArgs) -> None:
    durations, scale, minimum = _read(args)
    total = _read_total(args, durations)
    weights = _as_float32(durations) * _per_token(_as_float32(scale), durations)
    sums = np.floor(weights.astype(np.float64) * _u64.WORD).sum(-1) / _u64.WORD
    rest = total - (durations > 0).sum(-1) * int(minimum)
    for is_bad, complaint in (
        (rest < 0, "has too many tokens for min_duration to fit in its total. Raise the total"),
        ((rest > 0) & (sums == 0), "has no duration above 0 to stretch. Give it a total of 0"),
        (sums >= 2**31, "adds up to 2**31 or more; expected less. Lower the scale"),
    ):
        if is_bad.any():
            raise ValueError(
                f"{_checks.row('durations', _checks.first_where(is_bad))} {complaint}."
            )


def _as_float32(x: Array) -> Array:
    if not isinstance(x, np.ndarray) or x.dtype == np.float32:
        return x
    if x.dtype != np.float64 or (not x.ndim and -1e38 < x.item() < 1e38):
        return x.astype(np.float32)
    with np.errstate(over="ignore"):
        return x.astype(np.float32)


def _extremes(x: np.ndarray) -> tuple[float, float]:
    """NaN if there is one. On small arrays, `min` and `max` take three times as long."""
    return x.item(x.argmin()), x.item(x.argmax())


def _refuse_bad(durations: np.ndarray, scale: np.ndarray) -> None:
    if not durations.size:
        return
    (shortest, longest), (low, high) = _extremes(durations), _extremes(scale)
    if shortest >= 0 and low >= 0 and longest * high < 2**30:
        return
    checks.refuse_bad(durations, fractional=True)
    bad = ~((scale >= 0) & np.isfinite(scale))
    if bad.any():
        index = _checks.first_where(bad)
        where = _checks.entry("scale", index)
        raise ValueError(f"{where} is {scale[index]}; expected a finite number, 0 or more.")
    largest = (durations.astype(np.float64) * _per_token(scale, durations)).max()
    if largest > checks.MOST_FRAMES:
        raise ValueError(f"durations * scale reaches {largest:g}; expected under 2**31 frames.")


def _per_token(scale: Array, durations: Array) -> Array:
    return scale[..., None] if 0 < scale.ndim < durations.ndim else scale


def _exact_call(args: ScaleArgs) -> Call:
    durations, scale, minimum = _read(args)
    durations, scale = _as_float32(durations), _as_float32(scale)
    total = _read_total(args, durations)
    on_host = type(durations) is type(scale) is np.ndarray
    if total is not None:
        on_host &= type(total) is type(minimum) is np.ndarray
    if args.check and on_host:
        _refuse_bad(durations, scale)
        if total is not None:
            _refuse_unfit(args)
    elif args.check:
        # A trace cannot raise, but one of the two may be on the host.
        _refuse_bad(*(x if type(x) is np.ndarray else _ZERO for x in (durations, scale)))

    def check(is_good: np.ndarray) -> None:
        if not is_good:
            _refuse_bad(_as_float32(fetch(durations)), _as_float32(fetch(scale)))
            if total is not None:
                _refuse_unfit(ScaleArgs(*map(fetch, args)))

    in_kernel = bool(args.check) and not on_host
    return Call(
        _kernel,
        (durations, scale, minimum, total),
        (args.rounding, in_kernel),
        check=check if in_kernel else None,
        output_sharding=checks.batch_sharding(durations.ndim, durations.ndim - 1),
    )


def _plan(args: ScaleArgs, route: Route) -> Planned:
    call = _exact_call(args)
    durations, scale, minimum, total = call.arrays
    shape = durations.shape
    if route is Route.TRACE or not 0 < math.prod(shape) < MOST_ROWS:
        return call
    tokens = bucket(shape[-1], OCTAVES, 16 if math.prod(shape) < 4096 else 1)
    buckets = {0: bucket(shape[0], COARSE), len(shape) - 1: tokens}
    # An axis that the scale is broadcast along keeps its length of 1.
    scale_buckets = {i: n for i, n in buckets.items() if i < scale.ndim and scale.shape[i] > 1}
    if type(total) is np.ndarray:
        total = np.broadcast_to(total, shape[:-1]).copy()  # The rows of padding need a total of 0.
    total = padded(total, {0: buckets[0]} if _checks.rank_of(total) else {})
    arrays = (padded(durations, buckets), padded(scale, scale_buckets), minimum, total)
    return pack_and_crop(call._replace(arrays=arrays, results=[(shape, INT64)]), [shape], route)


def _on_rows(args: ScaleArgs, local: Callable[[Any], Any], first_row: int) -> LocalCall | None:
    if args.durations.ndim < 2:
        return None
    scale, total = (local(x) if _checks.rank_of(x) else x for x in (args.scale, args.total))
    return SCALE, args._replace(scale=scale, total=total), args.check


def _specs(args: ScaleArgs) -> list[Spec]:
    durations = _read(args)[0]
    _read_total(args, durations)
    return [Spec(durations.shape, INT64)]


SCALE: Op = publish(
    Op(
        "scale_durations",
        ScaleArgs,
        _plan,
        _specs,
        decomposition=standard.scale_durations,
        on_rows=_on_rows,
        indices=(0,),
    )
)
