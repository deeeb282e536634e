"""`scale_durations`: whole durations from predicted ones."""

from typing import Any

import numpy as np

from interop._extend import (
    Array,
    Call,
    Op,
    Spec,
    Tensor,
    apply,
    entry_point,
    fetch,
    peek,
    publish,
    run_on_cpu,
)
from xops import _checks
from xops._durations import checks, padding, sizes
from xops._durations import rounding as kernels
from xops.export._standard_ops import decomposition

ROUNDINGS = ("half_even", "half_up", "ceil", "cumulative")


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
        check: If False, or if traced, negatives and NaN give 0, and huge values stop below 2**31.
    """
    return apply(SCALE, durations, scale, rounding, min_duration, check)[0]


def _read(durations: Any, scale: Any, rounding: Any, minimum: Any) -> tuple[Array, Array, Array]:
    durations = checks.durations_array(durations)
    scale = _checks.as_array("scale", scale)
    _checks.require_real("scale", scale)
    _checks.choice("rounding", rounding, ROUNDINGS)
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


def _plan(durations: Any, scale: Any, rounding: Any, minimum: Any, check: Any) -> Call:
    durations, scale, minimum = _read(durations, scale, rounding, minimum)
    arrays = (_single(durations), _single(scale), minimum)
    if check and all(map(_checks.is_concrete, arrays)):
        on_host = isinstance(durations, np.ndarray) and isinstance(scale, np.ndarray)
        if on_host or not peek(kernels.scales_cleanly, *arrays)[0]:
            _refuse_bad(*(_single(fetch(x)) for x in arrays[:2]))
    output_sharding = checks.batch_sharding(durations.ndim, durations.ndim - 1)
    return Call(kernels.scale, arrays, (rounding,), output_sharding=output_sharding)


def _on_host(
    durations: Any, scale: Any, rounding: Any, minimum: Any, check: Any
) -> list[np.ndarray] | None:
    durations, scale, minimum = _read(durations, scale, rounding, minimum)
    durations, scale, shape = _single(durations), _single(scale), durations.shape
    if check:
        _refuse_bad(durations, scale)
    if scale.ndim:
        scale = np.broadcast_to(_per_token(scale, durations), shape)
    if rounding == "cumulative":
        tokens = sizes.bucket(shape[-1], sizes.OCTAVES, least=16)
        size = padding.padded_shape(shape, len(shape) - 1, len(shape) - 1, tokens)
        arrays = (padding.pad(durations, size), padding.pad(scale, size) if scale.ndim else scale)
        return [padding.crop(run_on_cpu(kernels.scale, (*arrays, minimum), (rounding,))[0], shape)]
    size = (sizes.bucket(durations.size, sizes.OCTAVES, least=256),)
    flat = padding.pad(durations.ravel(), size)
    scale = padding.pad(scale.ravel(), size) if scale.ndim else scale
    return run_on_cpu(kernels.scale, (flat, scale, minimum), (rounding,), shape)


def _runtime_assert(results: Any, *args: Any) -> tuple[Any, str] | None:
    if not args[-1]:
        return None
    (fine,) = kernels.scales_cleanly(*_read(*args[:-1]))
    return fine, "durations and scale must be finite and not negative, with products under 2**31."


SCALE = publish(
    Op(
        "scale_durations",
        _plan,
        lambda *args: [Spec(_read(*args[:-1])[0].shape, _checks.INT64)],
        wrt=lambda *args: (),
        indices=(0,),
        cpu=_on_host,
        runtime_assert=_runtime_assert,
        decomposition=decomposition("scale_durations"),
    )
)
