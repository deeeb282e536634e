"""`gaussian_expand`: a length regulator whose durations receive gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from interop._extend import (
    Array,
    Buffer,
    Call,
    LocalCall,
    Op,
    Planned,
    Route,
    Shape,
    Spec,
    Tensor,
    apply,
    entry_point,
    fetch,
    publish,
    pull_back,
)
from xops import _checks
from xops._buckets import COARSE, FINE, LARGE, MOST_ROWS, Padded, bucket, pack_and_crop, padded
from xops._durations import checks
from xops._durations.standard import gaussian as standard
from xops._kernels import index_dtype, over_batch, widened
from xops._u64 import rounded_running_sum


class GaussianArgs(NamedTuple):
    encodings: Array
    durations: Array
    delta: Any
    max_len: Any
    axis: Any
    mask: Array | None
    check: bool
    return_lengths: bool


@entry_point
def gaussian_expand(
    encodings: Tensor,
    durations: Tensor,
    *,
    delta: Any = 0.1,
    max_len: int | None = None,
    axis: int | None = None,
    mask: Tensor | None = None,
    return_lengths: bool = False,
    check: bool = True,
) -> Any:
    """Frame `f` is the encodings weighted by `softmax(-delta * (f - centre)**2)` over tokens.

    >>> xops.gaussian_expand([0.0, 10.0], [2.0, 1.5], delta=1.0).round(2)
    array([0.01, 0.45, 6.08, 9.81])

    A token's centre is its running sum less half its duration. A row has `ceil(total)` frames,
    with the total rounded to float32 first, and then zeros.

    Args:
        encodings: Real floats, shaped as in `expand`.
        durations: `(*batch, T)`, which may be fractional.
        delta: How sharply a frame attends to the nearest token. 0 or more.
        max_len: As in `expand`.
        axis: As in `expand`.
        mask: Marks the real tokens; by default `durations > 0`. Others take no weight and no time.
        return_lengths: Whether to return `(frames, lengths)`: each `ceil(total)`, capped at `L`.
        check: If False, or if the durations are traced, negatives and NaN count as 0.
    """
    args = GaussianArgs(encodings, durations, delta, max_len, axis, mask, check, return_lengths)
    results = apply(GAUSSIAN, args)
    return (results[0], results[1]) if return_lengths else results[0]


def _kernel(
    encodings: jax.Array,
    durations: jax.Array,
    delta: jax.Array,
    mask: jax.Array | None,
    length: jax.Array | None,
    capacity: int,
    axis: int,
    with_lengths: bool,
) -> tuple[jax.Array, ...]:
    """Makes `capacity` frames. In a bucket, `length` is how many of them the caller wants."""
    batch = durations.ndim - 1
    # Lengths are settled in the durations' own precision, whatever that of the encodings.
    durations = durations if durations.dtype == jnp.float64 else durations.astype(jnp.float32)
    real = durations > 0 if mask is None else mask.astype(bool)
    capped = jnp.where(durations < 2.0**30, durations, 2.0**30)
    durations = jnp.where(real & (durations >= 0), capped, 0)
    frames = jnp.arange(capacity, dtype=jnp.uint32)

    def example(x: jax.Array, durations: jax.Array, real: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jnp.moveaxis(widened(x), axis - batch, 0)
        # What lies under the mask may be NaN, and a weight of 0 would not hide it.
        x = jnp.where(jnp.expand_dims(real, range(1, x.ndim)), x, 0)
        centres = (jnp.cumsum(durations) - durations / 2).astype(x.dtype)
        total = rounded_running_sum(lax.stop_gradient(durations), jnp.ceil).max(initial=0)

        lowest = jnp.finfo(x.dtype).min
        energy = -delta.astype(x.dtype) * (frames.astype(x.dtype)[:, None] - centres) ** 2
        energy = jnp.where(real, jnp.maximum(energy, lowest / 2), lowest)
        weights = jnp.exp(energy - lax.stop_gradient(energy.max(1, keepdims=True, initial=lowest)))
        weights = weights / weights.sum(1, keepdims=True)
        mixed = jnp.einsum("ft,t...->f...", weights, x, precision=lax.Precision.HIGHEST)
        mixed = jnp.where(jnp.expand_dims(frames < total, range(1, mixed.ndim)), mixed, 0)
        return jnp.moveaxis(mixed, 0, axis - batch).astype(encodings.dtype), total

    result, totals = over_batch(example, batch)(encodings, durations, real)
    lengths = jnp.minimum(totals, jnp.asarray(capacity if length is None else length, jnp.uint32))
    return (result, lengths.astype(index_dtype())) if with_lengths else (result,)


def _read(args: GaussianArgs) -> GaussianArgs:
    encodings = _checks.as_array("encodings", args.encodings)
    _checks.require_float("encodings", encodings)
    durations = checks.durations_array(args.durations)
    axis = checks.sequence_axis("encodings", encodings, durations, args.axis, tokens=True)
    delta = _checks.as_array("delta", args.delta)
    _checks.require_real("delta", delta)
    value = fetch(delta) if type(delta) is Buffer and args.check else delta
    if delta.ndim or (isinstance(value, np.ndarray) and not 0 <= value.item() < math.inf):
        raise ValueError(f"delta is {value}; expected one finite number, 0 or more.")
    mask = None if args.mask is None else _checks.as_array("mask", args.mask)
    if mask is not None and _checks.differ(mask.shape, durations.shape):
        raise ValueError(
            f"mask has shape {mask.shape}; expected that of durations, {durations.shape}."
        )
    return GaussianArgs(
        encodings, durations, delta, args.max_len, axis, mask, args.check, bool(args.return_lengths)
    )


def _exact_call(args: GaussianArgs) -> tuple[Call, Shape]:
    """The call, and the shape of its frames."""
    encodings, durations, delta, max_len, axis, mask, check, with_lengths = _read(args)
    length = checks.fractional_length(durations, mask, max_len, check)
    _checks.refuse_oversize((*durations.shape, length), 8, encodings, checks.REMEDY)
    shape = checks.checked_shape(encodings, durations, axis, length)
    if isinstance(durations, np.ndarray) and durations.dtype.kind in "iu":
        durations = durations.astype(np.float32)
    arrays, sharding = (
        (encodings, durations, delta, mask, None),
        checks.batch_sharding(len(shape), axis),
    )
    return Call(_kernel, arrays, (length, axis, with_lengths), output_sharding=sharding), shape


def _in_buckets(call: Call, shape: Shape) -> tuple[Call, dict[int, int]] | None:
    """The call on padded arrays, and the buckets of its frames' axes."""
    (encodings, durations, delta, mask, _), (length, axis, with_lengths) = call.arrays, call.static
    sizes = (math.prod(shape), math.prod(encodings.shape))
    if not 0 < min(sizes) <= max(sizes) < MOST_ROWS:
        return None
    *batch, tokens = durations.shape
    # Short axes share one program only where the memory that this adds is small.
    least = 32 if sizes[0] // length * max(length, tokens, 64) <= 1 << 18 else 1
    steps = FINE if sizes[0] * encodings.dtype.itemsize >= LARGE else COARSE
    tokens, capacity = bucket(tokens, COARSE, least), bucket(length, steps, 2 * least)
    # Only the first batch axis is padded. More of them would multiply memory.
    examples = {0: bucket(batch[0], steps)} if batch else {}
    durations, mask = (padded(x, examples | {len(batch): tokens}) for x in (durations, mask))
    arrays = (padded(encodings, examples | {axis: tokens}), durations, delta, mask, length)
    return Call(_kernel, arrays, (capacity, axis, with_lengths)), examples | {axis: capacity}


