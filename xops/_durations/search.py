"""`monotonic_durations`: monotonic alignment search, which finds durations from scores."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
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
    Size,
    Spec,
    Tensor,
    Tuning,
    aligned_empty,
    apply,
    entry_point,
    fetch,
    pooled_rows,
    publish,
    run_on_cpu,
)
from xops import _checks
from xops._buckets import FINE, MOST_ROWS, OCTAVES, bucket, pack_and_crop, padded
from xops._durations.segments import MOST_FRAMES, whole
from xops._durations.viterbi import BLOCK, best_paths, blocks_for
from xops._kernels import index_dtype, over_batch, take, widened

FOUND, BAD_LENGTHS, BAD_SCORE, NO_PATH = range(4)
"""An example's status."""

_GROUP_EXAMPLES, _GROUP_TOKENS = 16, 1024
_FEWEST_GROUPED_TOKENS = 32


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
    tokens get the frames, as in VITS. There is no gradient. It takes a bit for each cell and,
    outside jit, a padded float32 copy of the scores: on the CPU, of about 1,000 tokens at a time.

    Args:
        scores: `(*batch, L, T)`, each frame's log-likelihood under each token. `-inf` forbids a
            cell. They are added up in float32, unless they are float64.
        token_lengths: Each row's real tokens, or one number for all. The others get 0.
        frame_lengths: Each row's real frames, likewise. What lies outside the lengths is ignored.
        check: If False, or under a trace, a row gives zeros where it would raise: for NaN or
            `+inf`, sums that overflow, a length out of range, fewer frames than tokens, or no
            allowed path. A trace still raises for lengths that are not traced.
    """
    return apply(SEARCH, SearchArgs(scores, token_lengths, frame_lengths, check))[0]


def _kernel(
    scores: jax.Array,
    token_lengths: jax.Array | None,
    frame_lengths: jax.Array | None,
    length: jax.Array | None,
    width: jax.Array | None,
    with_status: bool,
) -> tuple[jax.Array, ...]:
    """In a bucket, `length` and `width` are the true L and T."""
    *batch, frame_capacity, token_capacity = scores.shape
    sizes = (token_capacity, frame_capacity) if length is None else (width, length)
    tokens, frames, are_bad = _usable_lengths(token_lengths, frame_lengths, sizes, batch)

    def example(scores: jax.Array, tokens: jax.Array, frames: jax.Array) -> tuple[Any, ...]:
        token = lax.iota(jnp.int32, token_capacity)
        if 0 in scores.shape:
            return token * 0, False, 0.0
        token_frames, blocks = jnp.where(token < tokens, frames, 0), blocks_for(frame_capacity)
        counts, sums = best_paths(scores, token, token_frames, tokens[None] - 1, blocks)
        return counts, ~(sums < jnp.inf).all(), take(sums, tokens - 1)

    counts, *outcome = over_batch(example, len(batch))(lax.stop_gradient(scores), tokens, frames)
    status = _status(jnp, tokens, are_bad, *outcome)
    durations = jnp.where(status[..., None] == FOUND, counts, 0).astype(index_dtype())
    return (durations, status) if with_status else (durations,)


def _status(xp: Any, tokens: Array, are_bad: Array, has_bad_score: Array, total: Array) -> Array:
    problems = [are_bad, has_bad_score, (tokens > 0) & (total == -np.inf)]
    return xp.select(problems, [BAD_LENGTHS, BAD_SCORE, NO_PATH], FOUND).astype(np.int8)


def _are_bad(tokens: Array, frames: Array, width: Size, length: Size) -> Array:
    has_no_token = (tokens == 0) & (frames > 0) & (width > 0)
    return (tokens < 0) | (tokens > width) | (frames < tokens) | (frames > length) | has_no_token


def _usable_lengths(
    tokens: jax.Array | None, frames: jax.Array | None, sizes: Sequence[Size], batch: Sequence[int]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Both lengths as int32, which are 0 in an example that cannot be searched, and which are."""

    def as_int32(lengths: jax.Array | None, default: jax.Array) -> jax.Array:
        x = default if lengths is None else widened(lengths)
        counts = whole(x).astype(jnp.int32)
        return jnp.broadcast_to(jnp.where(counts == x, counts, -1), batch)

    width, length = (jnp.asarray(size, jnp.int32) for size in sizes)
    tokens, frames = as_int32(tokens, width), as_int32(frames, length)
    are_bad = _are_bad(tokens, frames, width, length)
    return jnp.where(are_bad, 0, tokens), jnp.where(are_bad | (tokens == 0), 0, frames), are_bad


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
        lengths = np.asarray(most if getattr(args, name) is None else fetch(getattr(args, name)))
        at = index if lengths.ndim else ()
        found.append(lengths[at].item())
        if not 0 <= found[-1] <= most or found[-1] % 1:
            raise ValueError(
                f"{_checks.entry(name, at)} is {found[-1]}; expected a whole number from 0 to "
                f"{axis} = {most}, since scores is (*batch, L, T). For (B, T, L), pass scores.mT."
            )
    tokens, frames = map(int, found)
    where = _checks.row("scores", index)
    raise ValueError(
        f"{where} has {frames} frames for {tokens} tokens; expected a frame for every token, "
        "and a token for every frame. Check the lengths, or for (B, T, L), pass scores.mT."
    )


