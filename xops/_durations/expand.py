"""`expand`: the length regulator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Spec,
    Tensor,
    aligned_copy,
    apply,
    entry_point,
    is_float,
    publish,
    pull_back,
)
from xops import _buckets, _checks, _padding
from xops._durations import buckets, checks, cpu, kernels
from xops._durations.standard import expand as standard


class ExpandArgs(NamedTuple):
    encodings: Array
    durations: Array
    max_len: Any
    axis: Any
    pad_value: Any
    return_lengths: bool
    check: bool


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
        durations: `(*batch, T)` integers or whole floats, none negative. Or one for every token,
            which needs `axis` unless `encodings` has one axis.
        max_len: The length to pad or cut to. By default the longest row's; required under jit.
        axis: The token axis. By default the one after the batch axes; -1 serves `(B, C, T)`.
        pad_value: What follows a short row.
        return_lengths: Whether to return `(frames, lengths)`, with the lengths capped at `L`.
        check: If False, or if the durations are traced, fractions are cut and negatives are 0.
    """
    args = ExpandArgs(encodings, durations, max_len, axis, pad_value, return_lengths, check)
    results = apply(EXPAND, args)
    return (results[0], results[1]) if return_lengths else results[0]


def _read(args: ExpandArgs) -> tuple[Array, Array, int]:
    encodings = _checks.as_array("encodings", args.encodings)
    durations = _checks.as_array("durations", args.durations)
    if not durations.ndim:
        tokens = encodings.shape[checks.token_axis(encodings, args.axis)]
        durations = checks.for_every_token(durations, tokens)
    _checks.require_real("durations", durations)
    axis = checks.sequence_axis("encodings", encodings, durations, args.axis, tokens=True)
    return encodings, durations, axis


def _max_len(args: ExpandArgs, durations: Array) -> Any:
    """A graph may leave the number of tokens open, and still know a multiple of it."""
    tokens = durations.shape[-1]
    if args.max_len is None and type(args.durations) is int and _checks.is_symbolic_size(tokens):
        return tokens * max(args.durations, 0)
    return args.max_len


def _fill(pad: Any, dtype: np.dtype, check: bool = False) -> Array | None:
    return None if type(pad) is int and pad == 0 else checks.element("pad_value", pad, dtype, check)


def _exact(args: ExpandArgs, encodings: Array, durations: Array, axis: int, length: Any) -> Call:
    pad, checked = args.pad_value, _fill(args.pad_value, encodings.dtype, args.check)
    # A float tensor may need a gradient, so it goes on as it is, for the kernel to cast.
    pad = pad if isinstance(pad, np.ndarray) and is_float(pad.dtype) else checked
    return Call(
        kernels.expand,
        (encodings, pad, durations),
        (length, axis, bool(args.return_lengths)),
        deterministic=kernels.expand_in_order,
        output_sharding=checks.batch_sharding(encodings.ndim, axis),
    )


def _plan(args: ExpandArgs) -> Call:
    encodings, durations, axis = _read(args)
    durations, length = checks.read_durations(durations, _max_len(args, durations), args.check)
    checks.refuse_long(encodings, durations, axis, length)
    return _exact(args, encodings, durations, axis, length)


def _eager(args: ExpandArgs) -> Call:
    encodings, durations, axis = _read(args)
    durations, length = checks.read_durations(durations, args.max_len, args.check)
    shape = checks.refuse_long(encodings, durations, axis, length)
    flat = buckets.Flat(shape, durations, axis, length)
    if not flat.fits:
        return _exact(args, encodings, durations, axis, length)
    fill = _fill(args.pad_value, encodings.dtype, args.check)
    return buckets.repeat(encodings, durations, flat, fill, shape, args.return_lengths)


def _eager_gradient(
    args: ExpandArgs, wanted: Sequence[str], cotangents: Sequence[Array]
) -> Call | None:
    (encodings, durations, axis), (frames,) = _read(args), cotangents
    # The cotangent has the length, so a backward pass never waits for the durations.
    durations, length = checks.read_durations(durations, frames.shape[axis], check=False)
    flat = buckets.Flat(frames.shape, durations, axis, length)
    if not flat.fits:
        return None
    if "pad_value" not in wanted:
        return buckets.segment_sum(frames, durations, flat, None, False, encodings.shape)

    batch, tokens = durations.ndim - 1, _buckets.bucket(flat.tokens, _buckets.OCTAVES)
    length = _buckets.bucket(length, _buckets.COARSE)
    padded_tokens = _padding.padded_axes(encodings.shape, batch, axis, tokens)
    unsaved = Spec(_padding.padded_shape(encodings.shape, padded_tokens), encodings.dtype)
    forward = _exact(args._replace(check=False), unsaved, durations, axis, length)
    results = [(encodings.shape, encodings.dtype, axis + 1), ((), forward.arrays[1].dtype, 0)]
    slots = (0, 1) if "encodings" in wanted else (1,)
    axes = [
        _padding.padded_axes(frames.shape, batch, axis, length),
        None,
        None,
        _padding.padded_axes(durations.shape, batch, batch, tokens),
    ]
    return _padding.padded(pull_back(forward, slots, cotangents), axes, results[slots[0] :])


def _on_cpu(args: ExpandArgs) -> list[np.ndarray] | None:
    encodings, durations, axis = _read(args)
    counts, length = checks.host_counts(durations, args.check), checks.fixed_length(args.max_len)
    found = cpu.expand(encodings, counts, axis, length, _fill(args.pad_value, encodings.dtype))
    if found is None or not args.return_lengths:
        return found and [found[0]]
    return [found[0], aligned_copy(found[1].reshape(counts.shape[:-1]))]


def _gradient_on_cpu(
    args: ExpandArgs, wanted: Sequence[str], cotangents: Sequence[np.ndarray]
) -> list[np.ndarray] | None:
    _, durations, axis = _read(args)
    if "pad_value" in wanted:
        return None
    return cpu.segment_sum(cotangents[0], checks.host_counts(durations, False), axis, mean=False)


def _abstract_eval(args: ExpandArgs) -> list[Spec]:
    encodings, durations, axis = _read(args)
    length = checks.graph_length(durations, _max_len(args, durations), args.check)
    frames = Spec(checks.resized(encodings.shape, axis, length), encodings.dtype)
    return [frames, Spec(durations.shape[:-1], _checks.INT64)] if args.return_lengths else [frames]


def _on_rows(args: ExpandArgs, local: Callable[[Any], Any], first_row: int) -> LocalCall | None:
    if not _checks.rank_of(args.durations) and not args.return_lengths:
        return (EXPAND, args, False) if checks.token_axis(args.encodings, args.axis) else None
    if _checks.rank_of(args.durations) < 2:
        return None
    length = checks.common_length(args)
    return EXPAND, args._replace(durations=local(args.durations), max_len=length), False


EXPAND: Op = publish(
    Op(
        "expand",
        ExpandArgs,
        _plan,
        _abstract_eval,
        wrt=("encodings", "pad_value"),
        linear=True,
        indices=(1,),
        eager=_eager,
        eager_vjp=_eager_gradient,
        cpu=_on_cpu,
        cpu_vjp=_gradient_on_cpu,
        given_results=lambda args, frames: checks.with_length(
            args, frames[0].shape[_read(args)[2]]
        ),
        on_rows=_on_rows,
        decomposition=standard.expand,
    )
)
