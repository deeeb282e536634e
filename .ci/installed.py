"""Runs every op from an installed xops that has no extras. Run it with `python -I`."""

import importlib.resources
import importlib.util

import jax
import numpy as np

import xops
from xops import interop

assert "site-packages" in xops.__file__
assert not any(map(importlib.util.find_spec, ("torch", "paddle", "tensorflow", "onnx")))
assert all((importlib.resources.files(p) / "py.typed").is_file() for p in ("xops", "interop"))

for array in (np.array, jax.numpy.array):
    x, d = array([1.0, 3.0]), array([2, 1])
    assert xops.expand(x, d).tolist() == [1, 1, 3]
    assert xops.scale_durations(d, 2).tolist() == [4, 2]
    assert xops.alignment(d).tolist() == [[1, 0], [1, 0], [0, 1]]
    assert xops.pool_by_duration(x, d).tolist() == [2, 0]
    assert xops.gaussian_expand(x, d, delta=0).tolist() == [2, 2, 2]
    assert xops.strided_slice(x, [0], [None], [None], [-1]).tolist() == [3, 1]
    assert xops.as_strided(x, [3], [0], 1).tolist() == [3, 3, 3]
    assert xops.select(x, 0, -1) == 3
    assert xops.categorical(logits=x, temperature=0, seed=0) == 1
    assert xops.filter_logits(x, top_k=1).tolist() == [-np.inf, 3]
    assert xops.monotonic_durations(array([[[1.0, 0], [1, 0], [0, 1]]])).tolist() == [[2, 1]]
    logits, seen = array([[1.0, 3.0]]), array([[1]])
    assert xops.adjust_logits(logits, generated=seen, repetition_penalty=2).tolist() == [[1, 1.5]]
    assert xops.next_token(logits, temperature=0, seed=0).token.tolist() == [1]
    drafted = xops.verify_draft(array([[[1.0, 3.0], [3.0, 1.0]]]), seen, temperature=0, seed=0)
    assert drafted[0].tolist() == [[1, 0]]
    assert xops.logprobs(logits, seen, top_k=1).tolist() == [[0]]
    assert xops.nn.LengthRegulator(2)(x, d).tolist() == [1, 1]
    assert interop.wrap(jax.numpy.sum)(x) == 4

xops.testing.crosscheck("select", lambda x, dim, index: x.take(index, dim))
xops.testing.crosscheck("expand", xops.expand, framework="jax", trials=2)
try:
    xops.testing.crosscheck("categorical", lambda x, n: x.argmax(1)[:, None].repeat(n, 1))
except AssertionError as error:
    assert "Wrong distribution" in str(error), error
else:
    raise AssertionError("The cross-check took a greedy choice for a sampler.")
print(f"xops {xops.__version__} runs as installed, on JAX {jax.__version__}.")
