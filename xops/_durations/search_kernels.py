"""Monotonic alignment search: a Viterbi pass over the frames, and a walk back along its choices.

A *lane* holds one token's state. Each frame needs the one before it, so all the parallel work is
across lanes, and a GPU's time goes on launches. So frames go in blocks of `BLOCK`, for which a lane
keeps its best path as one word, a bit a frame. The walk back then takes a block at a step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Real

from xops._durations.kernels import is_countable, whole
from xops._durations.memory_kernels import from_bits
from xops._kernels import index_dtype, over_batch, take

BLOCK = 32

FINE, BAD_LENGTHS, BAD_SCORE, NO_PATH = range(4)
"""A row's status."""

Frames = Callable[[Int[Array, ""]], Real[Array, " lanes"]]
"""Each lane's score at one of a block's frames. Past a lane's last frame, it may be anything."""
Read = Callable[[Int[Array, ""]], Frames]


def blocks_for(frames: Any) -> Any:
    """Frame 0 starts the search, and is in no block."""
    return (frames + BLOCK - 2) // BLOCK


def frame_at(block: Array, k: Array) -> Array:
    return 1 + block * BLOCK + k


def index(x: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(x, i, 0, keepdims=False, allow_negative_indices=False)


def _left_and_own(x: Array, fill: float, on_cpu: bool) -> tuple[Array, Array]:
    """Each lane's neighbour on the left, and the lane itself."""
    if not on_cpu:
        return lax.pad(x, jnp.asarray(fill, x.dtype), [(1, -1, 0)]), x
    # This copy replaces the one that a loop makes of its state, and takes a fifth off the pass.
    padded = lax.optimization_barrier(lax.pad(x, jnp.asarray(fill, x.dtype), [(1, 0, 0)]))
    return padded[:-1], padded[1:]


def _loop(trips: Any, body: Callable[[Array, Any], Any], state: Any, unroll: int = 1) -> Any:
    """`fori_loop` with an int32 counter, whatever the 64-bit mode."""
    if type(trips) is not int:
        return lax.fori_loop(jnp.int32(0), jnp.int32(trips), body, state)
    return lax.fori_loop(0, trips, lambda i, x: body(jnp.int32(i), x), state, unroll=unroll)


def _forward(
    read: Read, best: Array, frames: Array, capacity: Any, blocks: Any, on_cpu: bool
) -> tuple[Float[Array, " lanes"], Array]:
    """Each lane's best sum at its last frame, and its words: `(capacity, lanes)`."""

    def block(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        scores = read(i)

        def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            left, best = _left_and_own(state[0], -jnp.inf, on_cpu)
            left_word, word = _left_and_own(state[1], 0, on_cpu)
            is_real, bit = frame_at(i, k) < frames, jnp.uint32(1) << k.astype(jnp.uint32)
            # NaN loses this comparison, so it stays in its own lane to the end, as +inf does.
            enters = is_real & (best < left)
            total = jnp.where(enters, left, best) + scores(k).astype(best.dtype)
            return jnp.where(is_real, total, best), jnp.where(enters, left_word | bit, word)

        best, words = state
        start = best, jnp.zeros_like(best, jnp.uint32)
        # Unrolled, a GPU fuses several frames into a launch.
        best, word = _loop(BLOCK, step, start, unroll=1 if on_cpu else BLOCK)
        return best, lax.dynamic_update_index_in_dim(words, word, i, 0)

    words = jnp.broadcast_to(jnp.zeros_like(best, jnp.uint32), (capacity, *best.shape))
    return _loop(blocks, block, (best, words))


def _walk_back(words: Array, lane: Array, frames: Array, blocks: Any) -> Int[Array, " lanes"]:
    """The frames in each lane, for paths that end in `lane` after `frames`, both `(rows,)`."""
    k = lax.iota(jnp.int32, BLOCK)

    def moves(word: Array) -> Array:
        return lax.population_count(word).astype(jnp.int32)

    def block(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (lane, counts), i = state, blocks - 1 - turn
        word = words.at[i, lane].get(mode="clip", wrap_negative_indices=False)
        lanes = lane[:, None] - moves(word[:, None] >> 1 >> k.astype(jnp.uint32))
        is_real = frame_at(i, k) < frames[:, None]
        return lane - moves(word), counts.at[lanes].add(is_real.astype(jnp.int32), mode="drop")

    start = lane + jnp.zeros_like(words[0, 0], jnp.int32), jnp.zeros_like(words[0], jnp.int32)
    return _loop(blocks, block, start)[1]


def search_lanes(
    read: Read,
    first: Real[Array, " lanes"],
    token: Int[Array, " lanes"],
    lane_frames: Int[Array, " lanes"],
    ends: Int[Array, " rows"],
    frames: Int[Array, " rows"],
    capacity: Any,
    blocks: Any,
) -> tuple[Int[Array, " lanes"], Float[Array, " lanes"]]:
    """Each lane's duration and best sum. One with no frames is a wall between two rows."""
    dtype = jnp.float64 if first.dtype == jnp.float64 else jnp.float32
    best = first.astype(dtype) + jnp.where(token == 0, 0, -jnp.inf).astype(dtype)
    best = jnp.where(lane_frames > 0, best, -jnp.inf)
    forward = functools.partial(_forward, read, best, lane_frames, capacity, blocks)
    best, words = lax.platform_dependent(cpu=lambda: forward(True), default=lambda: forward(False))
    return _walk_back(words, ends, frames, blocks) + (token == 0), best


class Lengths(NamedTuple):
    """Both are 0 in a row that cannot be searched."""

    tokens: Array
    frames: Array
    are_bad: Array


def read_lengths(tokens: Array, frames: Array, most_tokens: Any, most_frames: Any) -> Lengths:
    fine = is_countable(tokens) & is_countable(frames)
    tokens, frames = whole(tokens).astype(jnp.int32), whole(frames).astype(jnp.int32)
    fine &= (tokens <= most_tokens) & (frames <= most_frames) & (tokens <= frames)
    fine &= (tokens > 0) | (frames == 0) | (most_tokens == 0)
    return Lengths(jnp.where(fine, tokens, 0), jnp.where(fine & (tokens > 0), frames, 0), ~fine)


def row_status(lengths: Lengths, has_bad_score: Array, total: Array) -> Array:
    problems = [lengths.are_bad, has_bad_score, (lengths.tokens > 0) & (total == -jnp.inf)]
    return jnp.select(problems, [BAD_LENGTHS, BAD_SCORE, NO_PATH], FINE).astype(jnp.int8)


def search(
    scores: Real[Array, "*batch frames tokens"],
    token_lengths: Array | None,
    frame_lengths: Array | None,
    with_status: bool,
) -> tuple[Array, ...]:
    *batch, length, width = scores.shape

    def row(scores: Array, tokens: Array, frames: Array) -> tuple[Array, Array]:
        lengths, token = read_lengths(tokens, frames, width, length), lax.iota(jnp.int32, width)
        if 0 in (length, width):
            return token * 0, jnp.where(lengths.are_bad, BAD_LENGTHS, FINE).astype(jnp.int8)

        def at(i: Array, k: Array) -> Array:
            if scores.dtype != jnp.bfloat16:
                return index(scores, frame_at(i, k))
            # The CPU's compiler would widen all the scores, or copy their bits, before the loop.
            tied, frame = lax.optimization_barrier((scores, frame_at(i, k)))
            return from_bits(index(tied.view(jnp.uint16), frame), scores.dtype)

        def read(i: Array) -> Frames:
            return functools.partial(at, i)

        is_real, blocks = token < lengths.tokens, blocks_for(length + 1)
        ends, frames = lengths.tokens[None] - 1, lengths.frames[None]
        lane_frames = jnp.where(is_real, lengths.frames, 0)
        counts, best = search_lanes(
            read, scores[0], token, lane_frames, ends, frames, blocks, blocks
        )
        status = row_status(lengths, ~(best < jnp.inf).all(), take(best, ends[0]))
        return jnp.where(is_real & (status == FINE), counts, 0), status

    given = (
        jnp.broadcast_to(most if x is None else x, batch)
        for x, most in ((token_lengths, width), (frame_lengths, length))
    )
    counts, status = over_batch(row, len(batch))(lax.stop_gradient(scores), *given)
    return (counts.astype(index_dtype()), status)[: 1 + with_status]


def were_found(durations: Array, length: Any, tokens: Array | None, frames: Array | None) -> Array:
    """Whether no row of `search` was refused, which leaves it zeros."""
    width = durations.shape[-1]
    tokens, frames = (
        jnp.asarray(most if x is None else x) for x, most in ((tokens, width), (frames, length))
    )
    lengths = read_lengths(tokens, frames, width, length)
    return (~lengths.are_bad & (durations.sum(-1) == lengths.frames)).all()
