"""Seeds, keys and steps, with all 64 bits whatever JAX's x64 setting."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from interop._extend import (
    Array,
    Route,
    Spec,
    Tensor,
    bounded,
    fetch,
    fresh_key,
    in_cuda_graph,
    is_key,
    is_symbolic,
    key_from,
)
from xops import _checks
from xops._buckets import reshaped
from xops._sampling.buckets import FIRST_ROW
from xops._sampling.checks import per_row
from xops._sampling.random import SeedForm

_LISTS = (list, tuple, range)
_ROW_0 = np.array(0, np.uint32)
_NO_KEY = _STEP_0 = np.zeros(2, np.uint32)
_form = bounded(4)(SeedForm)


def _from_generator(data: Tensor, generator: Any) -> Any:
    key = key_from(generator)
    if key is not None and is_symbolic(data) and not is_symbolic(key):
        raise TypeError(
            "seed is a generator that this graph cannot advance, so every run would draw the same. "
            "Pass a key, or integers for seed and step."
        )
    if key is not None and in_cuda_graph(data) and not in_cuda_graph(key):
        raise TypeError(
            "seed is a generator on the host, so every replay of this CUDA graph would draw the "
            "same. Pass no seed, or tensors on the GPU for seed and step."
        )
    return key


def _settled(data: Tensor, seeds: Any, unseeded: list[None]) -> Any:
    """A list with an integer for each generator. Each None is also added to `unseeded`."""
    if isinstance(seeds, list | tuple):
        return [seed if type(seed) is int else _settled(data, seed, unseeded) for seed in seeds]
    if seeds is None:
        unseeded.append(None)
        return None
    key = _from_generator(data, seeds)
    if key is None:
        return seeds
    high, low = map(int, fetch(key))
    return high << 32 | low


def seed_and_key(data: Tensor, seed: Any, key: Any) -> tuple[Any, Any]:
    """Integers, and the words of a key. There are both where the key serves unseeded rows."""
    if key is not None:
        if seed is not None:
            raise TypeError("Both seed and key were given; expected one at most.")
        return None, jax.random.key_data(key) if is_key(key) else key
    if type(seed) is int:
        return seed, None
    if type(seed) in (list, tuple):
        unseeded: list[None] = []
        seed = _settled(data, seed, unseeded)
        if not unseeded:
            return seed, None
    elif seed is not None:
        if is_key(seed):
            raise TypeError("seed is a JAX key; expected an integer. Pass it as key=.")
        key = _from_generator(data, seed)
        return (seed, None) if key is None else (None, key)
    key = fresh_key(data)
    if key is None:
        raise ValueError("JAX has no global generator; expected seed= or key= for every row.")
    return seed, key


def _split(name: str, value: Any) -> Any:
    """Python integers as two words and a mark for None. NumPy would make floats of [-1, 2**63]."""
    if isinstance(value, _LISTS):
        return [_split(name, item) for item in value]
    if value is None and name == "seed":
        return 0, 0, 1
    number = _checks.integer(name, value)
    if not -(1 << 63) <= number < 1 << 64:
        raise ValueError(f"{name} is {number}; expected an integer of at most 64 bits.")
    return (number >> 32) & 0xFFFFFFFF, number & 0xFFFFFFFF, 0


def _is_literal(value: Any) -> bool:
    if isinstance(value, _LISTS):
        return len(value) > 0 and all(map(_is_literal, value))
    return value is None or isinstance(value, int | np.integer)


def _read_integers(name: str, value: Any) -> tuple[Array, bool]:
    """A seed or a step, and whether it has been split into words on its last axis."""
    if type(value) is int and 0 <= value < 1 << 64:
        return np.array((value >> 32, value & 0xFFFFFFFF), np.uint32), True
    if _is_literal(value):
        words = _checks.as_array(name, _split(name, value)).astype(np.uint32)
        return words if isinstance(value, _LISTS) else words[:2], True
    array = _checks.as_array(name, value)
    if array.dtype.kind not in "iu" and 0 not in array.shape:
        raise TypeError(f"{name} has dtype {array.dtype}; expected integers.")
    if not isinstance(array, np.ndarray):
        return array, False
    bits = array.astype(np.uint64)
    return np.stack([bits >> np.uint64(32), bits], -1).astype(np.uint32), True


def _one_or_each(name: str, seeds: Array, batch: Sequence[Any], rank: int) -> Array:
    """Seeds with `rank` axes of words. They do not broadcast, or rows would share their noise."""
    shape, words = seeds.shape[: seeds.ndim - rank], seeds.shape[seeds.ndim - rank :]
    if not shape or not _checks.differ(shape, batch):
        return seeds
    if all(type(size) is int and size == 1 for size in shape):
        return reshaped(seeds, words)
    raise ValueError(
        f"{name} has shape {shape}{' before its last axis' * (name == 'key')}; expected one for "
        f"all rows, or exactly one for each row: {tuple(batch)}."
    )


def _read_key(key: Any, batch: Sequence[Any]) -> Array:
    words = _checks.as_array("key", key)
    if words.dtype.kind not in "iu" or words.shape[-1:] not in ((2,), (4,)):
        raise TypeError(
            f"key is {words.dtype} of shape {words.shape}; expected a JAX key, as from "
            "jax.random.key(0). Pass an integer as seed=."
        )
    if type(words) is np.ndarray:
        words = words.astype(np.uint32, copy=False)
    return _one_or_each("key", words, batch, 1)


def read_seeds(
    args: Any, batch: Sequence[Any], route: Route
) -> tuple[tuple[Array, ...], SeedForm, tuple[int, ...]]:
    """The arrays of `random.Seeds`, their form, and their ranks for one row."""
    fresh = None if args.key is None else _read_key(args.key, batch)
    if args.seed is None:
        seed, in_words, fresh = fresh, True, None
    else:
        seed, in_words = _read_integers("seed", args.seed)
        seed = _one_or_each("seed", seed, batch, in_words)
        if in_words and seed.shape == (3,):
            # A list of one seed, or of one None.
            seed, fresh = fresh if seed[2] else seed[:2], None
        elif fresh is None and in_words and seed.shape[-1] == 3:
            # A batch with no unseeded row shares its program with one that has some.
            fresh = _NO_KEY
    step: Array = _STEP_0
    step_in_words = True
    if args.step is None:
        if getattr(args, "generated", None) is not None:
            step, step_in_words = None, False  # The kernel counts those tokens.
    elif type(args.step) is not int or args.step:
        step, step_in_words = _read_integers("step", args.step)
        per_row("step", Spec(step.shape[: step.ndim - step_in_words], step.dtype), batch)
    # On the host a batch may run in slices, which then share the first one's program.
    first_row = _ROW_0 if args.first_row is None and route is Route.HOST else args.first_row
    ranks = (in_words, step_in_words, 1, FIRST_ROW)
    return (seed, step, fresh, first_row), _form(in_words, step_in_words), ranks
