"""What docs/rules.md says of every op, tried on every op. All share one shape, and so programs."""

import jax
import numpy as np
import pytest
from harness import native
from harness.native import values
from support import assert_close, layouts, tensor

import xops
from interop._compile import Program
from interop._memory import aligned_copy
from xops import interop, reference

# Distinct and positive, so that it serves as encodings, as scores, as logits and as durations.
X = np.random.default_rng(0).permutation(128).reshape(4, 8, 4).astype("f4") + 2
D = np.arange(32).reshape(4, 8) % 3
IDS = D[..., None]

# Greedy draws are the same in the reference.
OPS = {
    "expand": lambda m, x: m.expand(x, D[: len(x)], max_len=9),
    "scale_durations": lambda m, x: m.scale_durations(x, 0.5),
    "alignment": lambda m, x: m.alignment(x, max_len=99),
    "pool_by_duration": lambda m, x: m.pool_by_duration(x, D[: len(x)]),
    "gaussian_expand": lambda m, x: m.gaussian_expand(x, D[: len(x)], max_len=9),
    "monotonic_durations": lambda m, x: m.monotonic_durations(x),
    "strided_slice": lambda m, x: m.strided_slice(x, [1], [None], [None], [-2]),
    "as_strided": lambda m, x: m.as_strided(x, (len(x), 5), (7, 2)),
    "select": lambda m, x: m.select(x, 1, 2),
    "categorical": lambda m, x: m.categorical(logits=x, seed=0, temperature=0),
    "filter_logits": lambda m, x: m.filter_logits(x, temperature=2.0),
    "adjust_logits": lambda m, x: m.adjust_logits(x, generated=IDS[: len(x)], presence_penalty=1),
    "next_token": lambda m, x: m.next_token(x, seed=0, temperature=0)[:3],
    "verify_draft": lambda m, x: m.verify_draft(x, D[: len(x), 1:], seed=0, temperature=0),
    "logprobs": lambda m, x: m.logprobs(x, D[: len(x)], temperature=30.0, return_entropy=True),
}
# At this small size, the ops whose data the host pads to a bucket.
COPIED = {
    "cpu": {
        "scale_durations",
        "alignment",
        "gaussian_expand",
        "monotonic_durations",
        "verify_draft",
    },
    "device": set(),
}
EVERY_OP = pytest.mark.parametrize("name", OPS)


def results(name, module, x):
    found = OPS[name](module, x)
    return list(found) if isinstance(found, tuple) else [found]


def assert_as_reference(found, name, x, framework):
    for got, expected in zip(found, results(name, reference, x), strict=True):
        dtype = jax.dtypes.canonicalize_dtype if framework == "jax" else np.dtype
        assert (native.name_of(got), values(got).dtype) == (framework, dtype(expected.dtype))
        assert_close(got, expected, 2e-5)


@pytest.fixture
def tried(frameworks, path):
    """On the device path NumPy's addresses and JAX's indices would each compile again."""
    names = [name for name in frameworks if path != "device" or name not in ("numpy", "jax")]
    return names or pytest.skip("the device path is tried with the other frameworks")


def test_no_op_is_left_out():
    assert set(OPS) == set(reference.__all__)


@EVERY_OP
def test_any_layout_gives_a_result_of_its_own_and_is_left_as_it_was(tried, name):
    for framework in tried:
        for layout, x in layouts(framework, X).items():
            found = results(name, xops, x)
            assert_as_reference(found, name, X, framework)
            assert (values(x) == X).all(), layout
            for i, result in enumerate(found):
                assert not any(interop.shares_memory(result, y) for y in (x, *found[:i])), layout
                if framework in ("torch", "paddle"):
                    assert result.is_contiguous(), layout
                if framework == "numpy":
                    assert result.flags.c_contiguous and result.flags.writeable, layout


@EVERY_OP
def test_an_empty_batch(tried, name):
    for framework in tried:
        assert_as_reference(results(name, xops, tensor(framework, X[:0])), name, X[:0], framework)


@EVERY_OP
def test_under_jit_vmap_and_scan_at_once(name):
    def step(carry, xs):
        return carry, jax.vmap(lambda x: results(name, xops, x))(xs)

    both = np.stack([X, X[::-1]])
    _, found = jax.jit(lambda xs: jax.lax.scan(step, 0, xs))(both[None])
    for i, x in enumerate(both):
        assert_as_reference([jax.device_put(values(y)[0, i]) for y in found], name, x, "jax")


@pytest.mark.host_only
@EVERY_OP
def test_contiguous_data_is_read_in_place(tried, path, monkeypatch, name):
    def spy(program, arrays, launch=Program.launch):
        shared.extend(y is not None and interop.shares_memory(x, y) for y in arrays)
        return launch(program, arrays)

    monkeypatch.setattr(Program, "launch", spy)
    for framework in tried:
        shared, x = [], aligned_copy(X) if framework == "numpy" else tensor(framework, X)
        results(name, xops, x)
        assert any(shared) == (name not in COPIED[path]), framework
