"""The cache of compiled programs, and the options that they are compiled with."""

import gc
import sys
import weakref

import jax
import numpy as np
import pytest

import xops
from interop import _programs
from interop._adapters import numpy as numpy_adapter
from interop._extend import Call, Op, apply

COUNT = 8


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    """Leaves the programs of other tests alone."""
    monkeypatch.setattr(_programs, "_entries", {})
    monkeypatch.setattr(_programs, "_maps_when_empty", 0)


def unfused(x):
    """Each of these steps is a kernel of its own, with its own memory maps."""
    for step in range(1, 7):
        x = jax.numpy.concatenate([x[1:] + step, x[:step]]).sort()
    return (x,)


def op_of(kernel):
    return Op("test", lambda *arrays: arrays, lambda arrays, route: Call(kernel, arrays), list)


INCREMENT, UNFUSED = op_of(lambda x: (x + 1,)), op_of(unfused)


def increment(size):
    assert apply(INCREMENT, [np.zeros(size, "f4")])[0].tolist() == [1] * size


@pytest.mark.host_only
def test_bytes_bound_the_cache_and_the_programs_in_use_stay(path, monkeypatch):
    increment(10), increment(11)
    in_use, stale = map(weakref.ref, _programs.held())
    sizes = in_use().footprint, stale().footprint
    assert _programs.held_bytes() >= sum(sizes) and min(sizes) > 0
    each = max(sizes)
    monkeypatch.setattr(_programs, "most_bytes", lambda: 3.5 * each)
    for size in range(12, 12 + COUNT):
        increment(size), increment(10)
        # Room is made before a compile, so the newest program may lie over the limit.
        assert _programs.held_bytes() - _programs.held()[-1].footprint <= 3.5 * each
    assert in_use() in _programs.held()
    assert stale() is None


def test_bytes_bound_the_programs_of_an_eager_transform(monkeypatch):
    monkeypatch.setattr(_programs, "most_bytes", lambda: 2 * _programs._UNKNOWN_BYTES)
    for size in range(2, 7):
        assert jax.vmap(lambda x: xops.select(x, 0, 1))(np.eye(size, dtype="f4"))[1] == 1
    assert 0 < len(_programs.held()) <= 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory maps")
def test_memory_maps_bound_the_cache(monkeypatch):
    def growth():
        _programs.clear(), gc.collect()
        start, most = _programs.maps_in_use(), 0
        for size in range(10, 10 + COUNT):
            apply(UNFUSED, [np.zeros(size, "f4")])
            most = max(most, _programs.maps_in_use() - start)
        return most, len(_programs.held())

    # The first compile also starts XLA's threads, each with maps of its own.
    apply(UNFUSED, [np.zeros(9, "f4")])
    unbounded, held = growth()
    assert held == COUNT <= unbounded
    monkeypatch.setattr(_programs, "most_maps", lambda: _programs._maps_when_empty + unbounded // 2)
    bounded, held = growth()
    assert 0 < held <= COUNT // 2
    assert bounded <= 0.7 * unbounded


@pytest.fixture
def accepted(device_path, monkeypatch):
    """The options of each compile that XLA accepted."""
    seen, compile = [], jax.stages.Lowered.compile

    def spy(lowered, options=None):
        executable = compile(lowered, options)
        seen.append(options)
        return executable

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    return seen


def test_deterministic_mode_has_its_option(accepted, monkeypatch):
    monkeypatch.setattr(numpy_adapter, "is_deterministic", lambda: True)
    increment(10)
    assert accepted == [{"xla_gpu_deterministic_ops": True}]
