"""The forms that only a GPU picks: its side of each branch, and sums with no atomics."""

import contextlib
import functools
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ROOT, native
from harness.native import BFLOAT16, values
from support import assert_close, assert_same, gradients, slow, spy_on_programs, tensor

import xops
from interop import _dispatch
from xops import reference

RNG = np.random.default_rng(0)
# Tokens of one, two and three levels of chunks, and one that the length cuts.
DURATIONS = np.array([[0, 1, 16, 17, 0, 300, 5], [3, 0, 0, 256, 2, 33, 900], [0] * 7], "i4")
LENGTH = 345
JAX_FLAG = "--xla_gpu_exclude_nondeterministic_ops=true"


@pytest.mark.host_only
def test_the_gpu_side_of_every_branch(monkeypatch):
    taken = set()

    def gpu_side(*, default, cpu):
        taken.add((Path(sys._getframe(1).f_code.co_filename), sys._getframe(1).f_lineno))
        return default()

    logits = (RNG.normal(size=(5, 8200)) * 3).astype("f4")
    filters = [{}, {"top_p": 0.3}, {"top_k": 40}]
    on_the_cpu = [xops.categorical(logits=logits, seed=0, **options) for options in filters]
    monkeypatch.setattr(_dispatch, "device_path_on_cpu", True)
    for name, module in list(sys.modules.items()):
        if name.startswith("xops._") and hasattr(module, "by_platform"):
            monkeypatch.setattr(module, "by_platform", gpu_side)
    xops.clear_cache()
    frames = RNG.integers(-9, 9, (3, LENGTH, 4)).astype("f4")
    expected = reference.pool_by_duration(frames, DURATIONS)
    for pool in (xops.pool_by_duration, jax.jit(lambda *a: xops.pool_by_duration(*a))):
        assert_close(pool(frames, DURATIONS), expected)
    assert_close(xops.pool_by_duration(frames.mT, DURATIONS, axis=-1), expected.mT)
    scores = RNG.integers(-3, 3, (2, 70, 9)).astype("f4")
    assert_same(xops.monotonic_durations(scores), reference.monotonic_durations(scores))
    for options, draws in zip(filters, on_the_cpu, strict=True):
        draw = functools.partial(xops.categorical, seed=0, **options)
        assert_same(draw(logits=logits), draws)
        assert_close(jax.jit(draw)(logits=logits), draws, 0)
    assert_close(xops.filter_logits(logits, top_p=0.3), reference.filter_logits(logits, top_p=0.3))
    nucleus = {"top_k": 40, "top_p": 0.3}
    assert_close(xops.filter_logits(logits, **nucleus), reference.filter_logits(logits, **nucleus))
    bans = {"prompt": RNG.integers(0, 3, (5, 30)), "no_repeat_ngram_size": 3}
    assert_same(xops.adjust_logits(logits, **bans), reference.adjust_logits(logits, **bans))
    branches = [
        p for p in ROOT.glob("xops/**/*.py") for _ in re.findall(r"by_platform\(", p.read_text())
    ]
    assert sorted(path for path, _ in taken) == sorted(branches)


@contextlib.contextmanager
def deterministic(name, monkeypatch):
    module = native.load(name)
    if name == "jax":
        monkeypatch.setenv("XLA_FLAGS", JAX_FLAG)
        yield
        return
    if name == "tensorflow":
        from tensorflow.python.framework import config

    switch = {
        "torch": lambda on: module.use_deterministic_algorithms(on),
        "paddle": lambda on: module.set_flags({"FLAGS_cudnn_deterministic": on}),
        "tensorflow": lambda on: (
            config.enable_op_determinism if on else config.disable_op_determinism
        )(),
    }[name]
    if name == "paddle" and not module.is_compiled_with_cuda():
        # Only CUDA builds have the flag.
        monkeypatch.setattr(module.base.core, "globals", lambda: {"FLAGS_cudnn_deterministic": 1})
        switch = bool
    switch(True)
    try:
        yield
    finally:
        switch(False)


