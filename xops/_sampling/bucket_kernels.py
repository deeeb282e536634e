"""Pads a batch to its bucket inside the program, around any of the sampler's kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import Rows, unpad


class Padding(NamedTuple):
    """An array that comes as two windows of a table."""

    shape: tuple[int, ...]
    is_ragged: bool
    """Whether its second axis is padded too. The table's rows then run over both."""


def _pad(table: Rows, count: Array, length: Array, padding: Padding) -> Array:
    """Repeats the last row: one of zeros is all ties, and would take the rare branch."""
    rows = jnp.minimum(lax.iota(jnp.int32, padding.shape[0]), count - 1)
    if not padding.is_ragged:
        return table.take(rows).reshape(padding.shape)
    columns = lax.iota(jnp.int32, padding.shape[1])
    padded = table.take(rows[:, None] * length + jnp.minimum(columns, length - 1))
    if padded.dtype.kind in "iu":
        # Token ids are padded with -1.
        signed = padded.astype(jnp.int64) if padded.dtype.kind == "u" else padded
        padded = jnp.where(columns[:, None] < length, signed, -1)
    return padded.reshape(padding.shape)


def on_padded(sizes: Array, *rest: Any) -> tuple[Array, ...]:
    """`sizes` has three numbers for each `Padding`, and then the true shape of a ragged result."""
    kernel: Callable[..., tuple[Array, ...]]
    *operands, kernel, static, paddings, has_ragged_result = rest
    given, numbers = iter(operands), iter(sizes)

    def restore(padding: Padding) -> Array:
        table = Rows(next(given), next(given), next(numbers))
        return _pad(table, next(numbers), next(numbers), padding)

    arrays = [next(given) if padding is None else restore(padding) for padding in paddings]
    first, *others = kernel(*arrays, *static)
    return unpad(first, list(numbers), first.size) if has_ragged_result else first, *others
