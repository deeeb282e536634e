"""Tokens to frames on a flattened batch, from index tables that the host has planned.

No shape here is the batch's own, so a few programs serve all batches. Rows come as two windows
of one size, the first rows and the last, which together cover them without a copy.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from xops._durations.kernels import average
from xops._kernels import take, take_runs, widened


def gather(first: Array, last: Array, slots: Array, pad: Array | None) -> tuple[Array]:
    """Row `slots[i]` of the two windows laid end to end, or `pad` where that is negative."""
    size, slots_down = first.shape[0], slots[..., None]
    rows = jnp.where(slots_down < size, take(first, slots), take(last, slots - size))
    return (jnp.where(slots_down < 0, jnp.zeros((), rows.dtype) if pad is None else pad, rows),)


def gather_across(
    first: Array,
    last: Array,
    shared: Array,
    pieces: Array,
    tokens: Array,
    pad: Array | None,
    series: int,
) -> tuple[Array]:
    """`gather` where each example holds several `series` of tokens, as in `(B, C, T)`.

    The result is cut into pieces of that many rows, which takes no account of its length. Piece
    `i` reads its tokens from `pieces[0, i]` on, and counts them from row `pieces[1, i]`. The
    windows have `shared` rows in common.
    """
    rows = take_runs(tokens, pieces[0], series) + pieces[1][:, None]
    return gather(first, last, jnp.where(rows < len(first), rows, rows + shared), pad)


def spread(first: Array, last: Array, slots: Array, counts: Array) -> tuple[Array]:
    """The gradient of a mean: each frame's share of its token's row."""
    (rows,) = gather(first, last, slots, None)
    return (average(widened(rows), counts[:, None]).astype(rows.dtype),)


def one_hot(
    tokens: Array, width: Array, pieces: int, narrowest: int, dtype: jnp.dtype
) -> tuple[Array]:
    """Flat rows of zeros, with a one in column `tokens[i]` unless that is negative.

    A row's `width` is at least `narrowest`, which limits the rows that a piece can meet.
    """
    piece = piece_of(narrowest)
    starts = lax.iota(jnp.int32, pieces) * piece

    def hot(rows: Array) -> Array:
        columns = take(tokens, rows)
        places = jnp.where(columns < 0, -1, rows * width + columns - starts)
        return places[:, None] == lax.iota(jnp.int32, piece)

    met = [hot(lax.div(starts, width) + i) for i in range(piece // narrowest + 1)]
    return (functools.reduce(jnp.logical_or, met).astype(dtype),)


def piece_of(narrowest: int) -> int:
    """The elements that `one_hot` fills at a time. Under 64, they take twice as long each."""
    return max(narrowest, min(4 * narrowest, 64))
