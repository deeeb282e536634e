"""The launcher: what it takes, what it leaves to XLA, and streams, threads and cards."""

import concurrent.futures
import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import native
from harness.native import BFLOAT16, tensor
from support import assert_close, assert_same, run_code

import xops
from interop import _device, _programs
from interop._launch import launcher
from xops import interop, reference

pytestmark = pytest.mark.gpu

RNG = np.random.default_rng(0)
X, DURATIONS = RNG.integers(-9, 9, (3, 7, 5)).astype("f4"), RNG.integers(0, 4, (3, 7))
A_WHILE = 2_000_000_000
"""Clock cycles for which a stream is kept busy."""


@pytest.fixture
def runs():
    _device.runs.clear()
    return _device.runs


@pytest.fixture(params=["torch", "paddle"])
def with_streams(request):
    if not (native.is_installed(request.param) and native.reaches(request.param, "gpu")):
        pytest.skip(f"{request.param} cannot reach the GPU")
    return request.param


def test_the_ops_and_their_gradients_take_the_launcher(with_streams, runs):
    x, d = (tensor(with_streams, array, "gpu") for array in (X, DURATIONS))
    frames = xops.expand(x, d)
    (gradient,) = native.pull_back(with_streams, lambda x: xops.expand(x, d), [x], frames)
    assert_same(frames, reference.expand(X, DURATIONS), with_streams)
    assert_close(gradient, X * DURATIONS[..., None], 0)
    assert_same(xops.select(x, 1, 2), X[:, 2])
    assert_same(xops.categorical(logits=x, seed=3), xops.categorical(logits=X, seed=3))
    assert_same(xops.monotonic_durations(x), reference.monotonic_durations(X))
    assert runs == {"launcher": 6}


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "i4", "i8", "u4", "f2", BFLOAT16, "f8", "c8"], ids=str
)
def test_a_wrapped_function_gets_its_constants(torch, runs, dtype):
    table = (np.arange(-50, 50) * 1.5).astype("i8").astype(dtype).reshape(10, 10)
    with jax.enable_x64(True):
        picked = interop.wrap(lambda i: jnp.asarray(table)[:, i])(torch.tensor([7, 0, 3]).cuda())
    assert_same(picked, table[:, [7, 0, 3]])
    assert runs == {"launcher": 1}


