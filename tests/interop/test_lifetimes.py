"""Memory on the path through XLA's runtime, with streams that are simulated and events that complete late."""

import ctypes
import weakref

import numpy as np
import pytest
from harness.native import BFLOAT16, tensor, values
from support import assert_same

import xops
from interop import _streams
from interop._frameworks import adapter_named
from interop._launch import launcher
from interop._launch.program import DeviceProgram
from xops import interop, reference

pytestmark = pytest.mark.usefixtures("device_path")

X, DURATIONS = np.arange(30, dtype="f4").reshape(2, 3, 5), np.array([[2, 0, 1], [1, 1, 0]])


class LateStream(_streams.Stream):
    """Its copies only run when someone waits for them."""

    def __init__(self, adapter, monkeypatch, log):
        self.adapter, self.log, self.queue, self.done = adapter, log, [], 0
        monkeypatch.setattr(adapter, "stream", lambda device: self)
        monkeypatch.setattr(adapter, "compact", self.compact)

    def precede(self, other):
        self.log.append(f"{self.adapter.NAME} precedes")

    def compact(self, x):
        source = self.adapter.buffer(x)
        copy, address = self.adapter.empty(source.shape, source.dtype, "cpu")
        self.queue.append((address, source.address, values(x).nbytes, copy))
        return copy

    def run_until(self, count):
        for *job, _ in self.queue[self.done : count]:
            ctypes.memmove(*job)
        self.done = max(self.done, count)

    def record(self):
        stream, count = self, len(self.queue)

        class Event:
            def query(self):
                return stream.done >= count

            def synchronize(self):
                stream.run_until(count)

        return Event()


@pytest.fixture
def log(monkeypatch):
    """Notes each launch. `log.outputs` has a weak reference to what XLA allocated for each."""

    class Log(list):
        outputs = ()

    def launch(self, arrays, launch=DeviceProgram.launch):
        outputs = launch(self, arrays)
        found.append("launch")
        found.outputs += (weakref.ref(outputs[0]),)
        return outputs

    found = Log()
    monkeypatch.setattr(DeviceProgram, "launch", launch)
    yield found
    _streams.release(wait=True)


@pytest.fixture
def late(foreign, monkeypatch, log):
    return LateStream(adapter_named(foreign), monkeypatch, log)


def test_xlas_memory_is_held_until_the_callers_copy_has_run(foreign, late, log):
    results = [xops.expand(tensor(foreign, X + i), DURATIONS) for i in range(6)]
    assert late.done == 0
    assert [entry.owner for entry in _streams.held] == [output() for output in log.outputs]
    late.run_until(4)
    xops.select(np.ones(2), 0, 0)
    assert len(_streams.held) == 2
    xops.clear_cache()
    assert not _streams.held
    assert all(output() is None for output in log.outputs)
    for i, result in enumerate(results):
        assert_same(result, reference.expand(X + i, DURATIONS), foreign)


@pytest.mark.parametrize(("limit", "value", "most"), [("", 3, 3), ("_BYTES", 3000, 2)])
def test_what_is_held_is_bounded_and_never_let_go_early(
    foreign, late, monkeypatch, limit, value, most
):
    monkeypatch.setattr(_streams, f"MOST_HELD{limit}", value)
    results = []
    for i in range(20):
        results.append(xops.expand(tensor(foreign, X + i), DURATIONS))
        assert len(_streams.held) == i + 1 - late.done == min(i + 1, most)
    late.run_until(20)
    for i, result in enumerate(results):
        assert_same(result, reference.expand(X + i, DURATIONS))


def test_every_stream_precedes_the_launch_and_waits_for_it(foreign, mutable, monkeypatch, log):
    names = [foreign] if mutable in ("numpy", foreign) else [foreign, mutable]
    for name in names:
        LateStream(adapter_named(name), monkeypatch, log).handle = name
    monkeypatch.setattr(launcher, "is_wanted", False)
    array_type = type(tensor("jax", X))

    def export(array, stream, export=array_type.__dlpack__):
        log.append(f"{stream} waits")
        return export(array)

    monkeypatch.setattr(array_type, "__dlpack__", export)
    xops.expand(tensor(foreign, X), tensor(mutable, DURATIONS), max_len=4, check=False)
    before, after = log[: log.index("launch")], log[log.index("launch") + 1 :]
    assert set(before) == {f"{name} precedes" for name in names}
    assert set(after) == {f"{name} waits" for name in names}


def test_an_interrupt_after_the_launch_waits_before_anything_is_freed(foreign, monkeypatch):
    waited = []

    def launch(self, arrays):
        raise KeyboardInterrupt

    monkeypatch.setattr(DeviceProgram, "launch", launch)
    monkeypatch.setattr(adapter_named(foreign), "synchronize", waited.append)
    with pytest.raises(KeyboardInterrupt):
        xops.select(tensor(foreign, X), 0, 0)
    assert [tuple(x.shape) for x in waited] == [X.shape]


@pytest.mark.parametrize("dtype", ["f4", BFLOAT16, "?", "i4", "c16"], ids=str)
@pytest.mark.parametrize("shape", [(2, 3), (0, 3), ()], ids=str)
def test_a_bucket_from_the_frameworks_allocator_begins_with_its_result(mutable, dtype, shape):
    if mutable == "numpy":
        pytest.skip("the launcher allocates in torch and Paddle")
    adapter, expected = adapter_named(mutable), np.ones(shape, dtype)
    bucket, address = adapter.empty((8,), expected.dtype, "cpu")
    ctypes.memmove(address, expected.tobytes(), expected.nbytes)
    assert_same(adapter.leading(bucket, shape), expected, mutable)


@pytest.mark.needs("torch")
def test_a_copied_result_is_torchs_own_and_no_larger_than_it_shows():
    frames = xops.expand(tensor("torch", X), DURATIONS)
    assert frames.untyped_storage().nbytes() == frames.nbytes
    assert frames.untyped_storage().resizable()


def test_a_jax_result_outlives_its_bucket_and_keeps_its_inputs_freedom():
    import jax

    for x in (jax.numpy.asarray(X), tensor("jax", X)):
        results = [xops.expand(x + i, DURATIONS) for i in range(9)]
        xops.clear_cache()
        for i, result in enumerate(results):
            assert result.committed == x.committed
            assert_same(result, reference.expand(X + i, DURATIONS), "jax")
    assert not interop.shares_memory(*results[:2])
