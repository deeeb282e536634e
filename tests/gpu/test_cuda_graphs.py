"""The ops inside a caller's CUDA graphs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.native import tensor
from support import assert_close, assert_same

import xops
from interop import _device, _programs
from xops import interop, reference

pytestmark = pytest.mark.gpu

RNG = np.random.default_rng(0)
X, DURATIONS = RNG.integers(-9, 9, (3, 7, 5)).astype("f4"), RNG.integers(0, 4, (3, 7))


def expand(x, durations):
    return xops.expand(x, durations, max_len=12, check=False)


@pytest.fixture
def inputs(torch):
    return tensor("torch", X, "gpu"), tensor("torch", DURATIONS, "gpu")


@pytest.fixture
def capture(torch):
    def captured(call):
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call()
        return lambda: graph.replay() or result.clone()

    return captured


@pytest.mark.parametrize("loss", ["clear_cache", "eviction"])
def test_a_replay_reads_tensors_afresh_after_its_program_has_left_the_cache(
    torch, inputs, capture, monkeypatch, loss
):
    x, d = inputs
    replay = capture(lambda: expand(x, d))
    if loss == "clear_cache":
        xops.clear_cache()
    else:
        monkeypatch.setattr(_programs, "MOST_PROGRAMS", 1)
    for size in (2, 3):
        xops.select(torch.ones(size, 9, device="cuda"), 0, 1)
    x.mul_(2), d.copy_(d.flip(1))
    assert_same(replay(), reference.expand(X * 2, DURATIONS[:, ::-1], max_len=12))


@pytest.mark.parametrize("tokens", [7, 700])
def test_host_values_are_frozen(torch, capture, tokens):
    x, durations = torch.arange(tokens, device="cuda"), RNG.integers(0, 3, tokens)
    expected = reference.expand(np.arange(tokens), durations, max_len=999)
    replay = capture(lambda: xops.expand(x, durations, max_len=999, check=False))
    durations[:] = 1
    xops.expand(x, durations, max_len=999, check=False)
    assert_same(replay(), expected)


def test_an_unseeded_draw_differs_and_a_seeded_one_follows_its_tensors(torch, capture):
    logits, seeds = torch.zeros(4, 1000, device="cuda"), torch.arange(4, device="cuda")
    replay = capture(lambda: xops.categorical(logits=logits, check=False))
    assert len({tuple(replay().tolist()) for _ in range(4)}) == 4
    replay = capture(lambda: xops.categorical(logits=logits, seed=seeds, check=False))
    seeds.add_(9)
    assert torch.equal(replay(), xops.categorical(logits=logits, seed=seeds))


def test_a_graphed_callable_has_its_backward_pass(torch, inputs):
    x, d = inputs
    graphed = torch.cuda.make_graphed_callables(expand, (x.clone().requires_grad_(), d.clone()))
    leaf, _ = (x * 2).requires_grad_(), _device.runs.clear()
    frames = graphed(leaf, d.flip(1))
    frames.backward(frames.detach().clone())
    expected = reference.expand(X * 2, DURATIONS[:, ::-1], max_len=12)
    assert_same(frames, expected)
    assert_close(
        leaf.grad, reference.pool_by_duration(expected, DURATIONS[:, ::-1], reduce="sum"), 0
    )
    assert not _device.runs


BRANCHING = interop.wrap(lambda x: jax.lax.cond(x.sum() > 0, jnp.cumsum, jnp.ravel, x))


@pytest.mark.parametrize(
    ("call", "is_warm", "words"),
    [
        (lambda x, d: xops.expand(x, d, max_len=12), True, "wait for the GPU"),
        (lambda x, d: xops.expand(x, d, check=False), True, "wait for the GPU"),
        (lambda x, d: xops.categorical(logits=x, seed=1), True, "wait for the GPU"),
        (lambda x, d: xops.strided_slice(x, [1], [d[0, 0]], [7]), True, "wait for the GPU"),
        (lambda x, d: expand(x, d), False, "compile a program"),
        (lambda x, d: BRANCHING(x), True, "XLA's own stream, since .* depends on a value"),
        (
            lambda x, d: xops.categorical(logits=x, seed=np.random.default_rng(), check=False),
            True,
            "generator on the host",
        ),
    ],
)
def test_what_cannot_be_captured_says_why_and_spoils_nothing(torch, inputs, call, is_warm, words):
    call(*inputs) if is_warm else xops.clear_cache()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = inputs[0] * 2
        with pytest.raises((RuntimeError, TypeError), match=words):
            call(*inputs)
    graph.replay()
    assert_same(doubled, X * 2)
    call(*inputs)


@pytest.mark.parametrize("check", [False, True])
def test_reduce_overhead_captures_a_call_unless_it_waits(torch, inputs, check):
    x, d = inputs
    torch.compiler.reset()
    model = torch.compile(
        lambda x, d: xops.expand(x * 2, d, max_len=30, check=check) + 1,
        mode="reduce-overhead",
        fullgraph=True,
    )
    for i in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        leaf, _ = (x + i).requires_grad_(), _device.runs.clear()
        frames = model(leaf, d)
        assert_same(frames, reference.expand((X + i) * 2, DURATIONS, max_len=30) + 1)
        frames.sum().backward()
        assert_close(leaf.grad, np.broadcast_to(2 * DURATIONS[..., None], X.shape), 0)
    # A backward pass never waits, so it is captured in either case.
    assert _device.runs.total() == check


def test_an_exported_program_holds_the_stored_operator(torch, inputs):
    class Model(torch.nn.Module):
        def forward(self, x, d):
            return expand(x, d)

    for strict in (False, True):
        code = str(torch.export.export(Model(), inputs, strict=strict).run_decompositions().graph)
        assert "xops.call." in code and "capturable" not in code


@pytest.mark.parametrize("is_transposed", [False, True])
def test_reduce_overhead_needs_no_compile_as_it_records(torch, is_transposed):
    torch.compiler.reset()
    model = torch.compile(lambda x: xops.select(x, 1, 1) + 1, mode="reduce-overhead")
    x = torch.arange(300.0, device="cuda")[4 * is_transposed :][:256].view(16, 16)
    x = x.T if is_transposed else x
    for _ in range(4):
        assert torch.equal(model(x), x[:, 1] + 1)
        xops.clear_cache()


def test_a_captured_step_reads_new_logits_options_seeds_and_steps(torch, capture):
    def request(seed):
        rng = np.random.default_rng(seed)
        return {
            "logits": (rng.normal(size=(3, 300)) * 2).astype("f4"),
            "generated": rng.integers(-1, 300, (3, 9)),
            "repetition_penalty": rng.uniform(1, 2, 3).astype("f4"),
            "temperature": rng.uniform(0.5, 2, 3).astype("f4"),
            "top_k": rng.permutation([0, 5, 100]),
            "top_p": rng.uniform(0.1, 1, 3).astype("f4"),
            "seed": rng.integers(0, 99, 3),
            "step": rng.integers(0, 99, 3),
        }

    tensors = {name: tensor("torch", value, "gpu") for name, value in request(0).items()}
    replay = capture(lambda: xops.next_token(**tensors, top_logprobs=2, check=False).token)
    for seed in (1, 2):
        for name, value in request(seed).items():
            tensors[name].copy_(tensor("torch", value, "gpu"))
        assert_same(replay(), xops.next_token(**request(seed)).token)