@pytest.mark.parametrize("trips", [3, 100])
def test_a_counted_loop_called_and_captured(torch, runs, trips):
    def walk(x):
        return jax.lax.fori_loop(0, trips, lambda i, x: x[::-1] * 3 + i, x)

    x, wrapped = np.arange(99, dtype="i4"), interop.wrap(walk)
    given = tensor("torch", x, "gpu")
    assert_same(wrapped(given), walk(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = wrapped(given)
    given.add_(1), graph.replay()
    assert_same(captured, walk(x + 1))
    assert runs == {"launcher": 2}


def test_a_long_program_is_replayed_as_a_graph_with_each_calls_own_values(torch):
    def walk(x, step):
        return jax.lax.fori_loop(0, 100, lambda i, x: x[::-1] * 3 + step, x)

    wrapped, x = interop.wrap(walk), np.arange(99, dtype="i4")
    tensors = [tensor("torch", x + i, "gpu") for i in range(6)]
    for step, i in enumerate([i for i in (*range(6), 0) for _ in range(8)]):
        assert_same(wrapped(tensors[i], np.int32(step)), walk(x + i, np.int32(step)))
    (kernels,) = [p.kernels for p in _programs.held()[-1:]]
    assert len(kernels._graphs) == 4


@pytest.mark.parametrize(
    "call",
    [
        lambda x: xops.categorical(logits=x, seed=0, top_k=50, top_p=0.9),
        lambda x: xops.categorical(logits=x, seed=0, top_p=0.01),
        lambda x: xops.categorical(logits=x, seed=0, top_k=[0, 99], return_logprobs=True)[0],
        lambda x: xops.categorical(logits=x, seed=0, num_samples=200, method="systematic"),
        lambda x: xops.filter_logits(x, top_p=0.5),
        lambda x: xops.next_token(x, seed=0, top_k=5, top_logprobs=3).top_tokens,
        lambda x: xops.verify_draft(x, [7], seed=0, top_k=5)[0],
    ],
    ids=["top-k", "retried", "logprobs", "many", "filter", "next_token", "verify_draft"],
)
def test_the_samplers_take_the_launcher_and_equal_the_cpu(torch, runs, call):
    logits = np.random.default_rng(0).integers(-4, 0, (2, 700)).astype("f4")
    assert_same(call(tensor("torch", logits, "gpu")), call(logits))
    assert set(runs) == {"launcher"}


def test_a_branch_and_another_frameworks_tensor_go_to_xla(torch, runs):
    x = tensor("torch", X, "gpu")
    branching = interop.wrap(lambda x: jax.lax.cond(x.sum() > 0, jnp.cumsum, jnp.ravel, x))
    assert_close(branching(x.abs()), np.abs(X).cumsum(), 0)
    assert_same(xops.expand(x, tensor("jax", DURATIONS, "gpu")), reference.expand(X, DURATIONS))
    assert runs == {"XLA": 2}


@pytest.mark.parametrize("size", [1, 511, 513, 70_000])
def test_host_values_of_any_size_arrive_and_may_be_overwritten_at_once(torch, size):
    add, x = interop.wrap(lambda x, y: x + y), torch.ones(size, device="cuda")
    host = np.arange(size, dtype="f4")
    add(x, host)
    torch.cuda._sleep(A_WHILE // 20)
    total = add(x, host)
    host[:] = 0
    assert_same(total, np.arange(size, dtype="f4") + 1)


def test_a_read_of_more_than_the_staging_memory_names_the_right_row(torch):
    logits = torch.zeros(3, 100_000, device="cuda")
    logits[2, -1] = torch.nan
    with pytest.raises(ValueError, match="Row 2 of logits holds NaN"):
        xops.categorical(logits=logits, seed=0)


def test_streams_do_not_wait_for_each_other(torch):
    x, d = tensor("torch", X, "gpu"), tensor("torch", DURATIONS, "gpu")
    busy, free = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (busy, free):
        with torch.cuda.stream(stream):
            xops.expand(x, d, max_len=9, check=False), xops.expand(x, d)
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(A_WHILE)
        late = xops.expand(x, d, max_len=9, check=False)
    with torch.cuda.stream(free):
        early = xops.expand(x, d)
    free.synchronize()
    assert not busy.query()
    busy.synchronize()
    assert_same(early, reference.expand(X, DURATIONS))
    assert_same(late, reference.expand(X, DURATIONS, max_len=9))


def test_threads_share_a_program_while_it_is_cleared(torch):
    d, start = tensor("torch", DURATIONS, "gpu"), threading.Barrier(4)
    torch.cuda.synchronize()

    def work(worker):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, options = (
                tensor("torch", X + worker, "gpu"),
                {"max_len": 12, "pad_value": worker + 1},
            )
            start.wait()
            results = [xops.expand(x, d, check=bool(i % 2), **options) for i in range(40)]
            if not worker:
                xops.clear_cache()
            for result in results:
                assert_same(result, reference.expand(X + worker, DURATIONS, **options))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_second_card_from_a_new_thread(torch, runs):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    x, d = (torch.from_numpy(array).to("cuda:1") for array in (X, DURATIONS))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        frames = pool.submit(xops.expand, x, d).result()
    assert (frames.device, xops.expand(x, d).device) == (x.device, x.device)
    assert_same(frames, reference.expand(X, DURATIONS))
    assert runs == {"launcher": 2}


@pytest.mark.parametrize("launch", ["auto", "xla"])
def test_the_current_card_stays_current(torch, launch):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    code = """
        import torch, xops
        x, y = torch.ones(3, device="cuda:0"), torch.ones(3, device="cuda:1")
        for call in (lambda: xops.select(x, 0, 1), lambda: xops.select(y, 0, 1), lambda: xops.interop.to(y, "jax")):
            call()
            assert torch.cuda.current_device() == 0
    """
    run_code(code, XOPS_LAUNCH=launch)


def test_modules_are_unloaded_only_after_their_last_launch(torch):
    x = tensor("torch", X, "gpu")
    gpu = launcher.trusted_gpu(jax.devices()[0])
    xops.clear_cache()
    before = len(gpu._loaded)
    xops.select(x, 1, 2)
    torch.cuda._sleep(A_WHILE // 10)
    picked = xops.select(x, 1, 2)
    assert len(gpu._loaded) == before + 1
    xops.clear_cache()
    gc.collect()
    assert len(gpu._loaded) == before
    assert torch.cuda.current_stream().query()
    assert_same(picked, X[:, 2])


def test_no_kernel_leaves_a_tensor_at_odd_sizes_and_offsets(torch):
    code = """
        import numpy as np, torch, xops
        rng = np.random.default_rng(0)
        def placed(array, offset):
            flat = np.concatenate([np.zeros(offset, array.dtype), array.ravel()])
            return torch.from_numpy(flat).cuda()[offset:].view(array.shape)
        for shape, dtype, offset in [((3, 7, 5), "f4", 1), ((5, 13, 1), "f2", 3), ((1, 33, 3), "f8", 0)]:
            x, d = rng.integers(9, size=shape).astype(dtype), rng.integers(1, 4, shape[:2])
            for op in (
                lambda m, x, d: m.expand(x, d, max_len=41, check=False),
                lambda m, x, d: m.pool_by_duration(x, d, reduce="sum", check=False),
                lambda m, x, d: m.strided_slice(x, [1], [-1], [None], [-2]),
                lambda m, x, d: m.categorical(logits=x, temperature=0, seed=0, check=False),
                lambda m, x, d: m.monotonic_durations(x),
            ):
                got = op(xops, placed(x, offset), placed(d, offset)).cpu().numpy()
                assert (got == op(xops.reference, x, d)).all()
    """
    run_code(code, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("cuda.Kernels._queue = lambda *args: None", "differ from those of XLA's runtime"),
        ("cuda.STORE_PTX = b'no kernel'", "The CUDA driver answered"),
        ("executable._RIEGELI = b'another format'", "unknown format"),
        ("sys.modules['cramjam'] = None", "cuda13 extra"),
    ],
)
def test_a_launcher_that_fails_its_trial_says_so_once_and_xla_takes_over(torch, fault, words):
    code = f"""
        import sys, warnings, torch, xops
        from interop import _device, _programs
        from interop._launch import cuda, executable
        {fault}
        warnings.simplefilter("always")
        x = torch.arange(3.0).cuda()
        assert xops.expand(x, x.long()).tolist() == [1, 2, 2] and xops.select(x, 0, 2) == 2
        assert _device.runs == {{"XLA": 2}}
    """
    output = run_code(code)
    assert output.count("XLA's runtime will run every program") == 1 and words in output


def test_the_environment_chooses_xlas_runtime_in_silence(torch):
    code = """
        import sys, warnings, torch, xops
        from interop import _device, _programs
        warnings.simplefilter("error", RuntimeWarning)
        assert xops.select(torch.arange(3.0).cuda(), 0, 2) == 2
        assert _device.runs == {"XLA": 1} and "interop._launch.cuda" not in sys.modules
    """
    run_code(code, XOPS_LAUNCH="xla")
