"""Equinox modules. Each takes one example: use `jax.vmap` for a batch."""

from typing import Any

import equinox as eqx
from jax import Array

from xops._durations.expand import expand
from xops._durations.scale import scale_durations
from xops._sampling.api import categorical

__all__ = ["LengthRegulator", "Sampler"]


class LengthRegulator(eqx.Module):
    """`xops.expand`, after `xops.scale_durations` if a scale or a rounding is given.

    >>> regulate = xops.nn.LengthRegulator(max_len=5)
    >>> regulate(jnp.array([1.0, 2.0]), jnp.array([1, 2]))
    Array([1., 2., 2., 0., 0.], dtype=float32)

    Args:
        max_len: The number of frames. Required under `jit` and `vmap`.
        rounding: If given, durations may be fractional and are rounded this way.

    The other options are those of `xops.expand` and `xops.scale_durations`.
    """

    max_len: int | None = eqx.field(static=True, default=None)
    axis: int | None = eqx.field(static=True, default=None, kw_only=True)
    pad_value: float = eqx.field(static=True, default=0, kw_only=True)
    return_lengths: bool = eqx.field(static=True, default=False, kw_only=True)
    rounding: str | None = eqx.field(static=True, default=None, kw_only=True)
    min_duration: int = eqx.field(static=True, default=0, kw_only=True)
    check: bool = eqx.field(static=True, default=True, kw_only=True)

    def __call__(
        self, encodings: Array, durations: Array, scale: Any = None, *, key: Array | None = None
    ) -> Any:
        """`(T, ...), (T,) -> (L, ...)`. A `scale` above 1 is slower speech. `key` is ignored."""
        if scale is not None or self.rounding is not None or self.min_duration:
            durations = scale_durations(
                durations,
                1.0 if scale is None else scale,
                rounding=self.rounding or "half_even",
                min_duration=self.min_duration,
                check=self.check,
            )
        return expand(
            encodings,
            durations,
            max_len=self.max_len,
            axis=self.axis,
            pad_value=self.pad_value,
            return_lengths=self.return_lengths,
            check=self.check,
        )


class Sampler(eqx.Module):
    """`xops.categorical` with its options held.

    >>> sample = xops.nn.Sampler(temperature=0.7, top_k=1)
    >>> sample(logits=jnp.array([0.0, 3.0, 1.0]), key=jax.random.key(0))
    Array(1, dtype=int32)

    The four filters are leaves: as arrays, they change under `filter_jit` without a new compile.
    """

    temperature: Any = eqx.field(default=1.0, kw_only=True)
    top_k: Any = eqx.field(default=None, kw_only=True)
    top_p: Any = eqx.field(default=None, kw_only=True)
    min_p: Any = eqx.field(default=None, kw_only=True)
    num_samples: int | None = eqx.field(static=True, default=None, kw_only=True)
    replace: bool = eqx.field(static=True, default=True, kw_only=True)
    method: str = eqx.field(static=True, default="iid", kw_only=True)
    return_logprobs: bool = eqx.field(static=True, default=False, kw_only=True)
    check: bool = eqx.field(static=True, default=True, kw_only=True)

    def __call__(
        self, logits: Array | None = None, *, probs: Array | None = None, key: Array, step: Any = 0
    ) -> Any:
        """A positional input is logits, as from the layer before in an `eqx.nn.Sequential`."""
        return categorical(
            logits=logits,
            probs=probs,
            key=key,
            step=step,
            num_samples=self.num_samples,
            replace=self.replace,
            method=self.method,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            return_logprobs=self.return_logprobs,
            check=self.check,
        )
