"""`expand`: the length regulator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Route,
    Size,
    Spec,
    Tensor,
    apply,
    entry_point,
    is_float,
    publish,
    pull_back,
)
from xops import _checks
from xops._buckets import Rows
from xops._durations import checks
from xops._durations.batch import Batch, Uses
from xops._durations.segment_sum import Summation, repeat, segment_sum
from xops._durations.segments import Segments
from xops._durations.standard import expand as standard
from xops._kernels import index_dtype, where_rows, widened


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


def _kernel(
    segments: Segments, how: Summation, encodings: Rows, pad: jax.Array | None, with_lengths: bool
) -> tuple[jax.Array, ...]:
    """A `pad` of None is 0, for which the gradient needs no pass to mask the padding."""
    frames = repeat(encodings, segments, how)
    if pad is not None:
        frames = where_rows(segments.frame_tokens >= 0, frames, pad)
    return (frames, segments.lengths.astype(index_dtype())) if with_lengths else (frames,)


def _gradient_kernel(
    segments: Segments,
    how: Summation,
    cotangent: Rows,
    for_encodings: bool,
    pad_dtype: np.dtype | None,
) -> tuple[jax.Array, ...]:
    """The gradients of the encodings and, if it has a dtype here, of the padding."""
    gradients = [segment_sum(cotangent, segments, how)] if for_encodings else []
    if pad_dtype is not None:
        tokens = segments.frame_tokens.reshape(len(segments.frame_tokens), -1)
        in_batch = jnp.arange(len(tokens)) < segments.sizes.examples * segments.sizes.length
        frames = widened(cotangent.leading(tokens.shape))
        total = where_rows(in_batch[:, None] & (tokens < 0), frames).sum()
        gradients.append((total if pad_dtype.kind == "c" else total.real).astype(pad_dtype))
    return tuple(gradients)


def _read(args: ExpandArgs) -> tuple[Array, Array, int]:
    encodings = _checks.as_array("encodings", args.encodings)
    durations = _checks.as_array("durations", args.durations)
    if not durations.ndim:
        tokens = encodings.shape[checks.token_axis(encodings, args.axis)]
        durations = checks.for_every_token(durations, tokens)
    _checks.require_real("durations", durations)
    axis = checks.sequence_axis("encodings", encodings, durations, args.axis, tokens=True)
    return encodings, durations, axis


def _max_len(args: ExpandArgs, durations: Array) -> Size:
    """A graph may leave the number of tokens open, and still know a multiple of it."""
    tokens = durations.shape[-1]
    if args.max_len is None and type(args.durations) is int and _checks.is_symbolic_size(tokens):
        return tokens * max(args.durations, 0)
    return args.max_len


def _pad_value(args: ExpandArgs, dtype: np.dtype) -> Array | None:
    pad = args.pad_value
    if type(pad) is int and pad == 0:
        return None
    cast = checks.element("pad_value", pad, dtype, args.check)
    # A float tensor may need a gradient, so it goes on as it is, for the kernel to cast.
    return pad if isinstance(pad, np.ndarray) and is_float(pad.dtype) else cast


def _plan(args: ExpandArgs, route: Route) -> Call:
    encodings, values, axis = _read(args)
    durations, length = checks.read_durations(values, _max_len(args, values), args.check)
    shape = checks.checked_shape(encodings, values, axis, length)
    batch, pad = Batch(shape, durations, axis, route), _pad_value(args, encodings.dtype)
    static = (bool(args.return_lengths),)
    if not batch.is_bucketed:
        return batch.exact_call(_kernel, encodings, pad, static)
    results = [(shape, encodings.dtype)]
    if args.return_lengths:
        results.append((values.shape[:-1], _checks.INT64))
    arrays = (batch.tokens(encodings), pad)
    uses: Uses = "counts" if args.return_lengths else "frame_tokens"
    return batch.bucketed_call(_kernel, arrays, static, results, "frames", uses)


def _plan_gradient(
    args: ExpandArgs, wanted: Sequence[str], cotangents: Sequence[Array], route: Route
) -> Call:
    (encodings, values, axis), (cotangent,) = _read(args), cotangents
    # The cotangent has the length, so a backward pass never waits for the durations.
    args = checks.with_length(args, cotangent.shape[axis])
    durations, _ = checks.read_durations(values, _max_len(args, values), args.check)
    batch = Batch(cotangent.shape, durations, axis, route)
    if not batch.is_bucketed:
        positions = tuple(("encodings", "pad_value").index(name) for name in wanted)
        return pull_back(_plan(args, Route.TRACE), positions, cotangents)
    results = [(encodings.shape, encodings.dtype)] if "encodings" in wanted else []
    pad_dtype = args.pad_value.dtype if "pad_value" in wanted else None
    if pad_dtype is not None:
        results.append(((), pad_dtype))
    arrays, static = (batch.frames(cotangent),), ("encodings" in wanted, pad_dtype)
    return batch.bucketed_call(_gradient_kernel, arrays, static, results, "tokens", "sums")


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
        vjp=_plan_gradient,
        decomposition=standard.expand,
        on_rows=_on_rows,
        wrt=("encodings", "pad_value"),
        linear=True,
        indices=(1,),
    )
)