def _plan(args: GaussianArgs, route: Route) -> Planned:
    call, shape = _exact_call(args)
    found = None if route is Route.TRACE else _in_buckets(call, shape)
    if found is None:
        return call
    (encodings, durations, *_), (_, axis, with_lengths) = call.arrays, call.static
    results = [(shape, encodings.dtype)]
    if with_lengths:
        results.append((durations.shape[:-1], _checks.INT64))
    return pack_and_crop(found[0]._replace(results=results), [shape[: axis + 1]], route)


def _plan_gradient(
    args: GaussianArgs, wanted: Sequence[str], cotangents: Sequence[Array], route: Route
) -> Planned:
    axis = _read(args._replace(check=False)).axis
    call, shape = _exact_call(checks.with_length(args, cotangents[0].shape[axis]))
    positions = tuple(map(args._fields.index, wanted))
    found = None if route is Route.TRACE else _in_buckets(call, shape)
    if found is None:
        return pull_back(call, positions, cotangents)
    forward, buckets = found
    results = [(call.arrays[i].shape, call.arrays[i].dtype) for i in positions]
    varied = [forward.arrays[i] for i in positions]
    crops = [x.shape[: len(x.fills)] if isinstance(x, Padded) else () for x in varied]
    backward = pull_back(forward, positions, [padded(cotangents[0], buckets)])
    return pack_and_crop(backward._replace(results=results), crops, route)


def _abstract_eval(args: GaussianArgs) -> list[Spec]:
    args = _read(args)
    length = checks.fixed_length(args.max_len)
    if _checks.is_concrete(args.durations) and _checks.is_concrete(args.mask):
        length = checks.fractional_length(args.durations, args.mask, args.max_len, args.check)
    frames = Spec(checks.resized(args.encodings.shape, args.axis, length), args.encodings.dtype)
    return [frames, Spec(args.durations.shape[:-1], _checks.INT64)][: 1 + args.return_lengths]


def _on_rows(args: GaussianArgs, local: Callable[[Any], Any], first_row: int) -> LocalCall | None:
    if _checks.rank_of(args.durations) < 2:
        return None
    durations, real = (
        x if x is None else _checks.as_array("durations", fetch(x))
        for x in (args.durations, args.mask)
    )
    length = checks.fractional_length(durations, real, args.max_len, args.check)
    mask = None if args.mask is None else local(args.mask)
    return (
        GAUSSIAN,
        args._replace(durations=local(args.durations), mask=mask, max_len=length),
        False,
    )


GAUSSIAN: Op = publish(
    Op(
        "gaussian_expand",
        GaussianArgs,
        _plan,
        _abstract_eval,
        vjp=_plan_gradient,
        decomposition=standard.gaussian_expand,
        on_rows=_on_rows,
        wrt=("encodings", "durations", "delta"),
        indices=(1,),
    )
)
