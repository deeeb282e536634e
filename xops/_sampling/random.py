"""Random bits by Threefry-2x32 (Salmon et al., 2011), addressed by what they are for.

`jax.extend.random.threefry2x32_p` gives the same bits, and on a GPU the same code. On the CPU it is
a loop that XLA cannot fuse: a million draws take 102 ms against 64.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import _u64 as u64
from xops._u64 import U64, WORD

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
# Keeps seed 0 apart from the keys that a caller splits from `jax.random.key(0)`.
_DOMAIN = np.uint32(0x786F7073)


@jax.jit  # Traced once for each shape, and not at each use.
def threefry(key: U64, counter: U64) -> U64:
    keys = (key.high, key.low, key.high ^ key.low ^ _PARITY)
    a, b = counter.high + keys[0], counter.low + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + np.uint32(group)
    return U64(a, b)


class Stream(NamedTuple):
    """One row's random numbers. What they are for, and an index, address one number."""

    key: U64

    def bits(self, use: Array | int, indices: Array) -> U64:
        return threefry(self.key, U64(jnp.asarray(use, jnp.uint32), indices.astype(jnp.uint32)))

    def uniform(self, use: Array | int, indices: Array) -> Array:
        """Between 0 and 1, and exact down to 2**-65: a rare event comes only on a tiny value."""
        high, low = (word.astype(jnp.float32) for word in self.bits(use, indices))
        return jnp.minimum((high + (low + 0.5) / WORD) / WORD, 1 - 2.0**-24)

    def exponential(self, use: Array | int, indices: Array) -> Array:
        return -jnp.log1p(-self.uniform(use, indices))


class Seeds(NamedTuple):
    seed: Array
    """One, or one for each row. Beside a `fresh` key, a third word marks the rows that take it."""
    step: Array
    fresh: Array | None
    first_row: Array | None
    """Where these rows begin in the caller's batch."""


class SeedForm(NamedTuple):
    """Which of the two come as 32-bit words on their last axis, and not as integers."""

    seed_in_words: bool
    step_in_words: bool


def _as_u64(x: Array, in_words: bool) -> U64:
    if not in_words:
        return u64.from_integer(x)
    x = x.astype(jnp.uint32)
    if x.shape[-1] == 4:
        x = x[..., :2] ^ (x[..., 2:] * 3)
    return U64(x[..., 0], x[..., 1])


def open_streams(seeds: Seeds, form: SeedForm, batch: tuple[int, ...]) -> Stream:
    """One seed gives each row a stream by its number. A row's own seed knows nothing of that.

    A word that all rows share stays a scalar.
    """
    seed, step = _as_u64(seeds.seed, form.seed_in_words), _as_u64(seeds.step, form.step_in_words)
    is_shared = jnp.array(not seed.low.ndim)
    if seeds.fresh is not None:
        is_shared, fresh = seeds.seed[..., 2] > 0, _as_u64(seeds.fresh, True)
        seed = U64(*(jnp.where(is_shared, a, b) for a, b in zip(fresh, seed, strict=True)))
    rows = jnp.arange(math.prod(batch), dtype=jnp.uint32).reshape(batch)
    rows = rows if seeds.first_row is None else rows + seeds.first_row
    key = threefry(seed, U64(step.high ^ _DOMAIN, step.low))
    low = key.low + jnp.where(is_shared, rows, np.uint32(0))
    return Stream(U64(jnp.broadcast_to(key.high, batch if key.high.ndim else ()), low))
