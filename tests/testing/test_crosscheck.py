import jax
import numpy as np
import pytest
import zoo
from crosschecks import peers
from support import run_code, slow

import xops
from xops.testing import _crosscheck, crosscheck
from xops.testing._statistics import Distribution, Evidence

OPS = list(_crosscheck.CASES)


def needs(framework, *values):
    return pytest.param(*values, marks=pytest.mark.needs(framework))


def failure(op, candidate, **options):
    with pytest.raises(AssertionError) as caught:
        crosscheck(op, candidate, **options)
    return str(caught.value)


def test_every_op_has_cases_and_a_fault():
    assert set(OPS) == set(xops.reference.__all__) == {fault.op for fault in zoo.FAULTS.values()}


# A candidate in JAX compiles for each shape.
@pytest.mark.parametrize(
    "name",
    [
        slow(name) if f.framework == "jax" else needs(f.framework, name)
        for name, f in zoo.FAULTS.items()
    ],
)
def test_a_fault_is_caught_and_the_pasted_line_fails(name, monkeypatch):
    op, candidate, says, framework = zoo.FAULTS[name]
    monkeypatch.setattr(_crosscheck, "_SHRINK_SECONDS", 0 if framework == "jax" else 0.2)
    monkeypatch.setattr(_crosscheck, "_MOST_FAILURES", 1)
    monkeypatch.setattr(zoo, "RNG", np.random.default_rng(0))
    text = failure(op, candidate, framework=framework)
    assert says in text
    line = text.split("To paste into a test:")[1].split("\n")[1].strip()
    with (
        np.errstate(all="ignore"),
        pytest.raises(ValueError if "raised" in says else AssertionError),
    ):
        exec(line, {"np": np, "xops": xops, name: candidate})
    if framework == "numpy" and line.startswith("np.testing"):
        exec(line, {"np": np, "xops": xops, name: getattr(xops.reference, op)})


@pytest.mark.parametrize(
    ("name", "smallest"),
    [
        (
            "marks_lose_empty_tokens",
            ["durations = [[0, 0, 1]]", "expected = [[[3.0]]]", "got = [[[2.0]]]"],
        ),
        ("caps_a_token_at_1000_frames", ["encodings = [[[1.0]]]", "durations = [[1001]]"]),
        ("divides_by_zero", ["frames = [[[1.0]]]", "durations = [[0]]"]),
        ("clamps_a_start_to_zero", ["expected = []", "starts = [-2]", "strides = [-1]"]),
        ("penalises_padding", ["generated = [[-1]]", "float32, shape (1, 1)"]),
    ],
)
def test_a_failure_shrinks(name, smallest):
    text = failure(*zoo.FAULTS[name][:2])
    assert all(part in text for part in smallest), text


def test_a_failure_says_how_to_repeat_it():
    text = failure("expand", zoo.returns_float32, seed=3)
    line = text.split("To repeat it:")[1].split("\n")[1].strip()
    assert "trials=1" in line
    with pytest.raises(AssertionError) as again:
        exec(line, {"xops": xops, "returns_float32": zoo.returns_float32})
    assert str(again.value).split("\n\n")[1] == text.split("\n\n")[1]


@pytest.mark.needs("torch", "transformers")
def test_each_kind_of_failure_is_reported_and_can_be_skipped():
    from transformers.models.fastspeech2_conformer.modeling_fastspeech2_conformer import (
        length_regulator,
    )

    def capped(x, d):
        return length_regulator(x, d.clamp(max=75))

    known = ["float16", "bfloat16", "all-zero"]
    crosscheck("expand", length_regulator, framework="torch", trials=20, skip=known)
    reports = dict(
        part.split(None, 2)[1:]
        for part in failure("expand", capped, framework="torch", trials=10).split("\n\n")[1:]
    )
    assert set(reports) == {*known, "long-tokens"}
    assert "durations = [[76]]" in reports["long-tokens"]
    assert "fail: long-tokens." in failure(
        "expand", capped, framework="torch", trials=5, skip=known
    )


def test_a_pair_of_kinds_can_be_skipped_alone():
    text = failure("expand", zoo.boundaries_in_the_datas_dtype)
    pairs = text.split("fail: ")[1].split(".")[0].split(", ")
    assert all(pair.startswith("float16+long-") for pair in pairs)
    crosscheck("expand", zoo.boundaries_in_the_datas_dtype, skip=pairs)
    failure("expand", zoo.returns_float32, skip=pairs)


@pytest.mark.needs("torch")
def test_a_modules_class_that_returns_its_lengths():
    class Regulator(zoo.torch().nn.Module):
        def forward(self, x, d):
            return zoo.repeat_interleave(x, d), d.sum(1)

    class Miscounting(Regulator):
        def forward(self, x, d):
            return zoo.repeat_interleave(x, d), d.clamp(min=1).sum(1)

    crosscheck("expand", Regulator, framework="torch", trials=20)
    text = failure("expand", Miscounting, framework="torch", trials=20)
    assert "Wrong values in the lengths" in text
    with pytest.raises(AssertionError):
        exec(text.splitlines()[-1].strip(), {"np": np, "xops": xops, "Miscounting": Miscounting})


