"""Each op from a framework's own operators, and where those are known to differ."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import native


def _array_module(name: str) -> Any:
    return jnp if name == "jax" else native.load(name)


def _beside(name: str, array: np.ndarray, x: Any) -> Any:
    # JAX moves a NumPy array to its partner, which under a gradient has no device to ask for.
    return array if name == "jax" else native.tensor(name, array, native.device_of(x))


def _cast(name: str, x: Any, dtype: Any) -> Any:
    m = _array_module(name)
    dtype = getattr(m, dtype) if isinstance(dtype, str) else dtype
    if name == "tensorflow":
        return m.cast(x, dtype)
    return x.to(dtype) if name == "torch" else x.astype(dtype)


def _expand(name: str, x: Any, durations: Any, max_len: int | None = None) -> Any:
    """Each row gains a token of zeros, which lasts until the longest row ends."""
    m, d = _array_module(name), native.values(durations)
    length = int(d.sum(1).max()) if max_len is None else max_len
    ends = np.minimum(np.pad(d.cumsum(1), [(0, 0), (0, 1)], constant_values=length), length)
    counts = np.diff(ends, prepend=0).ravel()
    join = m.concatenate if name in ("numpy", "jax") else m.concat
    padded = m.reshape(join([x, m.zeros_like(x[:, :1])], 1), [counts.size, x.shape[2]])
    repeat = m.repeat_interleave if name in ("torch", "paddle") else m.repeat
    return m.reshape(repeat(padded, _beside(name, counts, x), 0), [len(d), length, x.shape[2]])


def _scale_durations(name: str, durations: Any, scale: Any) -> Any:
    scale = scale[:, None] if len(getattr(scale, "shape", ())) == 1 else scale
    rounded = _array_module(name).round(_cast(name, durations, "float32") * scale)
    return _cast(name, rounded, "int32" if name == "jax" else "int64")


def _pool_by_duration(name: str, x: Any, durations: Any, reduce: str = "mean") -> Any:
    """A segment sum in float32. Surplus frames go to a further token, which is dropped."""
    m, d, (rows, length, channels) = _array_module(name), native.values(durations), x.shape
    size = rows * (d.shape[1] + 1)
    own = [ends.searchsorted(np.arange(length), "right") for ends in d.cumsum(1)]
    tokens = (own + np.arange(0, size, d.shape[1] + 1)[:, None]).ravel()
    frames = m.reshape(_cast(name, x, "float32"), [rows * length, channels])
    ids, sums = _beside(name, tokens, x), _beside(name, np.zeros((size, channels), "f4"), x)
    if name == "numpy":
        np.add.at(sums, ids, frames)
    elif name == "jax":
        sums = jax.ops.segment_sum(frames, ids, size)
    elif name == "tensorflow":
        sums = m.math.unsorted_segment_sum(frames, ids, size)
    elif name == "torch":
        sums = sums.index_add(0, ids, frames)
    else:
        sums = m.index_add(sums, ids, 0, frames)
    if reduce == "mean":
        counts = np.bincount(tokens, minlength=size).clip(1)
        sums = sums / _beside(name, counts[:, None].astype(np.float32), x)
    return _cast(name, m.reshape(sums, [rows, d.shape[1] + 1, channels])[:, :-1], x.dtype)


def _strided_slice(name: str, x: Any, axes: Any, starts: Any, ends: Any, strides: Any) -> Any:
    if name == "paddle":
        axes = [axis % x.ndim for axis in axes]
        return native.load(name).strided_slice(x, axes, starts, ends, strides)
    index = [slice(None)] * len(x.shape)
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _as_strided(name: str, x: Any, shape: Any, strides: Any, offset: int) -> Any:
    if name != "numpy":
        return native.load(name).as_strided(x, shape, strides, offset)
    steps = np.multiply(strides, x.itemsize)
    return np.lib.stride_tricks.as_strided(x.ravel()[offset:], shape, steps)


def _select(name: str, x: Any, dim: int, index: int) -> Any:
    if name == "torch":
        return x.select(dim, index)
    return x[(*[slice(None)] * (dim % len(x.shape)), index)]


def _categorical(name: str, logits: Any, num_samples: int, seed: int) -> Any:
    m, x = native.load(name), _cast(name, logits, "float32")
    if name == "numpy":
        rng, weights = (
            np.random.default_rng(seed),
            np.exp(x - x.max(1, keepdims=True), dtype=np.float64),
        )
        return np.stack([rng.choice(len(row), num_samples, p=row / row.sum()) for row in weights])
    if name == "jax":
        return jax.random.categorical(jax.random.key(seed), x[:, None], shape=(len(x), num_samples))
    if name == "tensorflow":
        return m.random.stateless_categorical(x, num_samples, [seed, 0])
    (m.manual_seed if name == "torch" else m.seed)(seed)
    return m.multinomial(m.nn.functional.softmax(x, -1), num_samples, True)


PEERS: dict[str, Callable[..., Any]] = {
    "expand": _expand,
    "scale_durations": _scale_durations,
    "pool_by_duration": _pool_by_duration,
    "strided_slice": _strided_slice,
    "as_strided": _as_strided,
    "select": _select,
    "categorical": _categorical,
}


def peer(op: str, name: str) -> Callable[..., Any] | None:
    """The framework's own form as a candidate, if it has one."""
    # Paddle's as_strided counts the offset in bytes, and its gradient does not add up overlaps.
    if op not in PEERS or (op == "as_strided" and name not in ("numpy", "torch")):
        return None
    return functools.partial(PEERS[op], name)


def own(module: Any, op: str) -> Callable[..., Any]:
    """The op of xops, or of its reference, as a candidate."""

    def categorical(
        logits: Any,
        num_samples: int,
        *,
        seed: Any = None,
        step: int = 0,
        replace: bool = True,
        method: str = "iid",
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        return_logprobs: bool = False,
    ) -> Any:
        options = {name: value for name, value in locals().items() if name != "module"}
        return module.categorical(**options)

    return categorical if op == "categorical" else getattr(module, op)


def known_differences(op: str, name: str) -> dict[str, str]:
    """The kinds of case on which this framework's own form is not expected to agree, and why."""
    found = {}
    if op == "categorical":
        found["per-row"] = "no framework takes a seed for each row"
    if name == "torch" and op in ("strided_slice", "as_strided"):
        found["negative-strides"] = "torch has no negative strides"
    if (op, name) == ("as_strided", "torch"):
        found["strided"] = "torch counts the elements of a view's storage"
    if (op, name) == ("strided_slice", "paddle"):
        found["open-bounds"] = "Paddle takes no None as a bound"
    return found
