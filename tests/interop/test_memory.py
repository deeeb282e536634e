"""Who owns memory, and when it is reused."""

import concurrent.futures
import gc
import re
import sys
import weakref

import jax
import numpy as np
import pytest
import quick_compiles
from harness import ROOT, machine
from harness.native import values
from support import assert_same, tensor

import xops
from interop import _pool, _programs
from interop._compile import Program
from interop._memory import address_of, aligned_copy
from xops import interop

LARGE = [2] * 64


def filled(value):
    return np.full((64, 4096), value, "f4")


def test_a_result_that_is_let_go_is_reused():
    xops.clear_cache()
    address = address_of(xops.expand(filled(1), LARGE))
    assert address_of(xops.expand(filled(2), LARGE)) == address
    assert _pool.idle_bytes() > 0
    xops.clear_cache()
    assert _pool.idle_bytes() == len(_programs.held()) == 0


def test_a_result_is_never_rewritten_while_any_view_of_it_lives(source, target):
    result = xops.expand(tensor(source, filled(1)), LARGE)
    view = xops.select(interop.to(result, target), 0, 5, copy=None)
    whole = interop.to(xops.expand(tensor(source, filled(1)), LARGE), target)
    del result
    gc.collect(0)
    for value in range(2, 6):
        xops.expand(tensor(source, filled(value)), LARGE)
    assert (values(view) == 1).all()
    assert (values(whole) == 1).all()


def test_a_jax_result_may_be_donated():
    result = xops.expand(tensor("jax", filled(1)), LARGE)
    doubled = jax.jit(lambda x: x * 2, donate_argnums=0)(result).block_until_ready()
    del result
    xops.expand(filled(7), LARGE)
    assert (values(doubled) == 2).all()


def test_idle_memory_is_bounded(monkeypatch):
    xops.clear_cache()
    monkeypatch.setattr(_pool, "most_bytes", lambda: 5 << 20)
    held = [xops.expand(filled(1), LARGE) for _ in range(8)]
    del held
    assert 0 < _pool.idle_bytes() <= 5 << 20


@pytest.mark.parametrize(
    "op",
    [
        lambda x: xops.expand(x, [1, 1]),
        lambda x: xops.expand(x.T, [1, 1], axis=-1),
        lambda x: xops.pool_by_duration(x, [1, 1]),
        lambda x: xops.gaussian_expand(x, [1, 1]),
    ],
    ids=["expand", "channels first", "pool", "gaussian"],
)
def test_a_few_wide_frames_hold_little_more_than_their_own_memory(op):
    xops.clear_cache()
    result = op(np.ones((2, 100_000), "f4"))
    nbytes, idle = result.nbytes, _pool.idle_bytes()
    del result
    assert _pool.idle_bytes() - idle <= 2 * nbytes


def test_inputs_may_be_overwritten_at_once(mutable, path):
    x, durations = tensor(mutable, np.ones((512, 2048), "f4")), tensor(mutable, np.ones(512, int))
    for _ in range(10):
        x[...], durations[...] = 1, 1
        result = xops.expand(x, durations)
        x[...], durations[...] = 0, 0
        assert values(result).min() == 1


def test_a_result_is_complete_when_its_input_had_to_be_copied():
    # XLA copies a large unaligned input in the background, and runs the kernel only afterwards.
    unaligned = aligned_copy(np.ones(2**22 + 1, "f4"))[1:]
    shift = interop.wrap(lambda x, by: x[-4:] + by)
    for by in np.arange(20, dtype="f4"):
        assert shift(unaligned, by).tolist() == [1 + by] * 4


@pytest.mark.host_only
def test_kernels_read_the_callers_own_memory(framework, path, monkeypatch):
    x = tensor(framework, filled(1)) if framework != "numpy" else aligned_copy(filled(1))
    seen, launch = [], Program.launch
    monkeypatch.setattr(
        Program, "launch", lambda p, arrays: seen.extend(arrays) or launch(p, arrays)
    )
    xops.filter_logits(x)
    assert interop.shares_memory(x, seen[0])


def test_xla_reads_aligned_host_memory_in_place():
    from interop._private_jax import host_device

    x = aligned_copy(filled(1))
    assert jax.device_put(x, host_device()).unsafe_buffer_pointer() == address_of(x)


def test_threads(frameworks):
    def work(worker):
        name = frameworks[worker % len(frameworks)]
        for i in range(40):
            if (worker, i) == (0, 20):
                xops.clear_cache()
            result = xops.expand(tensor(name, filled(100 * worker + i)), LARGE)
            xops.expand(filled(-1), LARGE)
            assert (values(result) == 100 * worker + i).all()

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        list(pool.map(work, range(5)))


def test_other_frameworks_run_at_once_inside_a_jax_trace(mutable, path):
    def traced(x):
        frames = xops.expand(tensor(mutable, np.array([2**40])), [2])
        assert_same(frames, np.array([2**40] * 2), mutable)
        return x.argmax()

    assert jax.jit(traced)(np.arange(3)) == 2


