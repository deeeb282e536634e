import json
import shlex

import numpy as np
import pytest
from benchmarks import answers, race
from benchmarks.cases import Case, Entry, Settings, equals
from harness import native
from support import run, run_code, slow

script = pytest.mark.script


@script
@pytest.mark.parametrize("setting", [slow(""), "device"])
def test_the_benchmark_writes_its_table_json_and_plot(tmp_path, setting):
    frameworks = ["numpy", "jax"]
    files = [f"--json={tmp_path}/run.json", f"--plot={tmp_path}/run.png"]
    options = [
        "--shape=2,5,8",
        "--seconds=0",
        "--device=cpu",
        f"--frameworks={','.join(frameworks)}",
    ]
    printed = run("scripts/bench.py", "--op=expand", *options, *files, XOPS_PATH=setting)
    assert "loop + matmul" in printed
    assert "The fastest way" in printed or answers.BUSY in printed
    assert "Targets" not in printed
    assert ("XOPS_PATH=device" in printed.split("Python")[0]) == bool(setting)
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (stored["version"], stored["machine"]["path"]) == (1, setting or "cpu")
    rows = stored["cases"][0]["rows"]
    assert {row["framework"] for row in rows if row["role"] == "xops"} == set(frameworks)
    assert all(row["median"] > 0 for case in stored["cases"] for row in case["rows"])
    assert (tmp_path / "run.png").stat().st_size > 1000


@script
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        *((op, (2, 5, 8)) for op in ("expand_variants", "scale_durations", "alignment")),
        *(
            (op, (2, 5, 8))
            for op in ("pool_by_duration", "gaussian_expand", "strided_slice", "select")
        ),
        ("expand", (2, 5, 8)),
        ("monotonic_durations", (2, 9, 4)),
        *((op, (8, 256)) for op in ("categorical", "adjust_logits", "next_token", "verify_draft")),
        ("logprobs", (8, 256)),
        pytest.param("generate", (2, 2), marks=pytest.mark.needs("transformers")),
        ("server", (1, 64)),
        ("matmul", (8, 8)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_every_contestant_gives_the_right_answer(frameworks, op, shape):
    from benchmarks.suite import FAMILIES

    for case in FAMILIES[op].cases(Settings("cpu", frameworks, shape)):
        for name in frameworks:
            for entry in case.entries(name):
                assert entry.role == "floor" or case.is_right(native.values(entry.run())), (
                    entry.name
                )


@script
@pytest.mark.slow
def test_the_benchmark_races_another_commit(tmp_path):
    options = ["--op=select", "--shape=4,9", "--seconds=0", "--frameworks=numpy", "--device=cpu"]
    run("scripts/bench.py", *options, "--against=67e9328", f"--json={tmp_path}/run.json")
    for case in json.loads((tmp_path / "run.json").read_text())["cases"]:
        assert [row["ratio"] > 0 for row in case["rows"] if row["name"] == "at 67e9328"] == [True]


def test_a_wrong_or_absent_contestant_is_labelled_and_not_timed():
    def entries(name):
        return [Entry("right", lambda: np.ones(2)), Entry("wrong", lambda: np.zeros(2))]

    case = Case("case", entries, equals(np.ones(2)))
    (right, wrong), _ = race.race(case, Settings("cpu", ["numpy"]), 0)
    assert right.median > 0
    assert (wrong.note, wrong.median) == ("wrong answer", None)
    (absent,), _ = race.race(case, Settings("gpu", ["numpy"]), 0)
    assert (absent.note, absent.median) == ("cannot reach the GPU", None)


@script
@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--op=strided-slise", "Did you mean strided_slice?"),
        ("--shape=8x50", "expected BxTxC"),
        slow("--against=no-such-commit", "expected a commit"),
        ("--device=gpu", "JAX sees no GPU"),
    ],
)
def test_a_bad_flag_gets_one_line(flag, words):
    (line,) = run("scripts/bench.py", flag, status=2, JAX_PLATFORMS="cpu").splitlines()
    assert words in line


@script
@pytest.mark.parametrize(("setting", "count"), [("device", 1), slow("", 5)])
def test_the_crosscheck_agrees_everywhere(tmp_path, frameworks, setting, count):
    frameworks = frameworks[:count]
    options = [f"--frameworks={','.join(frameworks)}", f"--json={tmp_path}/run.json"]
    # This seed's cases are small.
    options += ["--trials=1", "--seed=30000", "--device=cpu"]
    printed = run("scripts/crosscheck.py", *options, XOPS_PATH=setting)
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (
        ("XOPS_PATH=device" in printed) == (stored["machine"]["path"] == "device") == bool(setting)
    )
    rows = stored["rows"]
    assert sum(row["through"] == "xops" for row in rows) == 15 * len(frameworks)


@script
@pytest.mark.slow
def test_the_crosscheck_catches_a_wrong_kernel_and_its_command_reproduces_it():
    def planted(*arguments):
        code = f"""
            import runpy, sys
            from xops._durations import segment_sum
            right = segment_sum._repeat
            segment_sum._repeat = lambda *args: right(*args).at[1].set(0)
            sys.argv = {list(arguments)!r}
            runpy.run_path(sys.argv[0], run_name="__main__")
        """
        lines = run_code(code, status=1).splitlines()
        return [line.split(": ")[1] for line in lines if line.startswith("Mismatch through xops")]

    found = planted(
        "scripts/crosscheck.py", "--op=expand", "--frameworks=numpy", "--device=cpu", "--trials=3"
    )
    assert planted(*shlex.split(found[-1])[1:]) == found[-1:]


@script
@pytest.mark.needs("torch")
@pytest.mark.slow
def test_the_gpu_report_rehearses_on_the_cpu(tmp_path):
    assert "All checks passed" in run("scripts/gpu_report.py", "--device=cpu", f"--out={tmp_path}")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["machine"]["gpu"]) == (1, None)
    assert "1 passed" in report["tests"]["output"]
    assert report["copy_gigabytes_per_second"] > 0
    assert (tmp_path / "report.png").exists()


@script
@pytest.mark.slow
def test_the_short_soak():
    assert "0 wrong" in run("scripts/soak.py", "--short", "--frameworks=numpy,jax")


@script
@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param("fastspeech2", "identical", marks=pytest.mark.needs("torch", "transformers")),
        slow("duration_model", "same gradients", needs=["paddle"]),
        slow("decode", "Speculation gave generate's", needs=["torch", "transformers"]),
        slow("mix_up", "in 2.0% of draws", needs=["torch", "tensorflow"]),
    ],
)
def test_examples(name, words):
    assert words in run(f"scripts/examples/{name}.py")
