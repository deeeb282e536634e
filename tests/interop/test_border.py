"""What a warm call on the device path costs, counted and not timed."""

import gc
import weakref

import jax
import numpy as np
import pytest
from harness import native
from harness.native import tensor
from support import assert_same, run_code

import xops
from interop import _device, _private_jax
from interop._frameworks import adapter_named
from interop._launch import xla
from interop._launch.program import DeviceProgram
from interop._memory import aligned_copy

pytestmark = pytest.mark.usefixtures("device_path")

X, DURATIONS = np.full((3, 5, 16), 2, "f4"), np.arange(15).reshape(3, 5) % 4

# name: (the call, its waits)
CALLS = {
    "expand": (lambda x, d: xops.expand(x, d, return_lengths=True), 1),
    "expand, unchecked": (lambda x, d: xops.expand(x, d, max_len=9, check=False), 0),
    "pool": (lambda x, d: xops.pool_by_duration(x, d, ignore=0), 1),
    "pool, unchecked": (lambda x, d: xops.pool_by_duration(x, d, check=False), 0),
    "alignment": (lambda x, d: xops.alignment(d), 1),
    "gaussian": (lambda x, d: xops.gaussian_expand(x, d), 1),
    "gaussian, unchecked": (lambda x, d: xops.gaussian_expand(x, d, max_len=9, check=False), 0),
    "scale": (lambda x, d: xops.scale_durations(d, 1.3), 1),
    "scale, unchecked": (lambda x, d: xops.scale_durations(d, d, check=False), 0),
    "select": (lambda x, d: xops.select(x, 1, 2), 0),
    "slice": (lambda x, d: xops.strided_slice(x, [2], [1], [9], [2]), 0),
    "categorical": (lambda x, d: xops.categorical(logits=x, seed=d, return_logprobs=True), 1),
    "categorical, unchecked": (lambda x, d: xops.categorical(logits=x, seed=1, check=False), 0),
    "filter_logits": (lambda x, d: xops.filter_logits(x, temperature=d), 1),
    "search": (lambda x, d: xops.monotonic_durations(x, token_lengths=2), 1),
    "adjust_logits": (lambda x, d: xops.adjust_logits(x, prompt=[[[1]]], presence_penalty=d), 1),
    "adjust_logits, host options": (lambda x, d: xops.adjust_logits(x, bias={1: 2}), 0),
    "next_token": (lambda x, d: xops.next_token(x, seed=d, bias={1: 2}), 1),
    "verify_draft": (lambda x, d: xops.verify_draft(x, d[:, 1:], seed=1), 1),
    "logprobs": (lambda x, d: xops.logprobs(x, d, return_entropy=True), 1),
    "logprobs, unchecked": (lambda x, d: xops.logprobs(x, d, check=False), 0),
}
STAGES = {"categorical": 2, "next_token": 3}


def spy(monkeypatch, owner, name):
    seen, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: seen.append(args) or original(*args))
    return seen


@pytest.mark.parametrize("name", CALLS)
def test_a_stage_is_one_program_with_one_transfer_and_a_call_waits_once_at_most(
    foreign, monkeypatch, name
):
    call, waits = CALLS[name]
    launches = spy(monkeypatch, DeviceProgram, "launch")
    reads = spy(monkeypatch, adapter_named(foreign), "to_host")
    runs = spy(monkeypatch, xla, "run")
    call(tensor(foreign, X), tensor(foreign, DURATIONS))
    statuses = [plan.check for _, plan, *_ in runs if plan.check]
    assert (len(launches), len(reads) + len(statuses)) == (STAGES.get(name, 1), waits)
    for _, operands in launches:
        assert sum(isinstance(operand, np.ndarray) for operand in operands) <= 1


@pytest.mark.parametrize("name", ["expand", "pool", "gaussian"])
def test_a_backward_pass_is_one_program_and_never_waits(foreign, monkeypatch, name):
    x, durations = tensor(foreign, X), tensor(foreign, DURATIONS)

    def first(x):
        results = CALLS[name][0](x, durations)
        return results[0] if name == "expand" else results

    cotangent = first(x)
    launches = spy(monkeypatch, DeviceProgram, "launch")
    reads = spy(monkeypatch, adapter_named(foreign), "to_host")
    native.pull_back(foreign, first, [x], cotangent)
    assert (len(launches), len(reads)) == (2, 1)


@pytest.fixture
def plans(monkeypatch):
    xops.clear_cache()
    return spy(monkeypatch, _device, "_plans")