def test_a_rare_draw_without_a_seed_is_repeated_with_many_trials(monkeypatch):
    monkeypatch.setattr(_crosscheck, "_SHRINK_SECONDS", 0)
    monkeypatch.setattr(_crosscheck, "_MOST_FAILURES", 1)
    monkeypatch.setattr(zoo, "RNG", np.random.default_rng(0))
    assert "trials=100" in failure("categorical", zoo.gives_masked_classes_a_little)


@pytest.mark.parametrize(("op", "candidate", "name"), [needs(r[2], *r) for r in zoo.RIGHT])
def test_right_candidates_pass(op, candidate, name, monkeypatch):
    monkeypatch.setattr(zoo, "RNG", np.random.default_rng(0))
    crosscheck(op, candidate, framework=name, trials=40)


@pytest.mark.parametrize("op", peers.PEERS)
def test_each_frameworks_own_operators_pass(op, framework):
    fn = peers.peer(op, framework)
    if fn is None:
        assert op == "as_strided"
        return
    # JAX compiles each of its operators for each shape.
    trials, skip = 2 if framework == "jax" else 20, peers.known_differences(op, framework)
    crosscheck(op, fn, framework=framework, trials=trials, skip=skip)


@pytest.mark.parametrize("op", OPS)
def test_the_reference_passes_with_every_option(op):
    crosscheck(
        op, peers.own(xops.reference, op), trials=1 if op == "verify_draft" else 3, seed=10_000
    )


def test_false_alarms_are_no_commoner_than_the_p_value_says():
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        p, evidence = rng.dirichlet(np.full(rng.choice([2, 5, 200]), 0.3)), Evidence()
        draws = rng.choice(len(p), rng.choice([10, 3000]), p=p)
        evidence.fit(draws, Distribution(np.log(p)), "row 0")
        found.append(evidence.p_value)
    assert 0 < np.mean(np.less(found, 0.5)) < 0.5
    assert np.mean(np.less(found, 0.05)) < 0.05


def test_a_candidate_gets_only_the_options_that_it_names():
    seen = []

    def regulate(x, d, max_len, pad_value=7, axis=None, speed=1, **others):
        seen.append((max_len is None, pad_value, axis, speed, *others))
        return xops.reference.expand(x, d, max_len=max_len, pad_value=pad_value, axis=axis)

    crosscheck("expand", regulate, trials=24)
    assert {(is_open, speed, *others) for is_open, _, _, speed, *others in seen} == {(False, 1)}
    assert {-1.5, 7} <= {call[1] for call in seen} and {None, 1, -1} <= {call[2] for call in seen}


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        (None, {"float32", "float16"}),
        ("float64", {"float64"}),
        ([jax.numpy.bfloat16, np.float32], {"bfloat16", "float32"}),
    ],
)
def test_dtypes(given, seen):
    found = set()
    crosscheck("select", lambda x, dim, i: found.add(x.dtype.name) or x.take(i, dim), dtypes=given)
    assert found == seen


@pytest.mark.needs("torch")
def test_a_module_that_writes_to_its_input_and_a_built_in_pass():
    torch = zoo.torch()

    class Scale(torch.nn.Module):
        def forward(self, logits, temperature):
            return logits.float().div_(temperature)

    with torch.no_grad():
        crosscheck(
            "filter_logits", Scale(), framework="torch", trials=9, skip=["greedy", "per-row"]
        )
    crosscheck("select", torch.select, framework="torch", dtypes=torch.bfloat16)
    text = failure("select", lambda *args: torch.select(*args).numpy(), framework="torch")
    assert "a numpy ndarray; expected a torch tensor" in text


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"op": "repeat"}, ValueError, "expected the name of an op"),
        ({"op": xops.expand}, ValueError, "expected the name of an op"),
        ({"candidate": 3}, TypeError, "expected a function"),
        ({"candidate": lambda x: x}, TypeError, r"candidate\(encodings, durations\)"),
        ({"candidate": lambda x, d, alpha: x}, TypeError, "alpha"),
        ({"framework": "mxnet"}, ValueError, "framework is 'mxnet'"),
        ({"device": "cuda:99"}, ValueError, "device is 'cuda:99'"),
        ({"dtypes": ["int32"]}, ValueError, "dtypes is"),
        ({"dtypes": []}, ValueError, "dtypes is"),
        ({"dtypes": "float64", "framework": "jax"}, ValueError, "jax_enable_x64"),
        ({"skip": ["long"]}, ValueError, "skip has 'long'; expected some of plain"),
        ({"candidate": range}, TypeError, "a class that takes arguments"),
        ({"trials": 0}, ValueError, "trials is 0"),
        ({"seed": 0.5}, TypeError, "seed is 0.5"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        crosscheck(**{"op": "expand", "candidate": zoo.repeat_and_pad, **changes})


def test_it_loads_on_first_use_and_needs_no_framework():
    run_code("""
        import sys, xops
        assert "xops.testing" not in sys.modules
        xops.testing.crosscheck("select", lambda x, dim, i: x.take(i, dim), trials=3)
        assert not {"torch", "paddle", "tensorflow", "pytest", "hypothesis", "rich"} & set(sys.modules)
    """)
