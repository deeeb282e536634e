"""Random bits by Threefry-2x32 (Salmon et al., 2011), addressed by what they are for.

`jax.extend.random.threefry2x32_p` gives the same bits, and on a GPU the same code. On the CPU it is
a loop that XLA cannot fuse: a million draws take 102 ms against 64.
"""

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
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + np.uint32(turn)
    return U64(a, b)


class Stream(NamedTuple):
    """One row's random numbers. A turn and a place in it address one number."""

    key: U64

    def bits(self, turn: Array | int, places: Array) -> U64:
        return threefry(self.key, U64(jnp.asarray(turn, jnp.uint32), places.astype(jnp.uint32)))

    def exponential(self, turn: Array | int, places: Array) -> Array:
        """Exact down to 2**-65: a rare class is drawn only on a tiny value."""
        high, low = (word.astype(jnp.float32) for word in self.bits(turn, places))
        uniform = (high + (low + 0.5) / WORD) / WORD
        return -jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24))


def open_stream(seed: U64, step: U64, row: Array) -> Stream:
    key = threefry(seed, U64(step.high ^ _DOMAIN, step.low))
    return Stream(U64(key.high, key.low + row))


def as_u64(x: Array, in_words: bool) -> U64:
    """Integers, or the 32-bit words of a key on the last axis."""
    if not in_words:
        return u64.from_integer(x)
    x = x.astype(jnp.uint32)
    if x.shape[-1] == 4:
        x = x[..., :2] ^ (x[..., 2:] * 3)
    return U64(x[..., 0], x[..., 1])
