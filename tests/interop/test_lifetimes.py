"""The device path's memory, with streams that are simulated and events that complete late."""

import ctypes
import weakref

import numpy as np
import pytest
from harness.native import BFLOAT16, tensor, values
from support import assert_same

import xops
from interop import _streams
from interop._frameworks import adapter_named
from interop._operands import DeviceProgram
from interop._places import place_of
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
    place, backend = place_of("cpu"), adapter_named(foreign)

    def export(array, handle, export=place.export):
        log.append(f"{handle} waits")
        return export(array, None)

    def empty(*args, empty=backend.empty):
        log.append("allocate")
        return empty(*args)

    monkeypatch.setitem(vars(place), "export", export)
    monkeypatch.setattr(backend, "empty", empty)
    xops.expand(tensor(foreign, X), tensor(mutable, DURATIONS))
    before, after = ([f"{name} {verb}" for name in names] for verb in ("precedes", "waits"))
    assert log == ["allocate", *before, "launch", *after, "allocate"]


def test_an_interrupt_after_the_launch_waits_before_anything_is_freed(foreign, monkeypatch):
    waited = []

    def launch(self, arrays):
        raise KeyboardInterrupt

    monkeypatch.setattr(DeviceProgram, "launch", launch)
    monkeypatch.setattr(adapter_named(foreign), "synchronize", waited.append)
    with pytest.raises(KeyboardInterrupt):
        xops.select(tensor(foreign, X), 0, 0)
    assert [tuple(x.shape) for x in waited] == [X.shape, X.shape[1:]]


@pytest.fixture
def donations(monkeypatch):
    """Makes XLA accept the caller's memory, as it does on a GPU. Lists the addresses."""
    addresses = []

    def launch(self, arrays, launch=DeviceProgram.launch):
        homes, place = list(arrays[len(self.inputs) :]), place_of("cpu")
        aliases = [place.adopt(place.export(home, None)) for home in homes]
        spares = [np.zeros(home.shape, home.dtype) for home in homes]
        outputs = list(launch(self, [*arrays[: len(self.inputs)], *spares]))
        for i in [i for i, size in enumerate(self.nbytes) if size]:
            source, outputs[i] = outputs[i].block_until_ready(), aliases.pop(0)
            addresses.append(outputs[i].unsafe_buffer_pointer())
            ctypes.memmove(addresses[-1], source.unsafe_buffer_pointer(), source.nbytes)
        return outputs

    monkeypatch.setattr(DeviceProgram, "launch", launch)
    return addresses


@pytest.mark.parametrize("dtype", ["f4", BFLOAT16, "?", "i4", "c16"], ids=str)
def test_results_lie_in_the_memory_that_the_caller_allocated(framework, donations, dtype):
    if framework == "jax":
        pytest.skip("its memory is XLA's")
    x = X.astype(dtype)
    given = tensor(framework, x)
    results = [*xops.expand(given, DURATIONS, return_lengths=True), xops.select(given, 1, 2)]
    expected = [*reference.expand(x, DURATIONS, return_lengths=True), x[:, 2]]
    assert [adapter_named(framework).layout(result)[0] for result in results] == donations
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted, framework)
    assert not _streams.held


def test_a_result_in_the_callers_memory_may_be_changed_before_backward(mutable, donations):
    if mutable == "numpy":
        pytest.skip("NumPy has no gradients")
    x = tensor(mutable, X)
    x.requires_grad = True
    frames = xops.expand(x, DURATIONS)
    frames.add_(frames.detach() * 0 + 1)
    frames.sum().backward()
    assert_same(x.grad, np.broadcast_to(DURATIONS[..., None], X.shape).astype("f4"))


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
