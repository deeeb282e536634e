"""Seeds, keys and steps, with all 64 bits whatever JAX's x64 setting."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from interop._extend import Array, Tensor, fresh_key, is_key
from xops import _checks
from xops._sampling.checks import per_row


def key_for(data: Tensor, seed: Any, key: Any) -> Any:
    """The words of the key to draw with, or None if there is a seed."""
    if key is not None:
        if seed is not None:
            raise TypeError("Both seed and key were given; expected one at most.")
        return jax.random.key_data(key) if is_key(key) else key
    if seed is not None:
        if type(seed) is not int and is_key(seed):
            raise TypeError("seed is a JAX key; expected an integer. Pass it as key=.")
        return None
    key = fresh_key(data)
    if key is None:
        raise ValueError("JAX has no global generator; expected seed= or key=. Pass one of them.")
    return key


def _split(name: str, value: Any) -> Any:
    """Python integers as nested pairs of words. NumPy would make floats of [-1, 2**63]."""
    if isinstance(value, list | tuple | range):
        return [_split(name, item) for item in value]
    number = _checks.integer(name, value)
    if not -(1 << 63) <= number < 1 << 64:
        raise ValueError(f"{name} is {number}; expected an integer of at most 64 bits.")
    return (number >> 32) & 0xFFFFFFFF, number & 0xFFFFFFFF


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return len(value) > 0 and all(map(_is_literal, value))
    return isinstance(value, int | np.integer)


def read_integers(name: str, value: Any, batch: Sequence[Any]) -> tuple[Array, bool]:
    """A seed or a step, and whether it has been split into words on its last axis."""
    if type(value) is int and 0 <= value < 1 << 64:
        return np.array(divmod(value, 1 << 32), np.uint32), True
    if _is_literal(value):
        return per_row(name, np.array(_split(name, value), np.uint32), batch, words=True), True
    array = per_row(name, _checks.as_array(name, value), batch)
    if array.dtype.kind not in "iu" and 0 not in array.shape:
        raise TypeError(f"{name} has dtype {array.dtype}; expected integers.")
    if not isinstance(array, np.ndarray):
        return array, False
    bits = array.astype(np.uint64)
    return np.stack([bits >> np.uint64(32), bits], -1).astype(np.uint32), True


def read_key(key: Any, batch: Sequence[Any]) -> tuple[Array, bool]:
    words = _checks.as_array("key", key)
    if words.dtype.kind not in "iu" or words.shape[-1:] not in ((2,), (4,)):
        raise TypeError(
            f"key is {words.dtype} of shape {words.shape}; expected a JAX key, as from "
            "jax.random.key(0). Pass an integer as seed=."
        )
    if isinstance(words, np.ndarray):
        words = words.astype(np.uint32, copy=False)
    return per_row("key", words, batch, words=True), True
