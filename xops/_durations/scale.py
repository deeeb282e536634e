"""`scale_durations`: whole durations from predicted ones."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Spec,
    Tensor,
    apply,
    bounded,
    entry_point,
    fetch,
    publish,
)
from xops import _checks
from xops._buckets import MOST_ROWS, OCTAVES, bucket, result_bucket, vector
from xops._checks import INT64
from xops._durations import checks
from xops._durations import scale_kernels as kernels
from xops._durations.standard import scale as standard
from xops._padding import padded, padded_axes

_ZERO = np.zeros((), np.float32)


class ScaleArgs(NamedTuple):
    durations: Array
    scale: Any
    rounding: str
    min_duration: Any
    check: bool


@entry_point
def scale_durations(
    durations: Tensor,
    scale: Any = 1.0,
    *,
    rounding: str = "half_even",
    min_duration: int = 0,
    check: bool = True,
) -> Tensor:
    """Integer durations from `durations * scale`, computed in float32 as the toolkits do.

    >>> xops.scale_durations([1, 3, 5], 0.5)
    array([0, 2, 2])
    >>> xops.scale_durations([1, 3, 5], 0.5, rounding="half_up")
    array([1, 2, 3])

    Args:
        durations: `(*batch, T)`, finite and not negative.
        scale: A number, one for each row `(*batch,)`, or one for each token `(*batch, T)`.
        rounding: "half_even" (ESPnet, PaddleSpeech, Transformers), "half_up" (NeMo), "ceil"
            (VITS), or "cumulative", which rounds the running sum so that the total never drifts.
        min_duration: Applies last, to tokens whose input is above 0, so padding stays padding.
            With "cumulative", the frames come from the row's other tokens, if they have enough.
        check: If False, or if traced, negatives and NaN give 0, and huge values stop below 2**31.
    """
    return apply(SCALE, ScaleArgs(durations, scale, rounding, min_duration, check))[0]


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


def _single(x: Array) -> Array:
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
        where = _checks.place("scale", index)
        raise ValueError(f"{where} is {scale[index]}; expected a finite number, 0 or more.")
    largest = (durations.astype(np.float64) * _per_token(scale, durations)).max()
    if largest > checks.MOST_FRAMES:
        raise ValueError(f"durations * scale reaches {largest:g}; expected under 2**31 frames.")


def _per_token(scale: np.ndarray, durations: np.ndarray) -> np.ndarray:
    return scale[..., None] if 0 < scale.ndim < durations.ndim else scale


@bounded(256, typed=True)
def _plain_options(scale: float, rounding: str, minimum: int) -> tuple[Array, Array]:
    _, factor, least = _read(ScaleArgs([], scale, rounding, minimum, check=False))
    return _single(factor), least


def _plan(args: ScaleArgs) -> Call:
    if (
        type(args.scale) in (int, float)
        and type(args.min_duration) is int
        and type(args.rounding) is str
    ):
        durations = checks.durations_array(args.durations)
        scale, minimum = _plain_options(args.scale, args.rounding, args.min_duration)
    else:
        durations, scale, minimum = _read(args)
    durations, scale = _single(durations), _single(scale)
    on_host = type(durations) is type(scale) is np.ndarray
    if args.check and on_host:
        _refuse_bad(durations, scale)
    elif args.check:
        # A trace cannot raise, but one of the two may be on the host.
        _refuse_bad(*(x if type(x) is np.ndarray else _ZERO for x in (durations, scale)))

    def check(is_good: np.ndarray) -> None:
        if not is_good:
            _refuse_bad(_single(fetch(durations)), _single(fetch(scale)))

    in_kernel = bool(args.check) and not on_host
    return Call(
        kernels.scale,
        (durations, scale, minimum),
        (args.rounding, in_kernel),
        check=check if in_kernel else None,
        output_sharding=checks.batch_sharding(durations.ndim, durations.ndim - 1),
    )


def _eager(args: ScaleArgs) -> Call:
    call = _plan(args)
    durations, scale, minimum = call.arrays
    shape, count = durations.shape, math.prod(durations.shape)
    if not 0 < count < MOST_ROWS:
        return call
    if args.rounding != "cumulative" and not scale.ndim:
        size = result_bucket(count, INT64.itemsize, OCTAVES, 256)
        first, last, rows = vector(durations, size)
        counts = None if last is None else np.array((rows, count), np.int32)
        arrays = (first, last, counts, scale, minimum)
        return Call(kernels.scale_flat, arrays, (size, *call.static), [(shape, INT64)], call.check)
    batch = len(shape) - 1
    axes = padded_axes(shape, batch, batch, bucket(shape[-1], OCTAVES, 16 if count < 4096 else 1))
    # An axis that the scale is broadcast along keeps its length of 1.
    scale_axes = tuple([size if n > 1 else None for size, n in zip(axes, scale.shape)])  # noqa: B905
    return padded(call, [axes, scale_axes or None, None], [(shape, INT64, len(shape))])


def _on_rows(args: ScaleArgs, local: Callable[[Any], Any], first_row: int) -> LocalCall | None:
    if args.durations.ndim < 2:
        return None
    scale = local(args.scale) if _checks.rank_of(args.scale) else args.scale
    return SCALE, args._replace(scale=scale), args.check


SCALE: Op = publish(
    Op(
        "scale_durations",
        ScaleArgs,
        _plan,
        lambda args: [Spec(_read(args)[0].shape, INT64)],
        indices=(0,),
        eager=_eager,
        on_rows=_on_rows,
        decomposition=standard.scale_durations,
    )
)
