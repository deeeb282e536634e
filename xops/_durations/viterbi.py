"""The search itself: a Viterbi pass over the frames, and a walk back along its choices.

Each frame needs the one before it, so all the parallel work is across tokens, and a GPU's time goes
on launches. So frames go in blocks of 32. For each block, a token keeps its best path as a uint32,
with a bit for each frame at which that path moves on. The walk back then takes a block at a step.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Real, UInt32

from interop._extend import Size, by_platform
from xops._kernels import take

BLOCK = 32

T = TypeVar("T")


def blocks_for(frames: Size) -> Size:
    return (frames + BLOCK - 1) // BLOCK


def best_paths(
    scores: Real[Array, "frames columns"],
    token: Int[Array, " columns"],
    frames: Int[Array, " columns"],
    last_columns: Int[Array, " examples"],
    blocks: Int[Array, ""] | int,
) -> tuple[Int[Array, " columns"], Float[Array, " columns"]]:
    """Each column's duration, and the best sum of a path that ends there.

    The examples lie side by side. A column holds token number `token` of an example that has
    `frames` frames, or 0 if the column is unused. Only the first `blocks` blocks are read.
    """
    dtype = jnp.float64 if scores.dtype == jnp.float64 else jnp.float32
    scores = scores.astype(dtype)
    sums = scores[0] + jnp.where(token == 0, 0, -jnp.inf).astype(dtype)
    sums = jnp.where(frames > 0, sums, -jnp.inf)
    # Unrolled, a GPU fuses several frames into a launch. The CPU would only compile for longer.
    sums, paths = by_platform(
        cpu=lambda: _forward(scores, sums, token, frames, blocks, unroll=1),
        default=lambda: _forward(scores, sums, token, frames, blocks, unroll=BLOCK),
    )
    example_frames = jnp.where(last_columns >= 0, take(frames, last_columns), 0)
    counts = _walk_back(paths, last_columns, example_frames, blocks)
    return counts + ((token == 0) & (frames > 0)), sums


def _loop(trips: Array | int, body: Callable[[Array, T], T], state: T, unroll: int = 1) -> T:
    """`fori_loop` with an int32 counter, whatever the 64-bit mode."""
    if type(trips) is not int:
        return lax.fori_loop(jnp.int32(0), jnp.int32(trips), body, state)
    return lax.fori_loop(0, trips, lambda i, x: body(jnp.int32(i), x), state, unroll=unroll)


def _frame(block: Array, k: Array) -> Array:
    """Frame 0 starts the search, and is in no block."""
    return 1 + block * BLOCK + k


def _previous_column(x: Array) -> Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(1, -1, 0)])


def _forward(
    scores: Array, sums: Array, token: Array, frames: Array, blocks: Array | int, unroll: int
) -> tuple[Float[Array, " columns"], UInt32[Array, "blocks columns"]]:
    # No path moves into a first token from the example beside it.
    may_move_until = lax.optimization_barrier(jnp.where(token > 0, frames, 0))

    def block(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (sums, path), frame = state, _frame(i, k)
            previous, is_real = _previous_column(sums), frame < frames
            # NaN loses this comparison, so it stays in its own column to the end, as +inf does.
            moves = (frame < may_move_until) & (sums < previous)
            score = lax.dynamic_index_in_dim(scores, frame, 0, False, allow_negative_indices=False)
            sums = jnp.where(is_real, jnp.where(moves, previous, sums) + score, sums)
            bit = jnp.uint32(1) << k.astype(jnp.uint32)
            return sums, jnp.where(moves, _previous_column(path) | bit, path)

        sums, paths = state
        sums, path = _loop(BLOCK, step, (sums, jnp.zeros_like(sums, jnp.uint32)), unroll)
        return sums, lax.dynamic_update_index_in_dim(paths, path, i, 0)

    paths = jnp.zeros_like(sums, jnp.uint32, shape=(blocks_for(scores.shape[0]), *sums.shape))
    return _loop(blocks, block, (sums, paths))


def _walk_back(
    paths: Array, column: Int[Array, " examples"], frames: Array, blocks: Array | int
) -> Int[Array, " columns"]:
    """The frames in each column but frame 0, for paths that end in `column` after `frames`."""
    k = lax.iota(jnp.int32, BLOCK)

    def moves(path: Array) -> Array:
        return lax.population_count(path).astype(jnp.int32)

    def block(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (column, counts), i = state, blocks - 1 - done
        path = paths.at[i, column].get(mode="clip", wrap_negative_indices=False)
        columns = column[:, None] - moves(path[:, None] >> 1 >> k.astype(jnp.uint32))
        is_real = _frame(i, k) < frames[:, None]
        return column - moves(path), counts.at[columns].add(is_real.astype(jnp.int32), mode="drop")

    # Under shard_map, a loop's state must vary over the same axes from the start.
    counts = jnp.zeros_like(paths[0], jnp.int32)
    return _loop(blocks, block, (column + counts[0], counts))[1]
