"""A random call of each op."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

DRAWS = 20_000


class Trial(NamedTuple):
    """`op(data, *args, **options)`, where `data` becomes each framework's tensor."""

    data: np.ndarray
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012  Never changed.


def _normal(rng: Generator, *shape: Any) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _sizes(rng: Generator, count: int | np.integer) -> list[int]:
    return rng.integers(1, 8, count).tolist()


def _durations(rng: Generator) -> np.ndarray:
    durations = rng.integers(0, 6, _sizes(rng, 2))
    durations[0, 0] += 1
    return durations


def _maybe(rng: Generator, **options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if rng.random() < 0.5}


def _expand(rng: Generator) -> Trial:
    d = _durations(rng)
    return Trial(_normal(rng, *d.shape, 3), (d,), _maybe(rng, max_len=int(rng.integers(1, 30))))


def _scale_durations(rng: Generator) -> Trial:
    rounding = str(rng.choice(["half_even", "half_up", "ceil", "cumulative"]))
    return Trial(_durations(rng), (int(rng.integers(1, 30)) / 10,), {"rounding": rounding})


def _pool_by_duration(rng: Generator) -> Trial:
    d = _durations(rng)
    frames = _normal(rng, len(d), d.sum(1).max() + rng.integers(3), 3)
    return Trial(frames, (d,), {"reduce": str(rng.choice(["mean", "sum"]))})


def _gaussian_expand(rng: Generator) -> Trial:
    d = _durations(rng)
    spans = (d * rng.uniform(0.5, 1.5, d.shape)).astype(np.float32)
    return Trial(_normal(rng, *d.shape, 3), (spans,), _maybe(rng, delta=0.5))


def _strided_slice(rng: Generator) -> Trial:
    shape = _sizes(rng, rng.integers(1, 4))
    starts, ends = rng.choice([*range(-8, 9), 99999, -99999], (2, len(shape))).tolist()
    strides = rng.choice([1, 1, 2, 3, -1, -2], len(shape)).tolist()
    return Trial(_normal(rng, *shape), (list(range(len(shape))), starts, ends, strides))


def _as_strided(rng: Generator) -> Trial:
    shape, strides, offset = _sizes(rng, 2), rng.integers(0, 9, 2).tolist(), int(rng.integers(4))
    needed = offset + 1 + np.dot(np.subtract(shape, 1), strides)
    return Trial(_normal(rng, needed), (shape, strides, offset))


def _select(rng: Generator) -> Trial:
    shape = _sizes(rng, rng.integers(1, 4))
    dim = int(rng.integers(len(shape)))
    return Trial(_normal(rng, *shape), (dim, int(rng.integers(-shape[dim], shape[dim]))))


def _filter_logits(rng: Generator) -> Trial:
    options = _maybe(rng, temperature=rng.uniform(0.5, 2), min_p=rng.uniform(0, 0.1))
    options |= _maybe(rng, top_k=int(rng.integers(1, 40)), top_p=rng.uniform(0.3, 1))
    return Trial(2 * _normal(rng, 1, rng.choice([5, 136, 1000])), (), options)


def _categorical(rng: Generator) -> Trial:
    logits, _, options = _filter_logits(rng)
    return Trial(logits, (), options | {"seed": int(rng.integers(2**31)), "num_samples": DRAWS})


TRIALS: dict[str, Callable[[Generator], Trial]] = {
    "expand": _expand,
    "scale_durations": _scale_durations,
    "alignment": lambda rng: Trial(_durations(rng)),
    "pool_by_duration": _pool_by_duration,
    "gaussian_expand": _gaussian_expand,
    "strided_slice": _strided_slice,
    "as_strided": _as_strided,
    "select": _select,
    "filter_logits": _filter_logits,
    "categorical": _categorical,
}