@pytest.mark.parametrize(
    "name", [name for name, (_, waits) in CALLS.items() if "unchecked" in name]
)
def test_a_call_that_reads_nothing_is_planned_once_and_sees_each_new_tensor(foreign, plans, name):
    inputs = [(X * np.arange(16, dtype="f4") * i, (DURATIONS + i) % 4) for i in (1, -1, 2)]
    call = CALLS[name][0]
    found = [call(tensor(foreign, x), tensor(foreign, d)) for x, d in inputs]
    assert len(plans) == 1
    for (x, d), result in zip(inputs, found, strict=True):
        xops.clear_cache()
        assert_same(result, native.values(call(tensor(foreign, x), tensor(foreign, d))))


def test_plans_tell_apart_what_python_counts_as_equal(foreign):
    x, d = tensor(foreign, X), tensor(foreign, DURATIONS)
    for pad in (0.0, -0.0, 0, 1, 0.0):
        options = {"max_len": 12, "pad_value": pad, "check": False}
        assert_same(xops.expand(x, d, **options), xops.reference.expand(X, DURATIONS, **options))
    xops.select(x, 1, 1)
    with pytest.raises(TypeError):
        xops.select(x, 1, True)


def test_a_plan_follows_offsets_layouts_and_values_on_the_device(mutable):
    array = np.arange(400, dtype="f4")
    whole, square = tensor(mutable, array), tensor(mutable, array.reshape(20, 20))
    for start in (0, 1, 16, 17, 3, 0):
        assert_same(xops.select(whole[start : start + 99], 0, 7), array[start + 7])
        assert_same(xops.select(whole, 0, tensor(mutable, np.array([start]))), array[start])
    d = tensor(mutable, np.ones(20, "i4"))
    for x in (square, square.T, square.T * 2, (square * 3).T):
        assert_same(xops.expand(x, d, max_len=20, check=False), native.values(x).copy())


def test_a_plan_keeps_no_tensor_alive(plans):
    x = aligned_copy(X)
    memory = weakref.ref(x.base)
    xops.select(x, 1, 2), xops.categorical(logits=x, seed=1)
    plans.clear()
    del x
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize(
    "op",
    [
        lambda m, x: m.select(x, 1, 2),
        lambda m, x: m.strided_slice(x, [0, 2], [None, 1], [None, 3], [-3, 1]),
        lambda m, x: m.as_strided(x, (4, 3), (2, 1), 7),
    ],
    ids=["select", "slice", "as_strided"],
)
def test_a_slice_of_a_transposed_tensor_reads_it_in_place(mutable, monkeypatch, op):
    array = np.arange(240, dtype="f4").reshape(3, 5, 16)
    x = tensor(mutable, array)
    x = x.permute(2, 1, 0) if mutable == "torch" else x.transpose((2, 1, 0))
    copies = spy(monkeypatch, adapter_named(mutable), "compact")
    expected = op(xops.reference, array.T)
    np.testing.assert_array_equal(native.values(op(xops, x)), expected)
    assert [tuple(copied.shape) for (copied,) in copies] == [expected.shape]


def test_the_path_is_read_from_the_environment():
    code = """
        import xops
        from interop import _programs
        assert xops.expand([1, 2], [2, 1]).tolist() == [1, 1, 2]
        print(*(type(program).__name__ for program in _programs.held()))
    """
    assert "DeviceProgram" in run_code(code, XOPS_PATH=" Device")
    assert "XOPS_PATH is 'gpu'; expected 'device'" in run_code(code, status=1, XOPS_PATH="gpu")


def test_a_misspelt_launcher_is_refused():
    assert "XOPS_LAUNCH is 'cuda'; expected" in run_code(
        "import xops", status=1, XOPS_LAUNCH="cuda"
    )


def test_without_the_private_call_a_jax_result_stays_on_its_device(monkeypatch):
    def gone(array):
        raise AttributeError

    monkeypatch.setattr(_private_jax, "_rewrapped", gone)
    assert_same(xops.expand(jax.numpy.array(X), DURATIONS), xops.reference.expand(X, DURATIONS))


def test_cuda_memory_with_a_cpu_only_jax_names_the_extra():
    if native.reaches("jax", "gpu"):
        pytest.skip("this JAX has CUDA")
    from interop._jax_devices import gpu_named

    with pytest.raises(ValueError, match=r"\[cuda12\].*\[cuda13\]"):
        gpu_named("cuda:0")
