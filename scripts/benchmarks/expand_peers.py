"""Length regulators as people write them, from the common to the best."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import native

Regulator = Callable[..., Any]
LOOP, IDIOM, BEST = "loop + matmul", "repeat + pad", "flat index + gather"


def loop_matrix(durations: Any, zeros: Callable[[list[int]], Any]) -> Any:
    batch, tokens = durations.shape
    matrix = zeros([batch, int(durations.sum(1).max()), tokens])
    for row in range(batch):
        start = 0
        for token in range(tokens):
            end = start + int(durations[row, token])
            matrix[row, start:end, token] = 1
            start = end
    return matrix


def flat_index(durations: np.ndarray) -> np.ndarray:
    """Each frame's row among the flattened tokens. Padding takes the row after the last."""
    batch, tokens = durations.shape
    totals = durations.sum(1)
    counts, rows = np.empty((2, batch, tokens + 1), np.int64)
    counts[:, :-1], counts[:, -1] = durations, totals.max() - totals
    rows[:, :-1], rows[:, -1] = np.arange(batch * tokens).reshape(batch, -1), batch * tokens
    return rows.repeat(counts.ravel()).reshape(batch, -1)


def _numpy(_: Any) -> dict[str, Regulator]:
    def idiom(x: Any, d: Any) -> Any:
        frames = np.zeros((len(x), d.sum(1).max(), x.shape[2]), x.dtype)
        for row, tokens, counts in zip(frames, x, d, strict=True):
            row[: counts.sum()] = tokens.repeat(counts, 0)
        return frames

    def best(x: Any, d: Any) -> Any:
        rows = np.concatenate([x.reshape(-1, x.shape[2]), np.zeros_like(x[0, :1])])
        return rows.take(flat_index(d), 0)

    def loop(x: Any, d: Any) -> Any:
        return loop_matrix(d, lambda shape: np.zeros(shape, x.dtype)) @ x

    return {LOOP: loop, IDIOM: idiom, BEST: best}


def torch_tokens(d: Any, length: int | None = None) -> Any:
    """Each frame's token, with padding one past the last, without leaving the device."""
    torch, ends = native.load("torch"), d.cumsum(1)
    frames = torch.arange(length or int(ends[:, -1].max()), device=d.device).repeat(len(d), 1)
    return torch.searchsorted(ends, frames, right=True)


def torch_index(d: Any, length: int | None = None) -> Any:
    torch = native.load("torch")
    if d.is_cpu and length is None:
        return torch.from_numpy(flat_index(d.numpy()))
    tokens = torch_tokens(d, length)
    firsts = torch.arange(0, d.numel(), d.shape[1], device=d.device)
    return torch.where(tokens < d.shape[1], tokens + firsts[:, None], d.numel())


def _torch(torch: Any) -> dict[str, Regulator]:
    def idiom(x: Any, d: Any) -> Any:
        rows = [row.repeat_interleave(counts, 0) for row, counts in zip(x, d, strict=True)]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def best(x: Any, d: Any, max_len: int | None = None) -> Any:
        rows = torch.cat([x.flatten(0, 1), x.new_zeros(1, x.shape[2])])
        return rows.index_select(0, torch_index(d, max_len).ravel()).view(len(x), -1, x.shape[2])

    return {LOOP: lambda x, d: loop_matrix(d, x.new_zeros) @ x, IDIOM: idiom, BEST: best}


def _paddle(paddle: Any) -> dict[str, Regulator]:
    def loop(x: Any, d: Any) -> Any:
        return loop_matrix(d, lambda shape: paddle.zeros(shape, x.dtype)) @ x

    def idiom(x: Any, d: Any) -> Any:
        length = int(d.sum(1).max())
        rows = [paddle.repeat_interleave(row, counts, 0) for row, counts in zip(x, d, strict=True)]
        gaps = [paddle.zeros([length - len(row), x.shape[2]], x.dtype) for row in rows]
        return paddle.stack([paddle.concat(pair) for pair in zip(rows, gaps, strict=True)])

    def best(x: Any, d: Any) -> Any:
        rows = paddle.concat([x.flatten(0, 1), paddle.zeros([1, x.shape[2]], x.dtype)])
        index = paddle.to_tensor(flat_index(d.numpy()).ravel(), place=x.place)
        return paddle.gather(rows, index).reshape([len(x), -1, x.shape[2]])

    return {LOOP: loop, IDIOM: idiom, BEST: best}


