"""Sets up an environment with all five frameworks, once, and runs the tests or a script in it.

It needs nothing but Python 3.11 or later. Where it finds an NVIDIA driver, it installs CUDA builds
of JAX and torch, unless given --device=cpu.

python scripts/run.py test
python scripts/run.py bench --op=expand
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

from harness import ROOT, builds

CONSTRAINTS = ROOT / ".ci" / "constraints.txt"
COMMANDS = ("test", "test_reader", "bench", "crosscheck", "soak", "gpu_report", "gpu_compile")

# The budgets of gpu_compile are for this version.
COMPILER_JAX = "0.11.2"

# For the tests. Its requirements would bring Triton, which only its CUDA kernels import.
GRAMMAR = ["--no-deps", "xgrammar"]


def python_in(home: Path) -> Path:
    return home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(home: Path, *packages: str) -> bool:
    options = ["--quiet", "--no-compile", "--disable-pip-version-check", "-c", str(CONSTRAINTS)]
    return subprocess.call([python_in(home), "-m", "pip", "install", *options, *packages]) == 0


def stamp(home: Path, packages: Sequence[str]) -> Path:
    wanted = CONSTRAINTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    return home / f"{hashlib.sha256(wanted + ' '.join(packages).encode()).hexdigest()[:12]}.done"


def set_up(home: Path, needed: Sequence[str], optional: Sequence[str] = ()) -> None:
    done = stamp(home, [*needed, *optional])
    if done.exists():
        return
    print(f"Installing into {home}. The first time, this takes a few minutes.", flush=True)
    if not python_in(home).exists():
        venv.create(home, with_pip=True)
    if not install(home, *needed, *optional):
        if not optional or not install(home, *needed):
            sys.exit("error: the installation failed; BUILD_NOTES.md lists versions that work.")
        # A framework with no build for this machine becomes a labelled row.
        for name in optional:
            install(home, name)
    done.touch()


def set_up_frameworks(chosen: builds.Builds, for_tests: bool) -> Path:
    home = ROOT / (f".venv-cuda{chosen.cuda}" if chosen.cuda else ".venv")
    frameworks = builds.frameworks(chosen)

    def project(extra: str) -> list[str]:
        return ["--editable", f"{ROOT}[{extra}{f',cuda{chosen.cuda}' if chosen.cuda else ''}]"]

    if for_tests or stamp(home, [*project("dev"), *frameworks]).exists():
        set_up(home, [*project("dev"), *frameworks])
        set_up(home, GRAMMAR)
    else:
        set_up(home, project("test"), frameworks)
    return python_in(home)


def compile_for_gpu(command: str, options: Sequence[str]) -> int:
    """In an environment with the GPU compiler and ptxas, but without CUDA's libraries."""
    if sys.version_info < (3, 12):
        sys.exit(f"error: {command} needs Python 3.12 or later.")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--jax", default=COMPILER_JAX)
    known, others = parser.parse_known_args(options)
    if not re.fullmatch(r"newest|\d+(\.\d+)*", known.jax):
        sys.exit(f"error: --jax is {known.jax!r}; expected a version, or newest.")
    pin = "" if known.jax == "newest" else f"=={known.jax}"
    home = ROOT / f".venv-compiler-{known.jax}"
    packages = [f"jax{pin}", f"jax-cuda13-pjrt{pin}", "nvidia-cuda-nvcc==13.0.88"]
    packages += ["nvidia-nvvm==13.0.88", "cuda-bindings", "cramjam", "protobuf", "jaxtyping"]
    packages += ["absl-py", "platformdirs", "psutil", "rich", "tqdm"]
    set_up(home, [*packages, "pytest", "pytest-xdist", "hypothesis"])
    tools = [str(ptxas.parent) for ptxas in home.glob("lib/*/site-packages/nvidia/*/bin/ptxas")]
    os.environ.update(PATH=os.pathsep.join([*tools, os.environ["PATH"]]), JAX_PLATFORMS="cpu")
    if command == "test_reader":
        pytest = ["-m", "pytest", "--frameworks=numpy,jax", "-m", "compiler", "tests/compiler"]
        return subprocess.call([python_in(home), *pytest, *others], cwd=ROOT)
    return subprocess.call([python_in(home), ROOT / "scripts" / "gpu_compile.py", *others])


def main(command: str = "", *options: str) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: xops needs Python 3.11 or later.")
    if command not in COMMANDS:
        sys.exit(f"error: expected {', '.join(COMMANDS)}, and then that command's own flags.")
    # Packages are installed uncompiled, so that only what is imported gets compiled, and that once.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if command in ("gpu_compile", "test_reader"):
        return compile_for_gpu(command, options)

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", "-device", default="auto")
    known, others = parser.parse_known_args(options)
    chosen = builds.choose(builds.driver_report(), known.device.strip().lower() == "cpu")
    print(chosen.summary(), flush=True)
    python = set_up_frameworks(chosen, for_tests=command == "test")
    if command == "test":
        pytest = ["-m", "pytest", "-n", "auto", "--maxprocesses=4"]
        return subprocess.call([python, *pytest, *others], cwd=ROOT)
    given = others if command == "soak" else options
    return subprocess.call([python, ROOT / "scripts" / f"{command}.py", *given])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
