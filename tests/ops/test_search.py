"""monotonic_durations. Most cases share one shape, and so their programs."""

import itertools
import runpy

import jax
import numpy as np
import pytest
from harness import ROOT, native
from harness.machine import compiles
from harness.native import BFLOAT16
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import assert_indices, assert_same, layouts, tensor

import xops
from interop._adapters import numpy as numpy_adapter
from interop._launch.program import DeviceProgram
from interop._memory import aligned_copy
from interop._op import Route
from xops import reference
from xops._durations import search

RNG = np.random.default_rng(0)
# Small whole numbers add up exactly in any precision, and tie often.
SCORES = RNG.integers(-2, 1, (8, 70, 40)).astype("f4")
TOKENS, FRAMES = np.array([40, 1, 33, 16, 0, 32, 7, 40]), np.array([70, 70, 33, 34, 0, 65, 32, 41])
LENGTHS = {"token_lengths": TOKENS, "frame_lengths": FRAMES}


def looped(scores, tokens, frames):
    """The search as VITS describes it, a cell at a time."""
    best, durations = {(-1, -1): np.float32(0)}, [0] * scores.shape[1]
    for f, t in itertools.product(range(frames), range(tokens)):
        best[f, t] = scores[f, t] + max(best.get((f - 1, u), -np.inf) for u in (t, t - 1))
    t = tokens - 1
    for f in reversed(range(frames)):
        durations[t] += 1
        t -= t > 0 and (t == f or best[f - 1, t] < best[f - 1, t - 1])
    return durations


EXPECTED = np.array(list(map(looped, SCORES, TOKENS, FRAMES)))


@pytest.fixture(autouse=True)
def rolled(placement, monkeypatch):
    """The GPU's unrolled form is slow to compile on the CPU, so one test alone takes it."""
    monkeypatch.delattr(DeviceProgram, "_settings")


def traced(scores, tokens, frames):
    return xops.monotonic_durations(scores, token_lengths=tokens, frame_lengths=frames)


JITTED = jax.jit(traced)


@pytest.mark.parametrize("module", [xops, reference], ids=["xops", "reference"])
def test_it_is_the_best_of_all_paths(module, path):
    rng = np.random.default_rng(0)
    sizes = [(t, f) for t in range(1, 6) for f in range(t, 10)] * 2
    scores = rng.integers(-3, 1, (len(sizes), 9, 5)).astype("f4")
    scores[::2] = rng.integers(-999, 0, scores[::2].shape)
    scores[rng.random(scores.shape) < 0.05] = -np.inf
    tokens, frames = np.transpose(sizes)
    got = module.monotonic_durations(
        scores, token_lengths=tokens, frame_lengths=frames, check=False
    )
    for row, found, (t, f) in zip(scores, got, sizes, strict=True):
        paths = [np.diff([0, *cuts, f]) for cuts in itertools.combinations(range(1, f), t - 1)]
        # Among equals, the last token takes all that it can, and so on backwards.
        total, best = max((row[range(f), np.repeat(range(t), d)].sum(), [*d[::-1]]) for d in paths)
        assert found.tolist() == (best[::-1] + [0] * (5 - t) if total > -np.inf else [0] * 5)


@pytest.mark.parametrize("outside", [np.nan, np.inf])
def test_it_equals_a_plain_loop_whatever_lies_outside_the_lengths(framework, path, outside):
    inside = (np.arange(70)[:, None] < FRAMES[:, None, None]) & (
        np.arange(40) < TOKENS[:, None, None]
    )
    scores = np.where(inside, SCORES, np.float32(outside))
    lengths = {name: tensor(framework, x.astype("i4")) for name, x in LENGTHS.items()}
    got = xops.monotonic_durations(tensor(framework, scores), **lengths)
    assert_indices(got, EXPECTED, framework)
    assert_same(reference.monotonic_durations(scores, **LENGTHS), EXPECTED)
    assert_indices(JITTED(scores, TOKENS, FRAMES), EXPECTED, "jax")


@pytest.mark.host_only
def test_the_form_for_a_gpu(device_path):
    got = xops.monotonic_durations(
        aligned_copy(SCORES[:3]), token_lengths=7, frame_lengths=FRAMES[:3]
    )
    assert got.tolist() == list(map(looped, SCORES, [7] * 3, FRAMES[:3]))


