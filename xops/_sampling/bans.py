"""The classes that one row may not draw: those that would repeat an n-gram, or stop too early."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from interop._extend import by_platform
from xops._kernels import is_sharded, put, take

LONGEST_NGRAM = 128


def repeats(history: Int[Array, " n"], size: Int[Array, ""]) -> Int[Array, " n"]:
    """The tokens that would end an n-gram which `history` already holds, and -1 elsewhere.

    Negative ids are padding, and may lie anywhere.
    """
    is_token = history >= 0
    ends = jnp.cumsum(is_token, dtype=jnp.int32)
    tokens = put(jnp.full_like(history, -1), ends - 1, history, is_token)
    positions, length = lax.iota(jnp.int32, len(tokens)), is_token.sum(dtype=jnp.int32)

    def agrees(back: Array) -> Bool[Array, "n ..."]:
        """Whether the token `back` places before each is the one so far before the next."""
        earlier = take(tokens, jnp.subtract.outer(positions, back))
        return (earlier == take(tokens, length - back)) | (back >= size)

    def at_once() -> Array:
        return agrees(jnp.arange(1, LONGEST_NGRAM, dtype=jnp.int32)).all(1)

    def one_by_one() -> Array:
        """For the CPU, where comparing all 127 places takes 5 times as long at a size of 3."""
        stop = jnp.minimum(size, LONGEST_NGRAM)
        return lax.fori_loop(1, stop, lambda back, same: same & agrees(back), tokens >= -size)

    # On a mesh, to agree on the loop's length would take a collective.
    is_fixed = is_sharded(history) or is_sharded(size)
    same = at_once() if is_fixed else by_platform(cpu=one_by_one, default=at_once)
    return jnp.where(same & (size > 0) & (positions >= size - 1), tokens, -1)
