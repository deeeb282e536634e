"""What can go wrong only on a GPU. The op suites run there too, under `-m gpu`."""

import jax
import numpy as np
import pytest
from harness import native
from harness.native import BFLOAT16, tensor, values
from support import assert_close, assert_same, run_code

import xops
from xops import interop, reference

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("runtime")]

DURATIONS = np.array([[2, 0, 3, 1], [0, 1, 1, 0]])
A_WHILE = 100_000_000
"""Clock cycles for which a stream is kept busy."""


@pytest.fixture
def on_gpu(differentiable):
    if not native.reaches(differentiable, "gpu"):
        pytest.skip(f"{differentiable} cannot reach the GPU")
    return differentiable


@pytest.fixture
def copy(torch):
    """An unchecked expansion that copies 64 rows, and has been compiled."""
    durations = torch.ones(64, device="cuda").int()

    def call(x):
        return xops.expand(x, durations, max_len=64, check=False)

    call(torch.ones(64, 65536, device="cuda")).max().item()
    return call


def test_results_stay_on_the_card(on_gpu):
    x = np.arange(24, dtype="f4").reshape(2, 4, 3)
    for durations in (DURATIONS, tensor(on_gpu, DURATIONS, "gpu")):
        frames = xops.expand(tensor(on_gpu, x, "gpu"), durations)
        assert native.device_of(frames) == "gpu"
        assert_same(frames, reference.expand(x, DURATIONS), on_gpu)


def test_to_shares_on_the_card_and_copies_off_it(on_gpu):
    x = interop.to(np.arange(64).astype(BFLOAT16), on_gpu, device="auto")
    assert interop.device_of(x) == "cuda:0"
    assert interop.shares_memory(x, interop.to(x, "jax", copy=False))
    assert_close(interop.to(x, "numpy"), np.arange(64), 0)


