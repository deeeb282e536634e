"""Many draws from one row: Gumbel-top-k without replacement, and the inverse CDF with it."""

import jax.numpy as jnp
from jax import Array, lax

from xops import _u64 as u64
from xops._kernels import is_sharded, take
from xops._sampling.blocks import Cut, Row, has_mass, real
from xops._sampling.random import Stream
from xops._sampling.rows import Steps
from xops._u64 import U64

_SCALE_BITS = 30


def gumbel_top_k(row: Row, cut: Cut | None, stream: Stream, count: int) -> Array:
    """`count` distinct classes in order of drawing, or -1 if there are too few."""
    assert row.inverse_temperature is not None
    classes = jnp.arange(row.classes, dtype=jnp.int32)
    values = real(row.values)
    allowed = (values > -jnp.inf) & (True if cut is None else cut.keeps(values, classes))
    # In logarithms, so that weights too small for a float still come in order.
    logs = jnp.maximum((values - row.max) * row.inverse_temperature, jnp.finfo(values.dtype).min)
    noise = -jnp.log(stream.exponential(0, classes)).astype(values.dtype)
    scores = jnp.where(allowed, logs + noise, -jnp.inf)

    def by_sorting() -> Array:
        lost = noise - (scores - logs)
        return lax.sort((-scores, -lost, classes), num_keys=2)[2][:count]

    if is_sharded(values) or 16 * count > row.classes:
        drawn = by_sorting()
    else:
        # Merged with a later slice, top_k turns into a full sort: 50 times the time.
        best, drawn = map(lax.optimization_barrier, lax.top_k(scores, count))
        # Far below the maximum, rounding swallows the noise, and ties would go to the lower class.
        drawn = Steps().when(best[-1] < -256, by_sorting, drawn)
    enough = jnp.sum(allowed, dtype=jnp.int32) >= count
    return jnp.where(enough & has_mass(row.masses()), drawn, -1)


def _positions(stream: Stream, count: int, method: str) -> U64:
    """Where the draws fall, as fractions of 2**64."""
    draws = jnp.arange(count, dtype=jnp.uint32)
    uniform = stream.bits(0, jnp.zeros(1, jnp.uint32) if method == "systematic" else draws)
    if method == "iid":
        return uniform
    stratum = u64.constant((2**64 - 1) // count)
    start = u64.product(draws, stratum.low)
    start = U64(start.high + draws * stratum.high, start.low)
    return u64.add(start, u64.fraction_of(uniform, stratum))


def _passed(ends: U64, targets: U64, steps: Steps) -> Array:
    """How many of the ascending `ends` each target has reached. The last is above them all."""
    bits = (ends.high.shape[0] - 1).bit_length()
    # A table of where each value of the leading bits starts saves most of the binary search.
    shift = max(_SCALE_BITS - bits, 0)
    cells = (ends.high >> shift).astype(jnp.int32) + 1
    starts = jnp.zeros((1 << bits) + (1 << bits >> 10) + 3, jnp.int32)
    starts = jnp.cumsum(starts.at[cells].add(1, indices_are_sorted=True), dtype=jnp.int32)
    cell = (targets.high >> shift).astype(jnp.int32)
    count = take(starts, cell)
    widest = (take(starts, cell + 1) - count).max()

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, step = state
        end = U64(*(take(word, count + step - 1) for word in ends))
        return jnp.where(u64.less(targets, end), count, count + step), step >> 1

    step = jnp.where(widest > 0, 1 << (31 - lax.clz(widest)), 0)
    return steps.repeat(lambda state: state[1] > 0, halve, (count, step), bits + 1)[0]


def inverse_cdf(
    row: Row, cut: Cut | None, stream: Stream, count: int, method: str, steps: Steps
) -> Array:
    """Many draws, from a running sum in 62-bit fixed point: float32 stops at 2**24 terms."""
    masses = row.masses(cut)
    shares = row.weigh(real(row.values), lax.iota(jnp.int32, row.classes), cut)
    shares *= 2.0**_SCALE_BITS / masses.sum()
    ends = u64.running_sum(u64.from_float(shares))
    targets = u64.fraction_of(_positions(stream, count, method), U64(ends.high[-1], ends.low[-1]))
    return jnp.where(has_mass(masses), _passed(ends, targets, steps), -1)
