"""The CUDA route. All but the last test need a GPU."""

import jax
import numpy as np
import pytest
from harness import native
from harness.native import BFLOAT16, tensor, values
from support import DTYPES, assert_close, assert_same, random_bits

import xops
from xops import interop, reference

DURATIONS = np.array([[2, 0, 3, 1], [0, 1, 1, 0]])
gpu = pytest.mark.gpu


@pytest.fixture
def on_gpu(differentiable):
    if not native.reaches(differentiable, "gpu"):
        pytest.skip(f"{differentiable} cannot reach the GPU")
    return differentiable


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("torch cannot reach the GPU")
    return module


@gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_data_stays_on_the_card_with_every_bit(on_gpu, dtype):
    x = random_bits(np.random.default_rng(0), (2, 4, 33), dtype)
    for durations in (DURATIONS, tensor(on_gpu, DURATIONS, "gpu")):
        frames = xops.expand(tensor(on_gpu, x, "gpu"), durations)
        assert native.device_of(frames) == "gpu"
        assert_same(frames, reference.expand(x, DURATIONS), on_gpu)


@gpu
def test_to_shares_on_the_card_and_copies_off_it(on_gpu):
    x = interop.to(np.arange(64).astype(BFLOAT16), on_gpu, device="auto")
    assert interop.device_of(x) == "cuda:0"
    assert interop.shares_memory(x, interop.to(x, "jax", copy=False))
    assert_close(interop.to(x, "numpy"), np.arange(64), 0)


@gpu
def test_a_race_on_a_side_stream(torch):
    x, durations = torch.zeros(256, 65536, device="cuda"), torch.ones(256, device="cuda").int()
    xops.expand(x, durations, max_len=256, check=False)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        sums = []
        for i in range(1, 21):
            # The write lands late, and the next one follows the call at once.
            torch.cuda._sleep(20_000_000)
            x.fill_(i)
            frames = xops.expand(x, durations, max_len=256, check=False)
            x.fill_(-1)
            sums.append(torch.stack([frames.min(), frames.max()]))
        assert torch.stack(sums).tolist() == [[i, i] for i in range(1, 21)]


@gpu
def test_nothing_waits_and_no_data_visits_the_host(torch):
    x, durations = torch.ones(2, 4, 8, device="cuda"), torch.tensor(DURATIONS, device="cuda")
    xops.expand(x, durations, max_len=6, check=False)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    with jax.transfer_guard_device_to_host("disallow"):
        xops.expand(x, durations, max_len=6, check=False)
    assert not torch.cuda.current_stream().query()


@gpu
def test_offset_views_and_pinned_memory(torch):
    x = torch.arange(1000.0, device="cuda")[3:].view(-1, 1)
    pinned = torch.ones(997, dtype=torch.long).pin_memory()
    assert torch.equal(xops.expand(x, pinned), x)
    assert xops.expand(pinned, pinned).is_cpu


@gpu
def test_a_card_that_is_not_the_current_one(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    x = torch.ones(2, device="cuda:1")
    assert xops.expand(x, [1, 2]).device == x.device
    with pytest.raises(ValueError, match="cuda:1 and cuda:0"):
        xops.expand(x, torch.ones(2, device="cuda:0"))


@gpu
@pytest.mark.parametrize("options", [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}], ids=str)
def test_draws_lie_in_the_references_set(on_gpu, options):
    logits = (np.random.default_rng(0).normal(size=(16, 128256)) * 3).astype("f4")
    draws = values(xops.categorical(logits=tensor(on_gpu, logits, "gpu"), seed=0, **options))
    assert np.isfinite(reference.filter_logits(logits, **options)[np.arange(16), draws]).all()


def test_cuda_memory_with_a_cpu_only_jax_names_the_extra():
    if native.reaches("jax", "gpu"):
        pytest.skip("this JAX has CUDA")
    from interop._adapters.jax import _gpu

    with pytest.raises(ValueError, match=r"\[cuda12\].*\[cuda13\]"):
        _gpu(0)