def test_a_race_on_a_side_stream(torch, copy):
    x = torch.zeros(64, 65536, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        sums = []
        for i in range(1, 21):
            # The write lands late, and the next one follows the call at once.
            torch.cuda._sleep(A_WHILE // 5)
            frames = copy(x.fill_(i))
            x.fill_(-1)
            sums.append(torch.stack([frames.min(), frames.max()]))
        assert torch.stack(sums).tolist() == [[i, i] for i in range(1, 21)]


@pytest.mark.parametrize("then", ["xops", "xops on another stream", "plain JAX"])
def test_a_result_that_is_dropped_while_a_read_is_queued(torch, copy, then):
    ones, fives = (torch.full((64, 65536), v, device="cuda") for v in (1.0, 5.0))
    fill, side = jax.jit(lambda v: jax.numpy.full((64, 65536), v)), torch.cuda.Stream()
    fill(5.0).block_until_ready()
    for _ in range(10):
        result = copy(ones)
        torch.cuda.synchronize()
        torch.cuda._sleep(A_WHILE)
        largest = result.max()
        del result
        with torch.cuda.stream(side if "another" in then else torch.cuda.current_stream()):
            kept = fill(5.0) if then == "plain JAX" else copy(fives)
        interop.synchronize(kept)
        assert largest.item() == 1


def test_results_that_are_dropped_at_once_in_every_framework(on_gpu, torch):
    x = tensor(on_gpu, np.ones((64, 65536), "f4"), "gpu")
    durations, totals = torch.ones(64, device="cuda").int(), []
    for i in range(20):
        # The durations are another framework's, come late, and are overwritten at once.
        torch.cuda._sleep(A_WHILE // 5)
        totals.append(xops.expand(x * i, durations.fill_(1), max_len=64, check=False)[-1, -1] * 1)
        durations.fill_(0)
    assert [values(total).item() for total in totals] == list(range(20))


def test_an_input_that_is_dropped_at_once(torch, copy):
    x = torch.ones(64, 65536, device="cuda")
    for i in range(10):
        torch.cuda._sleep(A_WHILE)
        result = copy(x * i)
        junk = [torch.full_like(x, -1) for _ in range(3)]
        assert (result == i).all()
        del junk


def test_torch_counts_the_results_and_gets_their_memory_back(torch, runtime):
    x, durations = torch.ones(128, 192, 1024, device="cuda"), torch.full((128, 192), 10).cuda()
    before, card = torch.cuda.memory_allocated(), jax.devices()[0]
    in_xla = card.memory_stats()["bytes_in_use"]
    results = [xops.expand(x, durations) for _ in range(3)]
    assert 1 <= (torch.cuda.memory_allocated() - before) / (3 * results[0].nbytes) <= 1.3
    if runtime == "launcher":
        assert card.memory_stats()["bytes_in_use"] <= in_xla
    del results
    xops.clear_cache()
    assert torch.cuda.memory_allocated() == before


def test_nothing_waits_and_no_data_visits_the_host(torch):
    x = torch.ones(2, 4, 8, device="cuda", requires_grad=True)
    durations = torch.tensor(DURATIONS, device="cuda")

    def step():
        frames = xops.expand(x, durations, max_len=6, check=False)
        xops.pool_by_duration(frames, durations, check=False).sum().backward()

    # The second step is the first to add to a gradient, and loading that kernel may wait.
    step(), step()
    torch.cuda.synchronize()
    torch.cuda._sleep(20 * A_WHILE)
    with jax.transfer_guard_device_to_host("disallow"):
        step()
    assert not torch.cuda.current_stream().query()


def test_offset_views_and_pinned_memory(torch):
    x = torch.arange(1000.0, device="cuda")[3:].view(-1, 1)
    pinned = torch.ones(997, dtype=torch.long).pin_memory()
    assert torch.equal(xops.expand(x, pinned), x)
    assert xops.expand(pinned, pinned).is_cpu


def test_a_card_that_is_not_the_current_one(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    x = torch.ones(2, device="cuda:1")
    assert xops.expand(x, [1, 2]).device == x.device
    with pytest.raises(ValueError, match="cuda:1 and cuda:0"):
        xops.expand(x, torch.ones(2, device="cuda:0"))


@pytest.mark.parametrize("options", [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}], ids=str)
def test_a_seeded_row_draws_the_same_alone_in_a_batch_and_on_the_cpu(on_gpu, options):
    logits = (np.random.default_rng(0).normal(size=(16, 50257)) * 3).astype("f4")

    def draw(rows, device):
        given = (tensor(on_gpu, x[rows], device) for x in (logits, np.arange(16, dtype="i4")))
        return values(xops.categorical(logits=next(given), seed=next(given), **options)).tolist()

    whole = draw(slice(None), "gpu")
    assert whole == [draw(slice(i, i + 1), "gpu")[0] for i in range(16)] == draw(slice(None), "cpu")


def test_reduce_overhead_sees_each_new_input(torch, copy):
    compiled = torch.compile(lambda x: copy(x * 2) + 1, mode="reduce-overhead", fullgraph=True)
    x = torch.zeros(64, 65536, device="cuda")
    assert [compiled(x.fill_(i))[0, 0].item() for i in range(5)] == [1, 3, 5, 7, 9]


def test_a_result_of_over_2_to_the_31_elements_and_one_too_large(torch):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("under 16 GB are free")
    x = torch.rand(64, 4096, 1024, device="cuda", dtype=torch.bfloat16)
    durations = torch.full((64, 4096), 9, device="cuda")
    frames = xops.expand(x, durations)
    assert frames.numel() > 2**31
    assert torch.equal(frames[-1, ::9], x[-1])
    assert torch.equal(xops.select(frames, 0, -1), frames[-1])
    with pytest.raises(MemoryError, match="max_len"):
        xops.expand(x, durations * 100)


def test_a_call_on_the_cpu_leaves_the_card_alone(torch):
    run_code("""
        import torch, xops
        from jax._src import xla_bridge
        xops.expand(torch.rand(2, 3, 4), torch.ones(2, 3).long())
        assert not xla_bridge.backends_are_initialized() and not torch.cuda.is_initialized()
    """)
