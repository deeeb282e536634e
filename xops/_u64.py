"""Unsigned 64-bit arithmetic on pairs of uint32, since a caller's trace may have no uint64."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

WORD = 2.0**32


class U64(NamedTuple):
    high: Array
    low: Array


def constant(value: int) -> U64:
    return U64(jnp.asarray(np.uint32(value >> 32)), jnp.asarray(np.uint32(value & 0xFFFFFFFF)))


def from_integer(x: Array) -> U64:
    """Any integers, in two's complement."""
    if x.dtype.itemsize == 8:
        return U64((x >> 32).astype(jnp.uint32), x.astype(jnp.uint32))
    return U64(jnp.where(x < 0, ~np.uint32(0), np.uint32(0)), x.astype(jnp.uint32))


def from_float(x: Array) -> U64:
    """A float from 0 up to 2**32 as its whole part, and its fraction in units of 2**-32."""
    whole = jnp.floor(x)
    return U64(whole.astype(jnp.uint32), ((x - whole) * WORD).astype(jnp.uint32))


def add(a: U64, b: U64) -> U64:
    low = a.low + b.low
    return U64(a.high + b.high + (low < a.low).astype(jnp.uint32), low)


def subtract(a: U64, b: U64) -> U64:
    return U64(a.high - b.high - (a.low < b.low).astype(jnp.uint32), a.low - b.low)


def running_sum(x: U64) -> U64:
    """Along the last axis. Integers add up to the same in any order, unlike floats."""
    low = jnp.cumsum(x.low, -1, jnp.uint32)
    return U64(jnp.cumsum(x.high + (low < x.low).astype(jnp.uint32), -1, jnp.uint32), low)


def rounded_running_sum(x: Array, rounding: Callable[[Array], Array]) -> Array:
    """`rounding` of the exact running sum's nearest float32, as uint32, on any device."""
    whole, fraction = running_sum(from_float(x))
    base, rest = whole.astype(jnp.float32), fraction.astype(jnp.float32) / WORD
    return whole + (rounding(base + rest) - base).astype(jnp.uint32)


def less(a: U64, b: U64) -> Array:
    return (a.high < b.high) | ((a.high == b.high) & (a.low < b.low))


def product(a: Array, b: Array) -> U64:
    """The full product of two uint32."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a1 * b0 + ((a0 * b0) >> 16)
    other = a0 * b1 + (middle & 0xFFFF)
    return U64(a1 * b1 + (middle >> 16) + (other >> 16), a * b)


def fraction_of(fraction: U64, x: U64) -> U64:
    """`x * fraction / 2**64`, too low by under 3, and so always below `x`."""
    zero = jnp.zeros_like(fraction.high)
    total = product(fraction.high, x.high)
    total = add(total, U64(zero, product(fraction.high, x.low).high))
    return add(total, U64(zero, product(fraction.low, x.high).high))


def share(amount: Array, part: U64, whole: U64) -> Array:
    """`amount * part / whole`, exactly and with halves to even, for an `amount` under 2**31.

    It is long multiplication by the bits of `amount`, with `whole` taken out wherever it fits.
    """

    def add_on(state: tuple[Array, U64], term: U64) -> tuple[Array, U64]:
        (quotient, rest), room = state, subtract(whole, term)
        fits = less(rest, room)
        pairs = zip(add(rest, term), subtract(rest, room), strict=True)
        return quotient + ~fits, U64(*(jnp.where(fits, a, b) for a, b in pairs))

    def next_bit(done: Array, state: tuple[Array, U64]) -> tuple[Array, U64]:
        bit = amount >> (30 - done).astype(jnp.uint32) & 1
        return add_on(add_on((2 * state[0], state[1]), state[1]), U64(*(bit * w for w in part)))

    zero = part.low & amount & 0
    quotient, rest = lax.fori_loop(0, 31, next_bit, (zero, U64(zero, zero)))
    lack = subtract(whole, rest)
    return quotient + jnp.where(quotient % 2 == 1, ~less(rest, lack), less(lack, rest))
