"""`gaussian_expand`: a length regulator whose durations receive gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from interop._extend import (
    Array,
    Buffer,
    Call,
    Kernel,
    LocalCall,
    Op,
    Shape,
    Spec,
    Tensor,
    apply,
    entry_point,
    fetch,
    publish,
    pull_back,
    run_on_cpu,
)
from xops import _checks
from xops._buckets import COARSE, FINE, FINEST, LARGE, MOST_ROWS, bucket
from xops._durations import checks, cpu
from xops._durations import gaussian_kernels as kernels
from xops._durations.standard import gaussian as standard
from xops._padding import Axes, padded, padded_axes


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
    then zeros.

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


def _checked(args: GaussianArgs) -> tuple[GaussianArgs, Shape]:
    """The arguments for a kernel, with the length as `max_len`, and the result's shape."""
    encodings, durations, delta, max_len, axis, mask, check, with_lengths = _read(args)
    durations, mask, length = checks.read_fractions(durations, mask, max_len, check)
    _checks.refuse_oversize((*durations.shape, length), 8, encodings, checks.REMEDY)
    shape = checks.refuse_long(encodings, durations, axis, length)
    if isinstance(durations, np.ndarray) and durations.dtype.kind in "iu":
        durations = durations.astype(np.float32)
    return GaussianArgs(encodings, durations, delta, length, axis, mask, check, with_lengths), shape


def _exact(args: GaussianArgs, length: Any) -> Call:
    return Call(
        kernels.expand,
        (args.encodings, args.durations, args.delta, args.mask),
        (length, args.axis),
        output_sharding=checks.batch_sharding(args.encodings.ndim, args.axis),
    )


def _and_lengths(call: Call, args: GaussianArgs, most: np.ndarray | None = None) -> Call:
    if not args.return_lengths:
        return call
    return call._replace(kernel=kernels.with_lengths(call.kernel), arrays=(*call.arrays, most))


def _plan(args: GaussianArgs) -> Call:
    args, _ = _checked(args)
    return _and_lengths(_exact(args, args.max_len), args)


def _padded(call: Call, args: GaussianArgs, axes: list[Axes | None], results: list[Any]) -> Call:
    """Only the first batch axis is padded, so the true lengths lead the others."""
    if not args.return_lengths:
        return padded(call, axes, results)
    call = _and_lengths(call, args, np.array(args.max_len, np.uint32))
    lengths = (args.durations.shape[:-1], _checks.INT64, 0)
    return padded(call, [*axes, None], results and [*results, lengths])


def _buckets(args: GaussianArgs, shape: Shape) -> tuple[int, list[Axes | None]] | None:
    """The padded length, and the padded axes of the kernel's arrays."""
    batch, axis = args.durations.ndim - 1, args.axis
    sizes = (math.prod(shape), math.prod(args.encodings.shape))
    if not 0 < min(sizes) <= max(sizes) < MOST_ROWS:
        return None
    tokens = args.durations.shape[-1]
    # Short axes share one program only where the memory that this adds is small.
    series = sizes[0] // args.max_len
    least = 32 if series * max(args.max_len, tokens, 64) <= 1 << 18 else 1
    tokens, length = bucket(tokens, COARSE, least), bucket(args.max_len, COARSE, 2 * least)
    rows = padded_axes(shape, batch, batch, tokens)
    return length, [padded_axes(shape, batch, axis, tokens), rows, None, rows]


def _is_large(args: GaussianArgs, shape: Shape) -> bool:
    return math.prod(shape) * args.encodings.dtype.itemsize >= LARGE


def _as_table(kernel: Kernel, args: GaussianArgs, shape: Shape, axes: list[Axes | None]) -> Call:
    """For a kernel that itself lays the examples end to end."""
    dtype, sizes = args.encodings.dtype, shape[: args.axis + 1]
    length = bucket(args.max_len, FINE)
    # With room for the last example's padding.
    rows = bucket(math.prod(sizes) - args.max_len + length, FINEST)
    arrays = (*_exact(args, length).arrays, np.array(sizes, np.int32))
    return _padded(Call(kernel, arrays, (length, rows)), args, [*axes, None], [(shape, dtype, 0)])


def _eager(args: GaussianArgs) -> Call:
    args, shape = _checked(args)
    found = _buckets(args, shape)
    if found is None:
        return _and_lengths(_exact(args, args.max_len), args)
    length, axes = found
    if _is_large(args, shape):
        return _as_table(kernels.expand_in_chunks, args, shape, axes)
    return _padded(_exact(args, length), args, axes, [(shape, args.encodings.dtype, args.axis + 1)])


def _on_cpu(args: GaussianArgs) -> list[np.ndarray] | None:
    args, shape = _checked(args)
    found = _buckets(args, shape)
    if found is None:
        return None
    length, axes = found
    if args.axis >= args.durations.ndim:
        return cpu.cropped(_padded(_exact(args, length), args, axes, []), shape)
    if args.axis == 1 and _is_large(args, shape):
        return run_on_cpu(_as_table(cpu.GAUSSIAN_KERNEL, args, shape, axes))
    return None


def _given_results(args: GaussianArgs, results: Sequence[Array]) -> GaussianArgs:
    return checks.with_length(args, results[0].shape[_read(args._replace(check=False)).axis])


def _eager_gradients(
    args: GaussianArgs, wanted: Sequence[str], cotangents: Sequence[Array]
) -> Call | None:
    args, shape = _checked(_given_results(args, cotangents))
    found = _buckets(args, shape)
    if found is None:
        return None
    (length, axes), slots = found, tuple(map(args._fields.index, wanted))
    frames = padded_axes(shape, args.durations.ndim - 1, args.axis, length)
    forward = _exact(args, length)
    results = [
        (forward.arrays[i].shape, forward.arrays[i].dtype, len(axes[i] or ())) for i in slots
    ]
    return padded(pull_back(forward, slots, cotangents), [frames, *axes], results)


def _abstract_eval(args: GaussianArgs) -> list[Spec]:
    args = _read(args)
    length = checks.fixed_length(args.max_len)
    if _checks.is_concrete(args.durations) and _checks.is_concrete(args.mask):
        length = checks.read_fractions(args.durations, args.mask, args.max_len, args.check)[2]
    frames = Spec(checks.resized(args.encodings.shape, args.axis, length), args.encodings.dtype)
    return [frames, Spec(args.durations.shape[:-1], _checks.INT64)][: 1 + args.return_lengths]


def _on_rows(args: GaussianArgs, local: Callable[[Any], Any], first_row: int) -> LocalCall | None:
    if _checks.rank_of(args.durations) < 2:
        return None
    durations, real = (
        x if x is None else _checks.as_array("durations", fetch(x))
        for x in (args.durations, args.mask)
    )
    length = checks.read_fractions(durations, real, args.max_len, args.check)[2]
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
        wrt=("encodings", "durations", "delta"),
        indices=(1,),
        eager=_eager,
        eager_vjp=_eager_gradients,
        cpu=_on_cpu,
        given_results=_given_results,
        on_rows=_on_rows,
        decomposition=standard.gaussian_expand,
    )
)