def _host_matrix(d: Any, dtype: Any) -> np.ndarray:
    """Tensors of JAX and TensorFlow cannot be assigned to, so their users loop in NumPy."""
    return loop_matrix(np.asarray(d), lambda shape: np.zeros(shape, dtype))


def _tensorflow(tf: Any) -> dict[str, Regulator]:
    def idiom(x: Any, d: Any) -> Any:
        rows = tf.repeat(tf.reshape(x, [-1, x.shape[2]]), tf.reshape(d, [-1]), 0)
        return tf.RaggedTensor.from_row_lengths(
            rows, tf.reduce_sum(d, 1), validate=False
        ).to_tensor()

    def best(x: Any, d: Any) -> Any:
        rows = tf.pad(tf.reshape(x, [-1, x.shape[2]]), [[0, 1], [0, 0]])
        return tf.gather(rows, flat_index(d.numpy()))

    def loop(x: Any, d: Any) -> Any:
        return tf.matmul(_host_matrix(d, x.dtype.as_numpy_dtype), x)

    return {LOOP: loop, IDIOM: idiom, BEST: best}


@functools.partial(jax.jit, static_argnums=2)
def _repeat_in_jit(x: jax.Array, d: jax.Array, length: int) -> jax.Array:
    frames = jax.vmap(lambda row, counts: jnp.repeat(row, counts, 0, total_repeat_length=length))(
        x, d
    )
    return jnp.where((jnp.arange(length) < d.sum(1)[:, None])[..., None], frames, 0)


@jax.jit
def _gather_in_jit(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[2]).at[index].get(mode="fill", fill_value=0)


def _jax(_: Any) -> dict[str, Regulator]:
    return {
        LOOP: lambda x, d: jnp.matmul(_host_matrix(d, x.dtype), x, precision="highest"),
        "plain jit": lambda x, d: _repeat_in_jit(x, d, int(np.asarray(d).sum(1).max())),
        BEST: lambda x, d: _gather_in_jit(x, flat_index(np.asarray(d))),
    }


def regulators(name: str) -> dict[str, Regulator]:
    makers = {
        "numpy": _numpy,
        "jax": _jax,
        "torch": _torch,
        "paddle": _paddle,
        "tensorflow": _tensorflow,
    }
    return makers[name](native.load(name))


def _own_tokens(durations: np.ndarray) -> np.ndarray:
    """Each frame's token within its own row. Padding takes the one after the last."""
    index = flat_index(durations)
    return np.where(index < durations.size, index % durations.shape[1], durations.shape[1])


@jax.jit
def _across_in_jit(x: jax.Array, tokens: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, at: row.take(at, 1, mode="fill", fill_value=0))(x, tokens)


def channels_first(name: str) -> dict[str, Regulator]:
    """The best form for `(B, C, T)`."""
    module = native.load(name)

    def by_numpy(x: Any, d: Any) -> Any:
        tokens, padded = _own_tokens(d), np.pad(x, [(0, 0), (0, 0), (0, 1)])
        frames = np.empty((*x.shape[:2], tokens.shape[1]), x.dtype)
        for row, at, out in zip(padded, tokens, frames, strict=True):
            row.take(at, 1, out, mode="clip")
        return frames

    def by_torch(x: Any, d: Any) -> Any:
        tokens = torch_tokens(d)[:, None].expand(-1, x.shape[1], -1)
        return module.nn.functional.pad(x, (0, 1)).gather(2, tokens)

    def by_tensorflow(x: Any, d: Any) -> Any:
        padded = module.pad(x, [[0, 0], [0, 0], [0, 1]])
        return module.gather(padded, _own_tokens(d.numpy()), axis=2, batch_dims=1)

    forms: dict[str, Regulator] = {
        "numpy": by_numpy,
        "jax": lambda x, d: _across_in_jit(x, _own_tokens(np.asarray(d))),
        "torch": by_torch,
        "tensorflow": by_tensorflow,
    }
    return {"gather": forms[name]} if name in forms else {}