def _verify(args: SearchArgs, status: np.ndarray) -> None:
    batch = args.scores.shape[:-2]
    status = status.ravel()[: math.prod(batch)].reshape(batch)
    if not status.any():
        return
    index = _checks.first_where(status != FOUND)
    if status[index] == BAD_LENGTHS:
        _refuse_lengths(args, index)
    where = _checks.row("scores", index)
    if status[index] == BAD_SCORE:
        raise ValueError(
            f"{where} holds NaN or +inf within its lengths, or its sums overflow; expected "
            "finite numbers or -inf. If that is padding, pass token_lengths and frame_lengths."
        )
    raise ValueError(
        f"{where} allows no path: each one meets -inf, or its sum overflows. Expected a "
        "path from the first frame and token to the last. Forbid fewer cells, or check the lengths."
    )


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
    is_bad = np.broadcast_to(_are_bad(_as_int32(tokens), _as_int32(frames), width, length), batch)
    if is_bad.any():
        known = args._replace(token_lengths=tokens, frame_lengths=frames)
        _refuse_lengths(known, _checks.first_where(is_bad))


def _plan(args: SearchArgs, route: Route) -> Planned:
    args = _read(args)
    *batch, length, width = args.scores.shape
    is_bucketed = route is not Route.TRACE and 0 < math.prod(args.scores.shape) < MOST_ROWS
    if is_bucketed and route is Route.HOST and width >= _FEWEST_GROUPED_TOKENS:
        return [_search_in_groups(args)]
    if args.check and route is Route.TRACE:
        _refuse_host_lengths(args)
    lengths = [_as_int32(args.token_lengths), _as_int32(args.frame_lengths)]
    check = functools.partial(_verify, args) if args.check else None
    if not is_bucketed:
        arrays, sharding = (args.scores, *lengths, None, None), (*range(len(batch)), None)
        return Call(_kernel, arrays, (args.check,), check=check, output_sharding=sharding)
    # On a GPU each spare block of frames costs launches, but a spare token or example next to
    # nothing. So where their memory is small, usual batches share the buckets of those.
    blocks = blocks_for(length)
    frames = BLOCK * bucket(blocks, FINE if blocks > 16 else OCTAVES)
    is_usual = route is Route.DEVICE and frames <= 2048 and len(batch) == 1 and batch[0] > 8
    tokens = bucket(width, OCTAVES, 256 if is_usual else 16)
    examples = {0: bucket(batch[0], OCTAVES, 32 if is_usual else 1)} if batch else {}
    scores = padded(args.scores, examples | {len(batch): frames, len(batch) + 1: tokens}, None)
    lengths = [x if x is None or not x.ndim else padded(x, examples, None) for x in lengths]
    results = [((*batch, width), _checks.INT64)]
    call = Call(_kernel, (scores, *lengths, length, width), (args.check,), results, check)
    return pack_and_crop(call, [(*batch, width)], route)


