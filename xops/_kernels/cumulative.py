"""Many draws from one row, by searching its running sum in 62-bit fixed point.

A float32 running sum stops growing at 2**24 equal weights.
"""

import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import wide
from xops._kernels.common import take
from xops._kernels.control import Pace
from xops._kernels.noise import Stream
from xops._kernels.race import has_mass
from xops._kernels.weights import Row
from xops._kernels.wide import Wide

_SCALE_BITS = 30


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


def _passed(ends: Wide, targets: Wide, pace: Pace) -> Array:
    """How many of the ascending `ends` each target has reached. The last is above them all."""
    bits = (ends.high.shape[0] - 1).bit_length()
    # A table of where each value of the leading bits starts saves most of the binary search.
    shift = max(_SCALE_BITS - bits, 0)
    buckets = (ends.high >> shift).astype(jnp.int32) + 1
    starts = jnp.zeros((1 << bits) + (1 << bits >> 10) + 3, jnp.int32)
    starts = jnp.cumsum(starts.at[buckets].add(1, indices_are_sorted=True), dtype=jnp.int32)
    bucket = (targets.high >> shift).astype(jnp.int32)
    count = take(starts, bucket)
    widest = (take(starts, bucket + 1) - count).max()

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, step = state
        end = Wide(*(take(word, count + step - 1) for word in ends))
        return jnp.where(wide.less(targets, end), count, count + step), step >> 1

    step = jnp.where(widest > 0, 1 << (31 - lax.clz(widest)), 0)
    return pace.repeat(lambda state: state[1] > 0, halve, (count, step), bits + 1)[0]


def draw(
    row: Row, floor: Array | None, stream: Stream, count: int, method: str, pace: Pace
) -> Array:
    masses = row.masses(floor)
    shares = row.weigh(row.values, floor) * (2.0**_SCALE_BITS / masses.sum())
    ends = wide.running_sum(wide.from_float(shares))
    targets = wide.fraction_of(_positions(stream, count, method), Wide(ends.high[-1], ends.low[-1]))
    return jnp.where(has_mass(masses), _passed(ends, targets, pace), -1)
