"""What a warm call on the device path costs, counted and not timed."""

import sys

import numpy as np
import pytest
from harness import native
from harness.native import tensor
from support import run_code

import xops
from interop._frameworks import adapter_named
from interop._operands import DeviceProgram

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
    "adjust_logits": (lambda x, d: xops.adjust_logits(x, bias={1: 2}, presence_penalty=d), 1),
    "adjust_logits, host options": (lambda x, d: xops.adjust_logits(x, bias={1: 2}), 0),
    "next_token": (lambda x, d: xops.next_token(x, seed=d, bias={1: 2}), 1),
    "verify_draft": (lambda x, d: xops.verify_draft(x, d[:, 1:], seed=1), 1),
}


def spy(monkeypatch, owner, name):
    seen, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: seen.append(args) or original(*args))
    return seen


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_one_program_with_one_transfer_and_at_most_one_wait(foreign, monkeypatch, name):
    call, waits = CALLS[name]
    launches = spy(monkeypatch, DeviceProgram, "launch")
    reads = spy(monkeypatch, adapter_named(foreign), "to_host")
    call(tensor(foreign, X), tensor(foreign, DURATIONS))
    assert (len(launches), len(reads)) == (1, waits)
    assert sum(isinstance(operand, np.ndarray) for operand in launches[0][1]) <= 1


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


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("call", "budget"),
    [
        (lambda x, d, leaf: xops.expand(x, d), 120),
        (lambda x, d, leaf: xops.expand(leaf, d).sum().backward(), 350),
        (lambda x, d, leaf: xops.categorical(logits=x), 120),
        (lambda x, d, leaf: xops.select(x, 1, 2), 80),
    ],
    ids=["expand", "with backward", "categorical", "select"],
)
def test_python_and_c_calls(monkeypatch, call, budget):
    args = tensor("torch", X), tensor("torch", DURATIONS), tensor("torch", X).requires_grad_()
    call(*args), call(*args)
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        call(*args)
    finally:
        sys.setprofile(None)
    assert 30 < events.count("call") + events.count("c_call") <= budget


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


def test_the_public_fallback_of_the_private_dlpack_calls():
    code = """
        import jax, numpy as np, xops
        from interop import _places, _private_jax
        def gone(*args):
            raise AttributeError
        _private_jax._direct_dlpack = _private_jax._rewrapped = gone
        assert _places.place_of("cpu").device == jax.devices("cpu")[0]
        x, d = np.arange(2**40, 2**40 + 105).reshape(3, 5, 7), np.arange(15).reshape(3, 5)
        assert (xops.expand(x, d) == xops.reference.expand(x, d)).all()
        x = (x % 99).astype("i4")
        assert (xops.expand(jax.numpy.array(x), d) == xops.reference.expand(x, d)).all()
        assert xops.categorical(logits=np.array([0, 99.0]), seed=0) == 1
    """
    run_code(code, XOPS_PATH="device")


def test_cuda_memory_with_a_cpu_only_jax_names_the_extra():
    if native.reaches("jax", "gpu"):
        pytest.skip("this JAX has CUDA")
    from interop._places import gpu_named

    with pytest.raises(ValueError, match=r"\[cuda12\].*\[cuda13\]"):
        gpu_named("cuda:0")
