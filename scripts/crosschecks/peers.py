"""Each op from a framework's own operators, and where those are known to differ."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import native

import xops
from crosschecks.cases import Trial


def _array_module(name: str) -> Any:
    return jnp if name == "jax" else native.load(name)


def _beside(name: str, array: np.ndarray, x: Any) -> Any:
    array = array.astype(np.int32) if array.dtype.kind == "i" else array
    # JAX moves a NumPy array to its partner, which under a gradient has no device to ask for.
    return array if name == "jax" else native.tensor(name, array, native.device_of(x))


def _expand(name: str, x: Any, d: np.ndarray, max_len: int | None = None) -> Any:
    m, length = _array_module(name), max_len or int(d.sum(1).max())
    repeat = m.repeat_interleave if name in ("torch", "paddle") else m.repeat
    join = m.concatenate if name in ("numpy", "jax") else m.concat
    counts = np.concatenate([d, np.full((len(d), 1), length)], 1)
    rows = [join([x[i], x[i, :1] * 0], 0) for i in range(len(d))]
    return m.stack(
        [repeat(row, _beside(name, c, x), 0)[:length] for row, c in zip(rows, counts, strict=True)]
    )


def _scale_durations(name: str, d: Any, scale: float, rounding: str) -> Any:
    m = _array_module(name)
    scaled = _beside(name, native.values(d).astype(np.float32), d) * scale
    if rounding == "cumulative":
        return None
    if rounding == "half_even":
        return m.round(scaled)
    return m.floor(scaled + 0.5) if rounding == "half_up" else -m.floor(-scaled)


def _pool_by_duration(name: str, x: Any, d: np.ndarray, reduce: str) -> Any:
    frames, ends = np.arange(x.shape[1]), d.cumsum(1)[..., None]
    inside = (frames < ends) & (frames >= ends - d[..., None])
    shares = inside / (np.maximum(d, 1)[..., None] if reduce == "mean" else 1)
    weighted = _beside(name, shares.astype(np.float32)[..., None], x) * x[:, None]
    return native.load(name).reduce_sum(weighted, 2) if name == "tensorflow" else weighted.sum(2)


def _strided_slice(name: str, x: Any, axes: Any, starts: Any, ends: Any, strides: Any) -> Any:
    if name == "paddle":
        return native.load(name).strided_slice(x, axes, starts, ends, strides)
    if name == "tensorflow":
        return native.load(name).strided_slice(x, starts, ends, strides)
    return x[tuple(map(slice, starts, ends, strides))]


def _as_strided(name: str, x: Any, shape: Any, strides: Any, offset: int) -> Any:
    if name == "numpy":
        return np.lib.stride_tricks.as_strided(x[offset:], shape, np.multiply(strides, x.itemsize))
    return (
        native.load(name).as_strided(x, shape, strides, offset)
        if name in ("torch", "paddle")
        else None
    )


def _select(name: str, x: Any, dim: int, index: int) -> Any:
    return x.select(dim, index) if name == "torch" else x[(*[slice(None)] * dim, index)]


def _categorical(name: str, x: Any, seed: int, num_samples: int, **filters: Any) -> Any:
    m = native.load(name)
    logits = _beside(name, xops.reference.filter_logits(native.values(x), **filters), x)
    if name == "numpy":
        weights = np.exp(logits[0], dtype=np.float64)
        return np.random.default_rng(seed).choice(
            len(weights), num_samples, p=weights / weights.sum()
        )
    if name == "jax":
        return jax.random.categorical(jax.random.key(seed), logits, shape=(num_samples,))
    if name == "tensorflow":
        return m.random.stateless_categorical(logits, num_samples, [seed, 0])
    (m.manual_seed if name == "torch" else m.seed)(seed)
    return m.multinomial(m.nn.functional.softmax(logits, -1), num_samples, True)


PEERS: dict[str, Callable[..., Any]] = {
    "expand": _expand,
    "scale_durations": _scale_durations,
    "pool_by_duration": _pool_by_duration,
    "strided_slice": _strided_slice,
    "as_strided": _as_strided,
    "select": _select,
    "categorical": _categorical,
}
"""`peer(framework, data, *args, **options)`. None as an answer means that there is no such op."""


def known_difference(op: str, name: str, trial: Trial) -> str | None:
    """Why this peer is not expected to agree on this trial."""
    if (op, name) == ("strided_slice", "torch") and min(trial.args[3]) < 0:
        return "torch has no negative steps"
    if (op, name) == ("as_strided", "paddle"):
        return "Paddle counts the offset in bytes, and its gradient does not add up overlaps"
    return None
