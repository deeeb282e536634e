"""Tests, cross-checks and times xops on a GPU, and writes report.json and report.png.

It installs nothing and needs no network. `--device=cpu` rehearses it at small sizes.

python scripts/gpu_report.py --out=report
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import harness
import jax
import jax.numpy as jnp
from absl import flags
from benchmarks import race, report, suite
from benchmarks.cases import Case, Entry, Settings
from harness import cli, machine, native
from rich.console import Console

DEVICE = flags.DEFINE_string("device", "gpu", "gpu, or cpu for a rehearsal.")
OUT = flags.DEFINE_string("out", "report", "The folder to write to.")
FRAMEWORKS = flags.DEFINE_list("frameworks", ["jax", "torch"], "The frameworks to run.")
TEST_SECONDS = flags.DEFINE_integer("test_seconds", 900, "The tests' time limit.", lower_bound=1)

# Sizes far above any cache, or () for the op's own cases; and their stand-ins in a rehearsal.
_JOBS: list[tuple[str, tuple[int, ...], tuple[int, ...] | None]] = [
    ("expand", (), (2, 8, 16)),
    ("strided_slice", (1024, 512, 1024), (4, 6, 8)),
    ("select", (512, 8, 65536), None),
    ("pool_by_duration", (64, 192, 1024), None),
    ("categorical", (128, 131072), (2, 64)),
    ("interop", (1 << 24,), (64,)),
    ("matmul", (2048, 2048), (64, 64)),
]


def _step(*command: Any, limit: int) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [sys.executable, *map(str, command)],
            cwd=harness.ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=limit,
        )
        passed, output = done.returncode == 0, done.stdout[-8000:]
    except subprocess.TimeoutExpired:
        passed, output = False, f"stopped after {limit} s"
    print(output)
    return {"passed": passed, "output": output}


def copy_bandwidth(device: str, nbytes: int) -> float:
    """GB/s of a copy on the device, counting the bytes read and those written."""
    x, copy = jnp.ones(nbytes // 4, jnp.float32, device=jax.devices(device)[0]), jax.jit(jnp.copy)
    case = Case("copy", lambda _: [Entry("copy", lambda: copy(x), "floor")], bool, 2 * nbytes)
    return race.race(case, Settings(device, ["jax"]), 0.3)[0][0].gigabytes_per_second or 0


def main() -> int:
    frameworks = cli.read_frameworks(FRAMEWORKS.value)
    device, out = cli.read_device(DEVICE.value), Path(OUT.value).resolve()
    out.mkdir(parents=True, exist_ok=True)
    on_gpu, present = device == "gpu", ",".join(filter(native.is_installed, frameworks))

    selection = ["-m", "gpu", f"--frameworks={present}"]
    selection += (
        ["-n", "auto", "--maxprocesses=8"] if on_gpu else ["--rehearse-gpu", "-k", "inf_stays"]
    )
    if all(map(native.is_installed, ("pytest", "xdist", "hypothesis"))):
        tests = _step("-m", "pytest", "-q", *selection, limit=TEST_SECONDS.value)
    else:
        tests = {"passed": False, "output": "not run: the test extra's packages are missing"}
    table = out / "crosscheck.json"
    table.unlink(missing_ok=True)
    options = [f"--device={device}", f"--frameworks={present}", f"--json={table}"]
    options += ["--trials=2"] if on_gpu else ["--trials=1", "--op=expand"]
    crosscheck = _step("scripts/crosscheck.py", *options, limit=120)
    crosscheck["rows"] = json.loads(table.read_text())["rows"] if table.exists() else []

    console, ran_on = Console(), machine.describe(device, frameworks)
    report.print_machine(console, ran_on)
    bandwidth = copy_bandwidth(device, 1 << 30 if on_gpu else 1 << 24)
    console.print(f"Copy bandwidth: {bandwidth:,.0f} GB/s, read and written")
    shapes = [(op, large if on_gpu else small) for op, large, small in _JOBS]
    jobs = [(op, Settings(device, frameworks, s or None)) for op, s in shapes if s is not None]
    cases = suite.run(jobs, 0.1 if on_gpu else 0, console)
    report.print_targets(console, cases)

    checks = {"tests": tests, "crosscheck": crosscheck}
    content = {"machine": ran_on, **checks, "copy_gigabytes_per_second": bandwidth, "cases": cases}
    cli.write_json(out / "report.json", content)
    report.plot(cases, ran_on, out / "report.png")
    failed = [name for name, check in checks.items() if not check["passed"]]
    failed += [] if suite.all_were_right(cases) else ["the benchmark's answers"]
    print(f"Failed: {', '.join(failed)}." if failed else "All checks passed.", f"See {out}.")
    return int(bool(failed))


if __name__ == "__main__":
    cli.run(main)
