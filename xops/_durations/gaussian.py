"""`gaussian_expand`: a length regulator whose durations receive gradients."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from interop._extend import Call, Op, Spec, Tensor, apply, entry_point, publish, run_on_cpu
from xops import _checks
from xops._durations import checks, padding, sizes
from xops._durations import gaussian_kernels as kernels
from xops._durations.runs import MOST_ROWS

# Cropping a result this large, and the page faults of all its weights, cost more than a loop over
# the examples: 50 ms against 38 on 70 MB, and 1,000 against 390 on ten times that.
_IN_TURN_FROM = 16 << 20


@entry_point
def gaussian_expand(
    encodings: Tensor,
    durations: Tensor,
    *,
    delta: Any = 0.1,
    max_len: int | None = None,
    axis: int | None = None,
    mask: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """Frame `f` is the encodings weighted by `softmax(-delta * (f - centre)**2)` over tokens.

    >>> xops.gaussian_expand([0.0, 10.0], [2.0, 1.5], delta=1.0).round(2)
    array([0.01, 0.45, 6.08, 9.81])

    A token's centre is its running sum less half its duration. A row has `ceil(total)` frames,
    then zeros.

    Args:
        encodings: Real floats, shaped as in `expand`.
        durations: `(*batch, T)`, which may be fractional.
        delta: How sharply a frame attends to the nearest token. 0 or more.
        max_len: As in `expand`.
        axis: As in `expand`.
        mask: Marks the real tokens; by default `durations > 0`. Others take no weight and no time.
        check: If False, or if the durations are traced, negatives and NaN count as 0.
    """
    return apply(GAUSSIAN, encodings, durations, delta, max_len, axis, mask, check)[0]


def _read(encodings: Any, durations: Any, delta: Any, axis: Any, mask: Any) -> tuple[Any, ...]:
    encodings = _checks.as_array("encodings", encodings)
    _checks.require_float("encodings", encodings)
    durations = checks.durations_array(durations)
    axis = checks.sequence_axis("encodings", encodings, durations, axis, tokens=True)
    delta = _checks.as_array("delta", delta)
    _checks.require_real("delta", delta)
    if delta.ndim or (isinstance(delta, np.ndarray) and not 0 <= delta.item() < math.inf):
        raise ValueError(f"delta is {delta}; expected one finite number, 0 or more.")
    if mask is not None:
        mask = _checks.as_array("mask", mask)
        if _checks.differ(mask.shape, durations.shape):
            raise ValueError(
                f"mask has shape {mask.shape}; expected that of durations, {durations.shape}."
            )
    return encodings, durations, delta, axis, mask


def _plan(
    encodings: Any, durations: Any, delta: Any, max_len: Any, axis: Any, mask: Any, check: Any
) -> Call:
    encodings, durations, delta, axis, mask = _read(encodings, durations, delta, axis, mask)
    length = checks.frame_count(durations, max_len, check, fractional=True, mask=mask)
    _refuse_oversize(encodings, durations, axis, length)
    if isinstance(durations, np.ndarray) and durations.dtype.kind in "iu":
        durations = durations.astype(np.float32)
    output_sharding = checks.batch_sharding(encodings.ndim, axis)
    return Call(
        kernels.expand,
        (encodings, durations, delta, mask),
        (length, axis),
        output_sharding=output_sharding,
    )


def _refuse_oversize(encodings: Any, durations: Any, axis: int, length: Any) -> tuple[Any, ...]:
    _checks.refuse_oversize((*durations.shape, length), 8, encodings, checks.REMEDY)
    return checks.refuse_long(encodings, durations, axis, length)


def _results(
    encodings: Any, durations: Any, delta: Any, max_len: Any, axis: Any, mask: Any, check: Any
) -> list[Spec]:
    encodings, durations, _, axis, mask = _read(encodings, durations, delta, axis, mask)
    length = checks.graph_length(durations, max_len, check, fractional=True, mask=mask)
    return [Spec(checks.resized(encodings.shape, axis, length), encodings.dtype)]


def _padded(
    encodings: Any, durations: Any, delta: Any, max_len: Any, axis: Any, mask: Any, check: Any
) -> tuple[list[Any], tuple[int, ...]]:
    """Arguments in their size classes, and the true shape of the result."""
    encodings, durations, delta, axis, mask = _read(encodings, durations, delta, axis, mask)
    length = checks.frame_count(durations, max_len, check, fractional=True, mask=mask)
    shape = _refuse_oversize(encodings, durations, axis, length)
    batch = durations.ndim - 1
    tokens = sizes.bucket(durations.shape[-1], sizes.COARSE, least=32)
    rows = padding.padded_shape(durations.shape, batch, batch, tokens)
    return [
        padding.pad(encodings, padding.padded_shape(encodings.shape, batch, axis, tokens)),
        padding.pad(durations, rows),
        delta,
        min(sizes.bucket(length, sizes.COARSE, least=64), checks.MOST_FRAMES),
        axis,
        None if mask is None else padding.pad(mask, rows),
        False,
    ], shape


def _on_host(*args: Any) -> list[np.ndarray]:
    padded, shape = _padded(*args)
    encodings, durations, _, length, axis, *_ = padded
    # Narrow floats are slower in turn: 80 ms against 63.
    plain = axis == 1 and durations.ndim == 2 and encodings.itemsize >= 4
    nbytes = math.prod(shape) * encodings.itemsize
    if not plain or nbytes < _IN_TURN_FROM or len(encodings) * length >= MOST_ROWS:
        return [padding.run_padded(GAUSSIAN, padded, shape)]
    arrays = (*_plan(*padded).arrays, np.array(shape[:2], np.int32))
    (frames,) = run_on_cpu(kernels.expand_in_turn, arrays, (length,))
    return [padding.crop(frames, (shape[0] * shape[1], *shape[2:])).reshape(shape)]


def _host_gradients(
    wanted: Sequence[int], cotangents: Sequence[np.ndarray], *args: Any
) -> list[np.ndarray]:
    return padding.padded_gradients(GAUSSIAN, _padded(*args)[0], wanted, cotangents[0], args)


def _runtime_assert(results: Any, *args: Any) -> tuple[Any, str] | None:
    durations, mask = args[1], args[5]
    if mask is not None and not _checks.is_concrete(durations):
        durations = jnp.where(jnp.asarray(mask, bool), durations, 0)
    return checks.runtime_assert(durations, args[-1], fractional=True)


GAUSSIAN: Op = publish(
    Op(
        "gaussian_expand",
        _plan,
        _results,
        wrt=lambda *args: (0, 1, 2),
        cpu=_on_host,
        cpu_vjp=_host_gradients,
        runtime_assert=_runtime_assert,
    )
)
