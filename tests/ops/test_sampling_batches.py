"""A server's batch changes at every step: it shares a few programs, and no row notices."""

import jax
import numpy as np
import pytest
from harness import native
from harness.machine import compiles
from harness.native import values
from support import assert_close, assert_same, tensor

import xops
from xops import reference
from xops._sampling import cpu

RNG = np.random.default_rng(0)
LOGITS = (RNG.normal(size=(256, 40)) * 2).astype("f4")


@pytest.fixture
def slices(monkeypatch):
    """The CPU treats these short rows as it does a real vocabulary's."""
    for limit, value in {"_SMALL_BATCH": 0, "_NARROW_ROW": 0, "_MOST_COPIED": 4 * 40}.items():
        monkeypatch.setattr(cpu, limit, value)


@pytest.mark.needs("torch")
def test_every_batch_size_to_256_shares_20_programs_and_the_same_draws(path, slices):
    # As with GPT-2's vocabulary, only some rows start on a cache line.
    x, seeds = tensor("torch", LOGITS), RNG.integers(0, 2**63, 256).tolist()
    temperatures = RNG.uniform(0.5, 2, 256).tolist()

    def draw(rows):
        return xops.categorical(logits=x[:rows], seed=seeds[:rows], temperature=temperatures[:rows])

    with compiles() as seen:
        found = [values(draw(rows)) for rows in range(1, 257)]
    assert 0 < len(seen) <= 20
    assert all((draws == found[-1][: len(draws)]).all() for draws in found)


def test_slices_cover_each_row_and_repeat_at_most_an_eighth():
    for count in range(1, 600):
        for most in (1, 8, count):
            equal = cpu.slices(count, most, one_size=True)
            assert {row for start, size in equal for row in range(start, start + size)} == set(
                range(count)
            )
            assert {size for _, size in equal} in ({1}, {4}, {16}, {64}, {256})
            runs = cpu.slices(count, most, one_size=False)
            rows = [row for start, size in runs for row in range(start, start + size)]
            assert set(rows) == set(range(count)) and len(rows) <= count * 9 / 8
            assert all(size <= most and size.bit_count() == 1 for _, size in runs)
        assert len(runs) <= 5


def test_one_seed_draws_as_a_program_of_the_batchs_own_size_does(path, slices):
    x, history = LOGITS[:15].reshape(3, 5, 40), RNG.integers(-1, 40, (3, 5, 6))

    def step(x, history):
        return xops.next_token(x, generated=history, presence_penalty=[[1], [2], [3]], seed=9)

    for got, expected in zip(step(x, history), jax.jit(step)(x, history), strict=True):
        assert_close(got, expected)


def test_a_bad_row_is_named_by_its_place_in_the_whole_batch(path, slices):
    x = LOGITS[:11].copy()
    x[10, 3] = np.nan
    with pytest.raises(ValueError, match="Row 10 of logits"):
        xops.categorical(logits=x, seed=list(range(11)), temperature=[1.0] * 11)


@pytest.mark.needs("torch")
def test_growing_histories_and_drafts_share_programs(path):
    x, ids = tensor("torch", LOGITS[:4]), RNG.integers(0, 40, (4, 300))
    with compiles() as seen:
        for length in range(1, 300, 3):
            history = {"generated": ids[:, :length], "frequency_penalty": 0.5}
            on_device = history | {"generated": tensor("torch", history["generated"])}
            expected = reference.adjust_logits(LOGITS[:4], **history)
            assert_close(xops.adjust_logits(x, **on_device), expected)
    # A device's history comes as windows of a power of two.
    assert len(seen) <= (2 if path == "cpu" else 10)
    logits = LOGITS[:48].reshape(4, 12, 40)
    with compiles() as seen:
        for count in (9, 10, 11):
            given = logits[:, : count + 1].copy(), logits[:, :count].argmax(2)
            tokens, _ = xops.verify_draft(*(tensor("torch", a) for a in given), temperature=0)
            assert_same(tokens, given[0].argmax(2))
    assert len(seen) <= 1


def test_a_longer_history_or_bias_compiles_only_the_stage_that_reads_it(path):
    x = np.zeros((4, 100), "f4")  # One array: its alignment is part of a program.

    def step(length, top_k):
        request = {"generated": [[3] * length] * 4, "bias": dict.fromkeys(range(length // 9), 1.0)}
        return xops.next_token(
            x, **request, presence_penalty=1, top_k=top_k, seed=0, top_logprobs=2
        )

    step(10, 5)
    with compiles() as seen:
        step(10, 60), step(300, 5), step(600, 60 if path != "cpu" else 90)
    assert len(seen) <= 2


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("numpy", lambda module: module.random.default_rng(3)),
        pytest.param(
            "torch",
            lambda module: module.Generator().manual_seed(3),
            marks=pytest.mark.needs("torch"),
        ),
        pytest.param(
            "tensorflow",
            lambda module: module.random.Generator.from_seed(3),
            marks=pytest.mark.needs("tensorflow"),
        ),
    ],
    ids=["numpy", "torch", "tensorflow"],
)
def test_a_generator_repeats_from_its_seed_and_advances(name, make):
    def draws(as_seed):
        generator = make(native.load(name))
        return [
            xops.categorical(logits=LOGITS[:32], seed=as_seed(generator)).tolist() for _ in "ab"
        ]

    for as_seed in (lambda generator: generator, lambda generator: [generator] * 32):
        first, second = draws(as_seed)
        assert first != second and draws(as_seed) == [first, second]


def test_none_leaves_a_row_unseeded(path):
    x = np.zeros((32, 40), "f4")
    seeded = xops.categorical(logits=x, seed=list(range(32)))
    some = [None if row % 2 else row for row in range(32)]
    first, second = (xops.categorical(logits=x, seed=some) for _ in "ab")
    assert first[::2].tolist() == second[::2].tolist() == seeded[::2].tolist()
    assert first[1::2].tolist() != second[1::2].tolist() and len(set(first[1::2])) > 4
    with pytest.raises(ValueError, match="JAX has no global generator"):
        xops.categorical(logits=jax.numpy.asarray(x), seed=some)


def test_top_k_of_minus_one_is_off():
    for top_k in (-1, [-1, 0, 40, -1]):
        assert_same(xops.filter_logits(LOGITS[:4], top_k=top_k), LOGITS[:4])
    with pytest.raises(ValueError, match="top_k is -2"):
        xops.filter_logits(LOGITS[:4], top_k=-2)


@pytest.mark.host_only
def test_an_uneven_batch_of_wide_results_is_made_in_small_slices(monkeypatch):
    logits, sizes, run = np.ones((41, 70_000), "f4"), [], cpu.run_on_cpu
    monkeypatch.setattr(
        cpu, "run_on_cpu", lambda call: sizes.append(call.arrays[0].size) or run(call)
    )
    logits[:, 0] = np.arange(41)
    assert np.array_equal(xops.adjust_logits(logits, bias=1.0), logits + 1)
    assert max(sizes) <= logits.size // 4


@pytest.mark.host_only
def test_such_a_result_reuses_memory_only_once_it_is_dropped():
    logits = np.ones((42, 70_000), "f4")
    xops.clear_cache()
    held, dropped = (xops.adjust_logits(logits[:41], bias=bias)[1:] for bias in (1.0, 2.0))
    address = dropped.ctypes.data
    del dropped
    again = xops.adjust_logits(logits, bias=3.0)
    assert again[1:].ctypes.data == address
    assert (held == 2).all() and (again == 4).all()