def test_ops_run_while_the_caller_has_disabled_jit(frameworks, path):
    x, d = np.arange(24, dtype="f4").reshape(2, 3, 4), [[2, 0, 1], [1, 1, 0]]
    drawn = xops.categorical(logits=x / 9, seed=5)
    xops.clear_cache()
    for name in frameworks:
        with jax.disable_jit():
            assert_same(xops.expand(tensor(name, x), d), xops.reference.expand(x, d), name)
            assert_same(xops.select(tensor(name, x), 1, 1), x[:, 1], name)
            assert (values(xops.categorical(logits=tensor(name, x / 9), seed=5)) == drawn).all()
    with jax.disable_jit():
        (traced,) = jax.vmap(lambda x: xops.categorical(logits=x, seed=5))(x[None] / 9)
    assert (traced == drawn).all()


def test_the_callers_strict_modes_do_not_reach_the_kernels():
    x, d = np.ones((2, 3, 7), "f2"), np.ones((2, 3), "i4")

    def everything(x, d):
        soft = xops.gaussian_expand(x, xops.scale_durations(d, 1.5), max_len=4)
        return xops.pool_by_duration(soft, d), xops.categorical(logits=x, seed=d)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(jax.jit(everything)(x, d)[0], everything(x, d)[0])


@pytest.mark.parametrize("batch", [(), (4,), (2, 3)])
def test_sums_under_jit_do_not_copy_the_frames(batch):
    d, frames = np.full((*batch, 8), 32, "i4"), np.ones((*batch, 256, 64), "f4")

    def gradient(frames, d):
        tokens = jax.numpy.zeros((*batch, 8, 64))
        return jax.vjp(lambda x: xops.expand(x, d, max_len=256), tokens)[1](frames)[0]

    for add_up in (gradient, lambda frames, d: xops.pool_by_duration(frames, d, reduce="sum")):
        with jax.default_device(jax.devices("cpu")[0]):
            compiled = jax.jit(add_up).lower(frames, d).compile(quick_compiles.USUAL)
        assert compiled.memory_analysis().temp_size_in_bytes < frames.nbytes / 2
        assert_same(compiled(frames, d), np.full((*batch, 8, 64), 32, "f4"))


def test_dropping_a_result_runs_no_python(framework):
    # Python swallows a Ctrl-C that comes while a finalizer runs.
    held = [xops.expand(tensor(framework, filled(1)), LARGE), interop.wrap(lambda x: x)]
    held[1](filled(1))
    xops.clear_cache()
    held.append(xops.expand(tensor(framework, filled(1)), LARGE))
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        held.clear()
        gc.collect(0)
    finally:
        sys.setprofile(None)
    assert not [
        name for name in files if name.startswith(str(ROOT / "interop")) or "weakref" in name
    ]


def test_no_finalizer_is_written_in_python():
    source = "".join(
        p.read_text() for name in ("xops", "interop") for p in ROOT.glob(f"{name}/**/*.py")
    )
    assert not re.search(r"def __del__|weakref\.(finalize|Weak)", source)


@pytest.mark.host_only
@pytest.mark.parametrize("layout", ["plain", "transposed", "float8"])
def test_an_array_that_was_shared_twice_is_freed(target, path, layout):
    if (target, layout) == ("tensorflow", "float8"):
        pytest.skip("it has no float8")
    array = aligned_copy(np.ones((4, 16), jax.numpy.float8_e5m2 if layout == "float8" else "f4"))
    memory = weakref.ref(array.base)
    shared = [interop.to(array.T if layout == "transposed" else array, target) for _ in range(2)]
    del array, shared[0]
    assert (values(interop.to(shared[0], "numpy")) == 1).all()
    del shared
    gc.collect()
    assert memory() is None


@pytest.mark.needs("torch", "paddle")
def test_two_imports_of_one_address_by_dlpack_do_not_displace_each_other(device_path):
    array = aligned_copy(np.arange(64, dtype="f4"))
    memory, x = weakref.ref(array.base), interop.to(array, "torch")
    shared = [interop.to(given, "paddle") for given in (x, x, x[:8])]
    assert [interop.shares_memory(x, y) for y in shared] == [True, True, False]
    assert values(shared[2]).tolist() == list(range(8))
    del array, x, shared
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize(
    "call",
    [
        "gaussian_expand(np.ones((10000, 4, 256), 'f4'), np.full((10000, 4), 2))",
        "scale_durations(np.ones((5000000, 1), 'f4'), rounding='cumulative')",
        "gaussian_expand(np.ones((1, 1, 1), 'f4'), [[5000000]])",
        "scale_durations(np.ones((17,) * 5 + (3,), 'f4'), rounding='cumulative')",
        "adjust_logits(np.ones((2**20, 2), 'f4'), bias={1: 2})",
        "adjust_logits(np.ones((2**18, 2)), generated=np.ones((2**18, 1), int), presence_penalty=1)",
    ],
)
def test_short_axes_do_not_multiply_memory(path, call):
    xops.clear_cache()
    machine.release_free_memory()
    assert machine.peak_growth(lambda: eval(f"xops.{call}")) < 500e6
