"""Many draws from one row, by searching its running sum in 62-bit fixed point.

A float32 running sum stops growing at 2**24 equal weights.
"""

import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import wide
from xops._kernels.control import varying_like
from xops._kernels.noise import Stream
from xops._kernels.race import has_mass
from xops._kernels.weights import Row, block_sums
from xops._kernels.wide import Wide


def _positions(stream: Stream, count: int, method: str) -> Wide:
    """Where the draws fall, as fractions of 2**64."""
    draws = jnp.arange(count, dtype=jnp.uint32)
    uniform = stream.bits(0, jnp.zeros(1, jnp.uint32) if method == "systematic" else draws)
    if method == "iid":
        return uniform
    stratum = wide.constant((2**64 - 1) // count)
    start = wide.product(draws, stratum.low)
    start = Wide(start.high + draws * stratum.high, start.low)
    return wide.add(start, wide.fraction_of(uniform, stratum))


def _passed(ends: Wide, targets: Wide) -> Array:
    """How many of the ascending `ends` each target has reached. The last is above them all."""
    size = ends.high.shape[0]
    rounds = (size - 1).bit_length()
    table = jnp.stack(ends, 1)

    def halve(i: Array, count: Array) -> Array:
        trial = count + (jnp.int32(1 << (rounds - 1)) >> i.astype(jnp.int32))
        end = table.at[trial - 1].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(wide.less(targets, Wide(end[:, 0], end[:, 1])), count, trial)

    start = varying_like(targets.high, jnp.zeros(targets.high.shape, jnp.int32))
    return lax.fori_loop(jnp.int32(0), jnp.int32(rounds), halve, start) if rounds else start


def draw(row: Row, floor: Array | None, stream: Stream, count: int, method: str) -> Array:
    weights = row.weigh(row.values, floor)
    masses = block_sums(weights)
    ends = wide.running_sum(wide.from_float(weights * (2.0**30 / masses.sum())))
    total = Wide(ends.high[-1], ends.low[-1])
    drawn = _passed(ends, wide.fraction_of(_positions(stream, count, method), total))
    return jnp.where(has_mass(masses), drawn, -1)
