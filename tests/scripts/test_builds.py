"""`run.py` picks builds from the NVIDIA driver's report."""

import os
import subprocess
import sys

import pytest
import run
from harness import ROOT, builds

H100 = "580.65.06, 9.0, NVIDIA H100 80GB HBM3\n"


@pytest.mark.parametrize(
    ("report", "cuda", "words"),
    [
        (H100, 13, "H100 80GB HBM3 with driver 580.65.06; Paddle and TensorFlow stay on the CPU"),
        (H100 * 8, 13, "CUDA 13"),
        ("575.57.08, 9.0, NVIDIA H100\r\n", 12, "CUDA 12"),
        ("525.60.13, 8.0, NVIDIA A100-SXM4-40GB", 12, "A100"),
        ("590.44, 12.0, NVIDIA GeForce RTX 5090\n590.44, 7.0, Tesla V100", 12, "V100"),
        ("520.61.05, 8.0, NVIDIA A100", None, "need driver 525"),
        ("580.65.06, 6.1, Tesla P40", None, "compute capability 7.0"),
        ("Failed to initialize NVML: Driver/library version mismatch\n", None, "version mismatch"),
        ("No devices were found\n", None, "No devices"),
        ("", None, "no NVIDIA driver"),
    ],
)
def test_the_choice(report, cuda, words):
    chosen = builds.choose(report, system="linux")
    assert chosen.cuda == cuda
    assert words in chosen.summary()
    assert "\n" not in chosen.summary()


def test_only_linux_has_cuda_builds():
    assert builds.choose(H100, system="win32").cuda is None


@pytest.mark.parametrize(
    ("options", "home", "packages", "passed"),
    [
        (
            ["bench", "--op=expand"],
            ".venv-cuda13",
            ["[test,cuda13]", "torch==2.11.0"],
            "--op=expand",
        ),
        (["bench", "--device", "CPU"], ".venv", ["[test]", "torch==2.13.0"], "CPU"),
        (["test", "-q", "--device=cpu"], ".venv", ["[dev]", "torch==2.13.0"], "-q"),
    ],
)
def test_what_is_installed_and_run(monkeypatch, tmp_path, capsys, options, home, packages, passed):
    smi, installed, commands = tmp_path / "nvidia-smi", [], []
    smi.write_text(f"#!/bin/sh\necho '{H100}'")
    smi.chmod(0o755)
    (tmp_path / "pyproject.toml").write_bytes((ROOT / "pyproject.toml").read_bytes())
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "")
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.setattr(run, "set_up", lambda *args: installed.append(args))
    monkeypatch.setattr(subprocess, "call", lambda command, **_: commands.append(command))
    run.main(*options)
    assert installed[0][0].name == home
    assert all(package in str(installed[0][1:]) for package in [*packages, "paddlepaddle'"])
    assert (commands[0][0].parents[1].name, commands[0][-1]) == (home, passed)
    assert len(capsys.readouterr().out.splitlines()) == 1


def test_it_needs_only_the_standard_library():
    done = subprocess.run([sys.executable, "-S", ROOT / "scripts/run.py"], capture_output=True)
    assert b"expected test, test_reader, bench" in done.stderr