def test_a_large_ragged_batch_in_place_and_transposed(path):
    rng = np.random.default_rng(1)
    scores = rng.normal(size=(2, 20, 300, 90)).astype("f4")
    scores[0] = scores[0].round()
    lengths = {
        "token_lengths": rng.integers(1, 91, (2, 20)),
        "frame_lengths": rng.integers(90, 301, (2, 20)),
    }
    expected = reference.monotonic_durations(scores, **lengths)
    for given in (scores, scores.mT.copy().mT):
        assert_same(xops.monotonic_durations(given, **lengths), expected)


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16], ids=str)
def test_half_precision_is_added_up_in_float32(path, dtype):
    # In their own precision, these sums would overflow or lose the differences.
    scores = (SCORES * 8 - 1024).astype(dtype)
    assert_same(xops.monotonic_durations(scores, **LENGTHS), EXPECTED)
    if path == "cpu":
        assert_indices(JITTED(scores, TOKENS, FRAMES), EXPECTED, "jax")


def test_float64_keeps_its_bits_and_integers_are_taken():
    assert xops.monotonic_durations([[0, 0], [1 + 1e-12, 1], [0, 0]]).tolist() == [2, 1]
    assert xops.monotonic_durations([[0, 0], [1, 1], [0, 0]]).tolist() == [1, 2]


def test_every_layout(mutable, path):
    for name, view in layouts(mutable, SCORES).items():
        assert (
            native.values(xops.monotonic_durations(view, **LENGTHS)).tolist() == EXPECTED.tolist()
        ), name


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 0), (2, 5, 0)], ids=str)
def test_empty_scores(path, shape):
    assert_same(xops.monotonic_durations(np.ones(shape, "f4")), np.zeros(shape[::2], np.int64))


@pytest.mark.parametrize(
    ("cell", "value", "tokens", "frames", "words"),
    [
        ((20, 10), np.nan, 16, 34, "Row 3 of scores holds NaN"),
        # No path can reach these two cells.
        ((0, 15), np.inf, 16, 34, r"Row 3 of scores holds NaN or \+inf"),
        ((33, 0), np.nan, 16, 34, "Row 3 of scores holds NaN"),
        ((..., 9), -np.inf, 16, 34, "Row 3 of scores allows no path"),
        (..., 3e38, 16, 34, "Row 3 of scores .* overflow"),
        (..., 0, 16, 15, "Row 3 of scores has 15 frames for 16 tokens"),
        (..., 0, 0, 15, "Row 3 of scores has 15 frames for 0 tokens"),
        (..., 0, 41, 50, r"token_lengths\[3\] is 41; .* T = 40"),
        (..., 0, -1, 50, r"token_lengths\[3\] is -1"),
        (..., 0, 16, 71, r"frame_lengths\[3\] is 71; .* L = 70"),
    ],
)
def test_a_bad_row_is_named_or_gives_zeros(path, cell, value, tokens, frames, words):
    scores, expected = aligned_copy(SCORES), EXPECTED.copy()
    lengths = {name: aligned_copy(x.astype("i4")) for name, x in LENGTHS.items()}
    scores[3][cell], expected[3] = value, 0
    lengths["token_lengths"][3], lengths["frame_lengths"][3] = tokens, frames
    for module, message in ((xops, words), (reference, "Row 3 of scores")):
        with pytest.raises(ValueError, match=message):
            module.monotonic_durations(scores, **lengths)
        assert_same(module.monotonic_durations(scores, **lengths, check=False), expected)
    assert_indices(JITTED(scores, *lengths.values()), expected, "jax")


@pytest.mark.parametrize(
    ("scores", "options", "error", "words"),
    [
        (SCORES[0, 0], {}, ValueError, r"expected \(\*batch, L, T\)"),
        (SCORES * 1j, {}, TypeError, "real numbers"),
        (SCORES, {"token_lengths": SCORES[:, 0] < 0}, ValueError, "pass its sum"),
        (SCORES, {"frame_lengths": 50.5}, ValueError, "frame_lengths is 50.5"),
        (SCORES, {"frame_lengths": 2**32 + 50}, ValueError, "frame_lengths is 4294967346"),
        (SCORES[:, :39], {}, ValueError, "39 frames for 40 tokens.*scores.mT"),
    ],
)
def test_bad_arguments(scores, options, error, words):
    with pytest.raises(error, match=words):
        xops.monotonic_durations(scores, **options)


