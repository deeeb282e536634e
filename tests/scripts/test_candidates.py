"""`--candidate`, in both scripts."""

import json
import shlex

import pytest
from benchmarks import answers, candidate, race, suite
from benchmarks.cases import Settings
from crosschecks import peers
from harness import candidates
from support import run, slow

import xops

pytestmark = pytest.mark.script

SOURCE = """
import numpy as np
from neighbour import PADDING

def regulate(x, d):
    frames = np.full((len(x), d.sum(1).max(), x.shape[2]), PADDING, x.dtype)
    for row, tokens, counts in zip(frames, x, d):
        row[: counts.sum()] = tokens.repeat(counts, 0)
    return frames

def capped(x, d):
    return regulate(x, d.clip(max=100))

def doubled(x, d):
    return 2 * regulate(x, d)

def lonely(x):
    return x
"""
QUICK = ("--op=expand", "--device=cpu")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "neighbour.py").write_text("PADDING = 0")
    (tmp_path / "broken.py").write_text("import no_such_package")
    (tmp_path / "my model.py").write_text(SOURCE)
    return tmp_path / "my model.py"


def test_the_crosscheck_passes_a_right_function_and_repeats_a_mismatch(file):
    run("scripts/crosscheck.py", *QUICK, f"--candidate={file}:regulate")
    printed = run("scripts/crosscheck.py", *QUICK, f"--candidate={file}:capped", status=1)
    assert "durations = [[101]]" in printed
    command = printed.split("Mismatch through capped: ")[1].splitlines()[0]
    assert "durations = [[101]]" in run(*shlex.split(command)[1:], status=1)


@pytest.mark.parametrize(
    ("name", "status", "note"),
    [("regulate", 0, None), slow("capped", 1, None), ("doubled", 1, race.WRONG)],
)
def test_the_benchmark_checks_a_function_and_then_races_it(file, name, status, note):
    options = [f"--candidate={file}:{name}", "--shape=2x5x8", "--seconds=0", f"--json={file}.json"]
    printed = run("scripts/bench.py", *QUICK, *options, status=status)
    assert ("differs from xops.reference.expand" in printed) == bool(status)
    # Other tests run meanwhile, so there may be no verdict.
    assert (f"{name} is " in printed) == (note is None) or answers.BUSY in printed
    rows = json.loads(file.with_suffix(".py.json").read_text())["cases"][0]["rows"]
    (row,) = (row for row in rows if row["name"] == name)
    assert (row["framework"], row["note"], row["median"] is None) == ("numpy", note, bool(note))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{file}", "expected FILE.py:FUNCTION"),
        ("nowhere.py:regulate", "does not exist"),
        ("no_such_module:regulate", "No module named"),
        ("{file.parent}/broken.py:regulate", "no_such_package"),
        ("{file}:regulator", "Did you mean regulate?"),
        ("{file}:lonely", "candidate(encodings, durations)"),
        ("{file}:PADDING", "expected a function"),
    ],
)
def test_a_bad_candidate_gets_one_line(file, text, words, capsys, monkeypatch):
    monkeypatch.syspath_prepend(file.parent)
    with pytest.raises(SystemExit, match="2"):
        candidates.load(text.format(file=file), "expand")
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize("script", ["bench", "crosscheck"])
def test_a_candidate_stands_in_for_one_op(file, script):
    options = ["--op=all", f"--candidate={file}:regulate"]
    (line,) = run(f"scripts/{script}.py", *options, status=2).splitlines()
    assert "one op" in line


def notes(family, shape, fn):
    loaded = candidates.Loaded("mine", fn, suite.FAMILIES[family].op or family)
    settings = Settings("cpu", ["numpy"], shape)
    found = []
    for case in candidate.with_candidate(suite.FAMILIES[family].cases(settings), loaded, ["numpy"]):
        entries = [entry for entry in case.entries("numpy") if entry.role == "candidate"]
        found += [race._admit(case, entry, "numpy", "cpu").row.note for entry in entries]
    return found


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *((op, (2, 9, 8)) for op in ("expand", "scale_durations", "alignment", "pool_by_duration")),
        *((op, (2, 9, 8)) for op in ("gaussian_expand", "monotonic_durations")),
        *((op, (2, 9, 8)) for op in ("strided_slice", "select")),
        *((op, (4, 64)) for op in ("categorical", "adjust_logits", "next_token", "verify_draft")),
    ],
)
def test_the_reference_can_race_in_every_ops_place(family, shape):
    assert set(notes(family, shape, peers.own(xops.reference, family))) == {None}


def test_a_function_that_does_another_job_is_labelled_and_not_timed():
    assert notes("select", (4, 9), lambda x, dim, i: x[:, i]) == ["failed: it returns a view", None]
    found = notes("categorical", (4, 64), lambda x, n: xops.reference.categorical(logits=x, seed=0))
    assert found == [None, "failed: it takes no top_k", "failed: it takes no top_p"]
