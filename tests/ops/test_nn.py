import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from harness.machine import compiles
from support import assert_close

import xops
from xops import reference

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")
DURATIONS = np.array([[2, 0, 1], [1, 3, 5]], "i4")


def test_the_regulator_maps_over_a_batch():
    regulator = xops.nn.LengthRegulator(6, pad_value=-1, return_lengths=True)
    frames, lengths = eqx.filter_jit(jax.vmap(regulator))(X, DURATIONS)
    assert_close(frames, reference.expand(X, DURATIONS, max_len=6, pad_value=-1), 0)
    assert lengths.tolist() == [3, 6]
    assert not jax.tree.leaves(regulator)


def test_the_regulator_scales_and_rounds():
    regulator = xops.nn.LengthRegulator(rounding="half_up")
    assert_close(regulator(X[1], DURATIONS[1], 0.5, key=None), X[1].repeat([1, 2, 3], 0), 0)


def test_the_sampler_is_categorical_and_ends_a_sequential():
    key = jax.random.key(0)
    options = {"temperature": 0.5, "top_k": 2, "num_samples": 5}
    sampler = xops.nn.Sampler(**options)
    assert_close(
        sampler(logits=X[0, 0], key=key), xops.categorical(logits=X[0, 0], key=key, **options), 0
    )
    assert xops.nn.Sampler()(probs=jnp.array([0, 1, 0]), key=key) == 1
    layer = eqx.nn.Linear(4, 9, key=key)
    greedy = eqx.nn.Sequential([layer, xops.nn.Sampler(temperature=0)])
    assert greedy(X[0, 0], key=key) == layer(X[0, 0]).argmax()


def test_array_options_change_without_a_compile():
    sample = eqx.filter_jit(lambda sampler, key: sampler(logits=X[0, 0], key=key))
    warm, greedy = (xops.nn.Sampler(temperature=jnp.float32(t)) for t in (1, 0))
    key = jax.random.key(0)
    sample(warm, key)
    with compiles() as seen:
        drawn = sample(greedy, key)
    assert (drawn, seen) == (X[0, 0].argmax(), [])
