"""Reading a tensor of any layout where it lies, as `_spans.span` hands it over."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Shaped

from xops._kernels import take, take_runs


class Memory(NamedTuple):
    """`size` flat elements as two windows of one length: the first elements, and the last."""

    first: Shaped[Array, " window"]
    last: Shaped[Array, " window"]
    size: Int[Array, ""]

    @property
    def last_start(self) -> Int[Array, ""]:
        return self.size - len(self.last)

    def at(self, places: Int[Array, "*shape"]) -> Shaped[Array, "*shape"]:
        """A place outside the memory gives any other's element."""
        late = take(self.last, places - self.last_start)
        return jnp.where(places < len(self.first), take(self.first, places), late)

    def runs(self, starts: Int[Array, "*shape"], count: int) -> Shaped[Array, "*shape count"]:
        """`count` elements from each of `starts`. The windows must share at least that many."""
        late = take_runs(self.last, starts - self.last_start, count)
        is_early = (starts + count <= len(self.first))[..., None]
        return jnp.where(is_early, take_runs(self.first, starts, count), late)


def from_bits(x: Array, dtype: jnp.dtype) -> Array:
    """Narrow floats come as their bits, since XLA's CPU compiler would widen a whole window."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)
