"""From fractional durations to whole ones."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, Real

from xops import _u64 as u64
from xops._kernels import index_dtype, vector

# The largest float32 that int32 holds.
LONGEST = 2.0**31 - 128


def usable(x: Array) -> Array:
    """Negatives and NaN as 0."""
    return jnp.where(x > 0, jnp.minimum(x, LONGEST), 0)


def rounded_running_sum(x: Array, rounding: Callable[[Array], Array]) -> Array:
    """`rounding` of the exact running sum's nearest float32, as uint32, on any device."""
    whole, fraction = u64.running_sum(u64.from_float(x))
    base, rest = whole.astype(jnp.float32), fraction.astype(jnp.float32) / u64.WORD
    return whole + (rounding(base + rest) - base).astype(jnp.uint32)


def _with_minimum(counts: Array, real: Array, minimum: Array) -> Array:
    """Keeps each row's total. A short token takes its frames from the tokens that follow it, or at
    the row's end from those before. If the minimum does not fit, every real token gets just that.
    """
    ends, tokens = (jnp.cumsum(x, -1, dtype=jnp.uint32) for x in (counts, real))
    # The frames that the tokens so far have above their minimum, which must never fall.
    fits = minimum <= ends[..., -1:] // jnp.maximum(tokens[..., -1:], 1)
    spare = jnp.where(fits, ends - jnp.minimum(ends, minimum * tokens), 0)
    spare = jnp.minimum(lax.cummax(spare, spare.ndim - 1), spare[..., -1:])
    # A total of 2**32 frames or more has wrapped, and cannot be kept.
    has_wrapped = (ends < counts).any(-1, keepdims=True)
    return jnp.where(has_wrapped, counts, jnp.diff(spare, prepend=jnp.uint32(0)) + minimum * real)


def scales_cleanly(durations: Array, factor: Array, minimum: Array) -> Bool[Array, ""]:
    durations, factor = _operands(durations, factor)
    fine = (durations >= 0) & (factor >= 0) & (durations * factor < 2.0**31)
    return jnp.all(fine) & (minimum >= 0)


def _operands(durations: Array, factor: Array) -> tuple[Array, Array]:
    durations, factor = (lax.stop_gradient(x.astype(jnp.float32)) for x in (durations, factor))
    if 0 < factor.ndim < durations.ndim:
        factor = factor[..., None]
    return durations, factor


def scale(
    durations: Real[Array, "*batch tokens"],
    factor: Real[Array, "..."],
    minimum: Int[Array, ""],
    rounding: str,
    check: bool,
) -> tuple[Array, ...]:
    """The counts, and with `check`, whether the input was good."""
    status = (scales_cleanly(durations, factor, minimum),) if check else ()
    durations, factor = _operands(durations, factor)
    scaled = jnp.where(factor > 0, usable(durations * factor), 0)
    if rounding == "cumulative":
        counts = jnp.diff(rounded_running_sum(scaled, jnp.round), prepend=jnp.uint32(0))
        counts = _with_minimum(counts, durations > 0, jnp.maximum(minimum, 0).astype(jnp.uint32))
    elif rounding == "half_up":
        counts = jnp.floor(scaled + 0.5)
    else:
        counts = jnp.ceil(scaled) if rounding == "ceil" else jnp.round(scaled)
    counts = counts.astype(index_dtype())
    return (
        jnp.where(durations > 0, jnp.maximum(counts, minimum.astype(counts.dtype)), counts),
        *status,
    )


def scale_flat(
    first: Array,
    last: Array | None,
    counts: Array | None,
    factor: Array,
    minimum: Array,
    size: int,
    rounding: str,
    check: bool,
) -> tuple[Array, ...]:
    """`scale` where each token stands alone. `counts` gives the windows' and the true count."""
    if counts is not None:
        first = vector(first, last, counts[0], size)
        first = jnp.where(lax.iota(jnp.int32, size) < counts[1], first, jnp.zeros((), first.dtype))
    return scale(first, factor, minimum, rounding, check)
