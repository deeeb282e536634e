"""Random bits by Threefry-2x32 (Salmon et al., 2011), addressed by what they are for.

JAX's own generator gives the same function, but not at addresses of the caller's choice.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xops._kernels.wide import WORD, Wide

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
# Keeps seed 0 apart from the keys that a caller splits from `jax.random.key(0)`.
_DOMAIN = np.uint32(0x786F7073)


@jax.jit  # Traced once for each shape, and not at each use.
def threefry(key: Wide, counter: Wide) -> Wide:
    keys = (key.high, key.low, key.high ^ key.low ^ _PARITY)
    a, b = counter.high + keys[0], counter.low + keys[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + np.uint32(turn)
    return Wide(a, b)


class Stream(NamedTuple):
    """One row's random numbers. The same lane and place always give the same number."""

    key: Wide

    def bits(self, lane: Array | int, places: Array) -> Wide:
        return threefry(self.key, Wide(jnp.asarray(lane, jnp.uint32), places.astype(jnp.uint32)))

    def exponential(self, lane: Array | int, places: Array) -> Array:
        """Exact down to 2**-65: a rare class wins its race only on a tiny value."""
        high, low = (word.astype(jnp.float32) for word in self.bits(lane, places))
        uniform = (high + (low + 0.5) / WORD) / WORD
        return -jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24))


def open_stream(seed: Wide, step: Wide, row: Array) -> Stream:
    key = threefry(seed, Wide(step.high ^ _DOMAIN, step.low))
    return Stream(Wide(key.high, key.low + row))
