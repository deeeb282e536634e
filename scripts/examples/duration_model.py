"""A small speech model in Equinox, trained under jit; then its regulator in a Paddle step."""

import timeit
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paddle
from jax import Array

import xops

# A toy language: each of 12 phonemes has its own length and its own spectrum.
rng = np.random.default_rng(0)
phonemes = rng.integers(0, 12, (8, 50))
durations = rng.integers(1, 20, 12)[phonemes]
spectra = xops.expand(rng.standard_normal((12, 80), np.float32)[phonemes], durations)


class Model(eqx.Module):
    table: Array
    length: eqx.nn.Linear
    regulate: xops.nn.LengthRegulator

    def __call__(self, phonemes: Array, durations: Array) -> tuple[Array, Array]:
        encodings = self.table[phonemes]
        return self.regulate(encodings, durations), jax.vmap(self.length)(encodings)


@eqx.filter_jit
def train(model: Model) -> tuple[Model, Array]:
    def loss_of(model: Model) -> Array:
        frames, log_durations = jax.vmap(model)(jnp.asarray(phonemes), jnp.asarray(durations))
        timing = jnp.square(log_durations - np.log(durations)).mean()
        return jnp.square(frames - spectra).sum(-1).mean() + 0.01 * timing

    loss, gradients = eqx.filter_value_and_grad(loss_of)(model)
    return jax.tree.map(lambda weight, gradient: weight - gradient, model, gradients), loss


regulator = xops.nn.LengthRegulator(max_len=spectra.shape[1])
model = Model(jnp.zeros((12, 80)), eqx.nn.Linear(80, "scalar", key=jax.random.key(0)), regulator)
losses = []
for _ in range(100):
    model, loss = train(model)
    losses.append(float(loss))
assert losses[-1] < losses[0] / 20
print(f"Equinox: the loss fell from {losses[0]:.1f} to {losses[-1]:.2f}.")


def loop_regulator(encodings: paddle.Tensor, durations: paddle.Tensor) -> paddle.Tensor:
    batch, tokens = durations.shape
    matrix = paddle.zeros([batch, int(durations.sum(1).max()), tokens])
    for row in range(batch):
        start = 0
        for token in range(tokens):
            end = start + int(durations[row, token])
            matrix[row, start:end, token] = 1
            start = end
    return matrix @ encodings


embedding = paddle.nn.Embedding(12, 80)
ids, counts, target = map(paddle.to_tensor, (phonemes, durations, spectra))


def paddle_step(regulate: Callable[[Any, Any], Any]) -> np.ndarray:
    embedding.clear_gradients()
    (regulate(embedding(ids), counts) - target).square().sum(-1).mean().backward()
    return embedding.weight.grad.numpy()


np.testing.assert_allclose(paddle_step(xops.expand), paddle_step(loop_regulator), 1e-4, 1e-6)
for name, regulate in (("the loop", loop_regulator), ("xops", xops.expand)):
    seconds = min(timeit.repeat(lambda: paddle_step(regulate), number=1, repeat=5))  # noqa: B023
    print(f"Paddle: a step with {name} took {seconds * 1e3:.1f} ms, with the same gradients.")
