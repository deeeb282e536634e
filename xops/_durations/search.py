"""`monotonic_durations`: monotonic alignment search, which finds durations from scores."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from interop._extend import (
    Array,
    Buffer,
    Call,
    LocalCall,
    Op,
    Spec,
    Tensor,
    apply,
    entry_point,
    fetch,
    publish,
)
from xops import _checks
from xops._buckets import COARSE, MOST_ROWS, OCTAVES, bucket, vector
from xops._durations import search_bucket_kernels as bucket_kernels
from xops._durations import search_cpu as cpu
from xops._durations import search_kernels as kernels
from xops._durations.kernels import MOST_FRAMES
from xops._spans import Span, span


class SearchArgs(NamedTuple):
    scores: Array
    token_lengths: Array | None
    frame_lengths: Array | None
    check: bool


@entry_point
def monotonic_durations(
    scores: Tensor,
    *,
    token_lengths: Tensor | None = None,
    frame_lengths: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """The durations of the alignment with the highest sum of scores: `(B, L, T) -> (B, T)`.

    >>> xops.monotonic_durations(np.log([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]]))
    array([2, 1])

    Frames take tokens in order, and every real token gets at least one. Among equal paths, later
    tokens get the frames, as in VITS. There is no gradient.

    Args:
        scores: `(*batch, L, T)`, each frame's log-likelihood under each token. `-inf` forbids a
            cell. They are added up in float32, unless they are float64.
        token_lengths: Each row's real tokens, or one number for all. The others get 0.
        frame_lengths: Each row's real frames, likewise. What lies outside the lengths is ignored.
        check: If False, or under a trace, a row gives zeros where it would raise: for NaN or
            `+inf`, a length out of range, fewer frames than tokens, or no allowed path. A trace
            still raises for lengths that are not traced.
    """
    return apply(SEARCH, SearchArgs(scores, token_lengths, frame_lengths, check))[0]


def _read_lengths(name: str, value: Any, scores: Array) -> Array | None:
    if value is None:
        return None
    lengths, batch = _checks.as_array(name, value), tuple(scores.shape[:-2])
    _checks.require_real(name, lengths)
    if lengths.ndim and _checks.differ(lengths.shape, batch):
        raise ValueError(
            f"{name} has shape {lengths.shape}; expected one number, or one for each row of "
            f"scores, {batch}. If it is a mask, pass its sum."
        )
    return lengths


def _read(args: SearchArgs) -> SearchArgs:
    scores = _checks.as_array("scores", args.scores)
    _checks.require_real("scores", scores)
    if scores.ndim < 2:
        raise ValueError(
            f"scores has shape {scores.shape}; expected (*batch, L, T), frames by tokens."
        )
    if any(type(size) is int and size > MOST_FRAMES // 2 for size in scores.shape[-2:]):
        raise ValueError(f"scores has shape {scores.shape}; expected L and T under 2**30.")
    tokens = _read_lengths("token_lengths", args.token_lengths, scores)
    frames = _read_lengths("frame_lengths", args.frame_lengths, scores)
    return SearchArgs(scores, tokens, frames, bool(args.check))


def _refuse_lengths(args: SearchArgs, index: tuple[int, ...]) -> None:
    *_, length, width = args.scores.shape
    found = []
    for name, most, axis in (("token_lengths", width, "T"), ("frame_lengths", length, "L")):
        given = np.asarray(most if getattr(args, name) is None else fetch(getattr(args, name)))
        place = index if given.ndim else ()
        found.append(given[place].item())
        if not 0 <= found[-1] <= most or found[-1] % 1:
            raise ValueError(
                f"{_checks.place(name, place)} is {found[-1]}; expected a whole number from 0 to "
                f"{axis} = {most}, since scores is (*batch, L, T). For (B, T, L), pass scores.mT."
            )
    tokens, frames = map(int, found)
    where = _checks.row("scores", index)
    raise ValueError(
        f"{where} has {frames} frames for {tokens} tokens; expected a frame for every token, "
        "and a token for every frame. Check the lengths, or for (B, T, L), pass scores.mT."
    )


def _verify(args: SearchArgs, status: np.ndarray) -> None:
    if not status.any():
        return
    batch = args.scores.shape[:-2]
    status = status.ravel()[: math.prod(batch)].reshape(batch)
    index = _checks.first_where(status != kernels.FINE)
    if status[index] == kernels.BAD_LENGTHS:
        _refuse_lengths(args, index)
    where = _checks.row("scores", index)
    if status[index] == kernels.BAD_SCORE:
        raise ValueError(
            f"{where} holds NaN or +inf within its lengths, or its sums overflow; expected "
            "finite numbers or -inf. If that is padding, pass token_lengths and frame_lengths."
        )
    raise ValueError(
        f"{where} allows no path: each one meets -inf, or its sum overflows. Expected a "
        "path from the first frame and token to the last. Forbid fewer cells, or check the lengths."
    )


def _check(args: SearchArgs) -> Callable[[np.ndarray], None] | None:
    return functools.partial(_verify, args) if args.check else None


def _as_int32(lengths: Array) -> Array:
    """Host lengths in one type, which no trace narrows. What is not a length is -1."""
    if not isinstance(lengths, np.ndarray):
        return lengths
    values = lengths.astype(np.float64)
    fine = (values >= 0) & (values <= MOST_FRAMES) & (values == np.floor(values))
    return np.where(fine, values, -1).astype(np.int32)


def _refuse_host_lengths(args: SearchArgs) -> None:
    """A trace reads no status, so this raises for what shapes and host lengths already show."""
    *batch, length, width = args.scores.shape
    if not all(type(size) is int for size in args.scores.shape):
        return
    tokens = np.array(width) if args.token_lengths is None else args.token_lengths
    frames = np.array(length) if args.frame_lengths is None else args.frame_lengths
    # A traced length is taken to be whatever suits the other.
    if type(tokens) is not np.ndarray and type(frames) is not np.ndarray:
        return
    if type(tokens) is not np.ndarray:
        tokens = np.clip(_as_int32(frames), 0, width)
    if type(frames) is not np.ndarray:
        frames = np.clip(_as_int32(tokens), 0, length)
    t, f = _as_int32(tokens), _as_int32(frames)
    is_bad = (t < 0) | (t > width) | (f < t) | (f > length) | ((t == 0) & (f > 0) & (width > 0))
    is_bad = np.broadcast_to(is_bad, batch)
    if is_bad.any():
        known = args._replace(token_lengths=tokens, frame_lengths=frames)
        _refuse_lengths(known, _checks.first_where(is_bad))


def _plan(args: SearchArgs) -> Call:
    args = _read(args)
    if args.check:
        _refuse_host_lengths(args)
    return Call(
        kernels.search,
        (args.scores, _as_int32(args.token_lengths), _as_int32(args.frame_lengths)),
        (args.check,),
        check=_check(args),
        output_sharding=(*range(args.scores.ndim - 2), None),
    )


def _vector(lengths: Array, most: int, rows: int) -> tuple[Array, Array | None, int]:
    lengths = np.array(most, np.int32) if lengths is None else _as_int32(lengths)
    if lengths.ndim:
        return vector(lengths, rows)
    return lengths if type(lengths) is Buffer else np.full(rows, lengths), None, 0


def _span(scores: Array, shared: int = 0) -> Span | None:
    examples, (length, width) = math.prod(scores.shape[:-2]), scores.shape[-2:]
    if not length or not 0 < examples * (length + kernels.BLOCK) * width < 2 * MOST_ROWS:
        return None
    return span(scores, scores.ndim - 2, shared)


def _eager(args: SearchArgs) -> Call | None:
    args = _read(args)
    memory = _span(args.scores)
    if memory is None:
        return None
    *batch, length, width = args.scores.shape
    examples = math.prod(batch)
    # A spare block costs launches, and a spare lane next to nothing. So the blocks have the finer
    # bucket, and the lanes are about as many as the windows could hold, which adds few programs.
    blocks = bucket(kernels.blocks_for(length), COARSE, 2)
    most = 3 * min(memory.first.shape[0], examples * length * width) // (blocks * kernels.BLOCK)
    lanes = bucket(max(examples * (width + 1), most), OCTAVES, 256)
    buckets = bucket_kernels.Buckets(bucket(examples, OCTAVES, 32), lanes, blocks)
    *tokens, token_count = _vector(args.token_lengths, width, buckets.rows)
    *frames, frame_count = _vector(args.frame_lengths, length, buckets.rows)
    sizes = (examples, length, width, memory.size, memory.origin, *memory.strides)
    return Call(
        bucket_kernels.search_in_buckets,
        (np.array((*sizes, token_count, frame_count), np.int32), *memory[:2], *tokens, *frames),
        (args.scores.dtype, buckets, args.check),
        [((*batch, width), _checks.INT64)],
        _check(args),
    )


def _on_cpu(args: SearchArgs) -> list[np.ndarray] | None:
    args = _read(args)
    *batch, length, width = args.scores.shape
    memory = _span(args.scores, cpu.RUN) if width >= cpu.FEWEST_TOKENS else None
    if memory is None:
        return None
    tokens, frames = (
        np.broadcast_to(most if x is None else _as_int32(x), batch).ravel()
        for x, most in ((args.token_lengths, width), (args.frame_lengths, length))
    )
    durations, status = cpu.search(args.scores, memory, tokens, frames)
    if args.check:
        _verify(args, status)
    return [durations.reshape(*batch, width)]


def _abstract_eval(args: SearchArgs) -> list[Spec]:
    *batch, _, width = _read(args).scores.shape
    return [Spec((*batch, width), _checks.INT64)]


def _runtime_assert(args: SearchArgs, results: Any) -> tuple[Any, str] | None:
    if not args.check:
        return None
    complaint = "A row has NaN, +inf, a bad length, fewer frames than tokens or no allowed path."
    scores, *lengths = _plan(args).arrays
    return kernels.were_found(results[0], scores.shape[-2], *lengths), complaint


def _on_rows(args: SearchArgs, local: Callable[[Any], Any], first_row: int) -> LocalCall | None:
    if args.scores.ndim < 3:
        return None
    lengths = (args.token_lengths, args.frame_lengths)
    tokens, frames = (local(x) if _checks.rank_of(x) else x for x in lengths)
    return SEARCH, args._replace(token_lengths=tokens, frame_lengths=frames), args.check


SEARCH: Op = publish(
    Op(
        "monotonic_durations",
        SearchArgs,
        _plan,
        _abstract_eval,
        indices=(0,),
        eager=_eager,
        cpu=_on_cpu,
        on_rows=_on_rows,
        runtime_assert=_runtime_assert,
    )
)