def adds_floats_by_scatter(text):
    return bool(re.search(r"= (b?f\d+)\[[\d,]*\]\S* scatter\(", text))


@pytest.mark.parametrize(("dtype", "axis"), [("f4", 1), slow(BFLOAT16, 2)], ids=str)
def test_the_frameworks_deterministic_mode_takes_sums_with_no_atomics(
    differentiable, device_path, monkeypatch, dtype, axis
):
    frames = np.moveaxis(RNG.integers(-3, 4, (3, LENGTH, 4)).astype(dtype), 1, axis)
    sums = reference.pool_by_duration(frames, DURATIONS, axis=axis, reduce="sum")
    launched = spy_on_programs(monkeypatch)

    def expand(x):
        return xops.expand(x, DURATIONS, axis=axis, max_len=LENGTH)

    with deterministic(differentiable, monkeypatch):
        assert_close(gradients(differentiable, expand, [sums], frames)[0], sums, 0)
        means = xops.pool_by_duration(
            tensor(differentiable, frames), DURATIONS, axis=axis, ignore=0
        )
    assert_close(means, reference.pool_by_duration(frames, DURATIONS, axis=axis, ignore=0), 1e-6)
    assert all(program.options["xla_gpu_deterministic_ops"] for program in launched)
    for program in launched:
        with jax.enable_x64(True):
            assert not adds_floats_by_scatter(program._body.lower(*program._specs).as_text("hlo"))


def test_a_traced_gradient_in_deterministic_mode(monkeypatch):
    frames = RNG.integers(-3, 4, (3, LENGTH, 4)).astype("f4")
    x = reference.pool_by_duration(frames, DURATIONS, reduce="sum")

    def expand(x, d):
        return xops.expand(x, d, max_len=LENGTH, pad_value=1.0)

    def sums(frames, d):
        gradient = jax.vjp(lambda x: expand(x, d), jnp.asarray(x))[1](frames)[0]
        return gradient, xops.pool_by_duration(frames, d, reduce="sum")

    assert adds_floats_by_scatter(
        jax.jit(lambda *a: sums(*a)).lower(frames, DURATIONS).as_text("hlo")
    )
    monkeypatch.setenv("XLA_FLAGS", JAX_FLAG)
    lowered = jax.jit(lambda *a: sums(*a)).lower(frames, DURATIONS)
    assert not adds_floats_by_scatter(lowered.as_text("hlo"))
    for got in lowered.compile()(frames, DURATIONS):
        assert_close(got, x, 0)
    small, d = x[0, :3], DURATIONS[0, :3]
    tangent = jax.jvp(lambda x: xops.expand(x, d, max_len=9), (small,), (small,))[1]
    assert_close(tangent, reference.expand(small, d, max_len=9), 0)


@pytest.mark.parametrize(
    "op",
    [
        lambda x, d: xops.expand(x, d),
        lambda x, d: xops.pool_by_duration(x, d[:, :9]),
        lambda x, d: xops.gaussian_expand(x, d),
        lambda x, d: xops.as_strided(x, (999, 64), (1, 1)),
    ],
    ids=["expand", "pool", "gaussian", "as_strided"],
)
@pytest.mark.gpu
def test_results_and_gradients_repeat_bit_for_bit(foreign, monkeypatch, op):
    """Only a card can fail this. tests/compiler shows without one that there are no atomics."""
    x, d = tensor(foreign, RNG.normal(size=(8, 64, 48)).astype("f4")), RNG.integers(1, 20, (8, 64))
    with deterministic(foreign, monkeypatch):
        results = [op(x, d) for _ in range(4)]
        found = [
            native.pull_back(foreign, lambda x: op(x, d), [x], results[0])[0] for _ in range(4)
        ]
    for runs in (results, found):
        for run in runs[1:]:
            assert_same(run, values(runs[0]))