@pytest.mark.host_only
def test_300_ragged_batches_share_programs(path, monkeypatch):
    """Counts the plans' keys, and compiles two plans of one key, since each takes a second."""
    rng, memory, keys = np.random.default_rng(0), aligned_copy(np.zeros(1 << 23, "f4")), set()

    def note(call):
        keys.add((call.static, *[a is not None and a.shape for a in call.arrays]))
        return [np.ones(call.arrays[1].shape, int)] * 2

    with monkeypatch.context() as patch:
        patch.setattr(search, "run_on_cpu", note)
        for _ in range(300):
            shape = (rng.integers(12, 33), rng.integers(200, 1001), rng.integers(32, 201))
            scores = memory[: np.prod(shape)].reshape(shape)
            if path == "device":
                args = search.SearchArgs(numpy_adapter.buffer(scores), None, None, False)
                call = search.SEARCH.plan(args, Route.DEVICE)
                keys.add((call.kernel, *[a is not None and a.shape for a in call.arrays]))
            else:
                xops.monotonic_durations(scores, check=False)
    assert len(keys) <= (40 if path == "device" else 4), len(keys)
    xops.monotonic_durations(aligned_copy(SCORES))
    with compiles() as seen:
        xops.monotonic_durations(aligned_copy(SCORES[:7, :68, :37]))
    assert not seen


@pytest.mark.host_only
def test_it_keeps_under_a_byte_for_each_cell():
    scores, lengths = jax.ShapeDtypeStruct((32, 800, 160), "f4"), np.ones(32, "i4")
    memory = JITTED.lower(scores, lengths, lengths).compile().memory_analysis()
    assert memory.temp_size_in_bytes < scores.size / 4


@pytest.mark.host_only
def test_under_vmap_and_grad():
    def total(scores):
        durations = jax.vmap(traced)(scores, TOKENS, FRAMES)
        return (xops.alignment(durations, max_len=70) * scores).sum()

    assert_same(jax.jit(jax.grad(total))(SCORES), reference.alignment(EXPECTED))


@pytest.mark.host_only
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, None], ids=str)
def test_a_sharded_batch_stays_sharded(kind):
    mesh = jax.make_mesh((8,), ("m",), (kind or AxisType.Auto,), devices=jax.devices("cpu"))
    rows = NamedSharding(mesh, PartitionSpec("m"))
    args = jax.device_put((SCORES, TOKENS, FRAMES), rows)
    mapped = jax.shard_map(traced, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec)
    with jax.set_mesh(mesh):
        compiled = jax.jit(traced if kind else mapped).lower(*args).compile()
    assert not any(f" {name}" in compiled.as_text() for name in ("all-", "collective-"))
    for got in (compiled(*args), *[traced(args[0], TOKENS, FRAMES) for _ in [kind] if kind]):
        assert got.sharding.is_equivalent_to(rows, 2)
        assert_indices(got, EXPECTED, "jax")
    if kind:
        with pytest.raises(ValueError, match="Row 2 of scores has 32 frames for 33"):
            traced(args[0], TOKENS, FRAMES - (FRAMES == 33))


def compiled_by(name):
    module = native.load(name)
    if name == "torch":
        return [module.compile(traced, fullgraph=True, dynamic=True, backend="aot_eager")]
    if name == "paddle":
        return [module.jit.to_static(traced, full_graph=x, backend=None) for x in (False, True)]
    signature = [module.TensorSpec([None] * 3), *[module.TensorSpec([None], "int64")] * 2]
    return [module.function(traced, jit_compile=True), module.function(traced, signature)]


@pytest.mark.host_only
def test_under_each_frameworks_compiler(foreign):
    args = [tensor(foreign, x) for x in (SCORES, TOKENS, FRAMES)]
    for graph in compiled_by(foreign):
        assert_indices(graph(*args), EXPECTED, foreign)
    if foreign != "paddle":
        with pytest.raises(Exception, match=r"frames (for|than)"):
            graph(*args[:2], args[1] // 2)


@pytest.mark.host_only
@pytest.mark.needs("torch")
def test_the_example_recovers_the_durations():
    with native.load("torch").random.fork_rng(devices=[]):
        assert runpy.run_path(str(ROOT / "scripts/examples/aligner.py"))["recovered"] > 0.99