def _search_in_groups(args: SearchArgs) -> np.ndarray:
    """For the CPU: examples of about as many frames, side by side in one matrix.

    A group stays in cache and has no padding: 5 ms against 23 for (32, 800, 160).
    """
    *batch, length, width = args.scores.shape
    tokens, frames = (
        np.broadcast_to(most if x is None else _as_int32(x), batch).ravel()
        for x, most in ((args.token_lengths, width), (args.frame_lengths, length))
    )
    are_bad, indices = _are_bad(tokens, frames, width, length), list(np.ndindex(*batch))
    columns = bucket(max(width, min(len(tokens) * width, _GROUP_TOKENS)), OCTAVES)
    capacity = BLOCK * bucket(blocks_for(length), OCTAVES, 16)
    dtype = _checks.at_least_float32(args.scores.dtype)
    durations = aligned_empty((len(tokens), width), _checks.INT64)
    has_bad_score, totals = np.zeros(len(tokens), bool), np.zeros(len(tokens), dtype)

    matrix = pooled_rows(capacity, capacity, (columns,), dtype)
    longest_first = [i for i in np.argsort(-frames).tolist() if tokens[i] and not are_bad[i]]
    for group in _groups(longest_first, tokens.tolist(), columns):
        token, token_frames = np.zeros((2, columns), np.int32)
        ends = tokens[group].cumsum()
        parts = [slice(end - tokens[i], end) for i, end in zip(group, ends, strict=True)]
        for i, part in zip(group, parts, strict=True):
            matrix[: frames[i], part] = args.scores[indices[i]][: frames[i], : tokens[i]]
            token[part], token_frames[part] = np.arange(tokens[i]), frames[i]
        last_columns = np.full(_GROUP_EXAMPLES, -1, np.int32)
        last_columns[: len(group)] = ends - 1
        blocks = np.array(blocks_for(token_frames[0]), np.int32)
        arrays = (matrix, token, token_frames, last_columns, blocks)
        counts, sums = run_on_cpu(Call(best_paths, arrays, tuning=Tuning(reads=0)))
        for i, part in zip(group, parts, strict=True):
            durations[i, : tokens[i]], durations[i, tokens[i] :] = counts[part], 0
            has_bad_score[i], totals[i] = not sums[part].max() < np.inf, sums[part][-1]

    status = _status(np, tokens, are_bad, has_bad_score, totals)
    if args.check:
        _verify(args, status)
    durations[(status != FOUND) | (tokens == 0)] = 0
    return durations.reshape(*batch, width)


def _groups(order: list[int], tokens: list[int], columns: int) -> Iterator[list[int]]:
    group: list[int] = []
    used = 0
    for example in order:
        if used + tokens[example] > columns or len(group) == _GROUP_EXAMPLES:
            yield group
            group, used = [], 0
        group.append(example)
        used += tokens[example]
    yield group


def _abstract_eval(args: SearchArgs) -> list[Spec]:
    *batch, _, width = _read(args).scores.shape
    return [Spec((*batch, width), _checks.INT64)]


def _runtime_assert(args: SearchArgs, results: Any) -> tuple[Any, str] | None:
    if not args.check:
        return None
    complaint = "A row has NaN, +inf, a bad length, fewer frames than tokens or no allowed path."
    scores, *lengths = SEARCH.traced(args).arrays[:3]
    *batch, length, width = scores.shape
    lengths = [x if x is None else jnp.asarray(x) for x in lengths]
    _, frames, are_bad = _usable_lengths(lengths[0], lengths[1], (width, length), batch)
    # An example that was refused is left with zeros.
    return (~are_bad & (results[0].sum(-1) == frames)).all(), complaint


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
        runtime_assert=_runtime_assert,
        on_rows=_on_rows,
        indices=(0,),
    )
)
