"""The duration ops on a flattened batch, from index tables that the host has planned.

No shape here is the batch's own, so a few programs serve all batches. Rows come as two windows
of one size, the first rows and the last, which together cover them without a copy.
"""

import jax.numpy as jnp
from jax import Array, lax

from xops._kernels.common import take, widened
from xops._kernels.durations import average, counted


def gather(first: Array, last: Array, slots: Array, pad: Array | None) -> tuple[Array]:
    """Row `slots[i]` of the two windows laid end to end, or `pad` where that is negative."""
    size, slots_down = first.shape[0], slots[:, None]
    rows = jnp.where(slots_down < size, take(first, slots), take(last, slots - size))
    return (jnp.where(slots_down < 0, jnp.zeros((), rows.dtype) if pad is None else pad, rows),)


def spread(first: Array, last: Array, slots: Array, counts: Array) -> tuple[Array]:
    """The gradient of a mean: each frame's share of its token's row."""
    (rows,) = gather(first, last, slots, None)
    return (average(widened(rows), counts[:, None]).astype(rows.dtype),)


def add_up(
    first: Array,
    last: Array,
    tokens: Array,
    counts: Array | None,
    ignore: Array | None,
    size: int,
    mean: bool,
) -> tuple[Array]:
    """Adds row `i` of window `w` to row `tokens[w, i]` of the result, unless that is negative."""

    def scatter(windows: list[Array]) -> Array:
        # A scatter keeps to one thread, but two that are independent run side by side. With equal
        # sizes, they would start from copies of one array of zeros: a quarter of the time.
        a, b = lax.optimization_barrier(
            [
                jnp.zeros((size + i, first.shape[1]), window.dtype)
                .at[tokens[i]]
                .add(window, mode="drop", wrap_negative_indices=False)
                for i, window in enumerate(windows)
            ]
        )
        return a + b[:size]

    windows = [widened(first), widened(last)]
    if ignore is not None:
        kept = [counted(window, ignore) for window in (first, last)]
        windows = [jnp.where(k, window, 0) for k, window in zip(kept, windows, strict=True)]
        counts = scatter([k.astype(jnp.int32) for k in kept])
    total = scatter(windows)
    if mean and counts is not None:
        total = average(total, counts.reshape(size, -1))
    return (total.astype(first.dtype),)


def one_hot(tokens: Array, width: Array, size: int, dtype: jnp.dtype) -> tuple[Array]:
    """Flat rows of `width` zeros, with a one in column `tokens[i]` unless that is negative."""
    positions = jnp.where(
        tokens < 0, size, jnp.arange(len(tokens), dtype=jnp.int32) * width + tokens
    )
    return (jnp.zeros(size, dtype).at[positions].set(jnp.ones((), dtype), mode="drop"),)
