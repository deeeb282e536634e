"""Sets up .venv with all five frameworks, once, and runs the tests or a script in it.

It needs nothing but Python 3.11 or later.

python scripts/run.py test
python scripts/run.py bench --op=expand
"""

import hashlib
import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
CONSTRAINTS = ROOT / ".ci" / "constraints.txt"
SCRIPTS = ("bench", "crosscheck", "soak", "gpu_report")

_HAS_CPU_BUILD = platform.machine().lower() in ("x86_64", "amd64") and sys.platform != "darwin"
FRAMEWORKS = ["torch", "paddlepaddle", "tensorflow-cpu" if _HAS_CPU_BUILD else "tensorflow"]


def install(*packages: str) -> bool:
    options = ["--quiet", "--no-compile", "--disable-pip-version-check", "-c", str(CONSTRAINTS)]
    return subprocess.call([PYTHON, "-m", "pip", "install", *options, *packages]) == 0


def set_up(extra: str, needs_all: bool) -> None:
    wanted = hashlib.sha256(CONSTRAINTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes())
    stamps = [HOME / f"{name}-{wanted.hexdigest()[:12]}.done" for name in (extra, "dev")]
    if any(stamp.exists() for stamp in stamps):
        return
    print(f"Installing into {HOME}. The first time, this takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(HOME, with_pip=True)
    project = ("--editable", f"{ROOT}[{extra}]")
    if not install(*project, *FRAMEWORKS):
        if needs_all or not install(*project):
            sys.exit("error: the installation failed; BUILD_NOTES.md lists versions that work.")
        # A framework with no build for this machine becomes a labelled row.
        for name in FRAMEWORKS:
            install(name)
    stamps[0].touch()


def main(command: str = "", *options: str) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: xops needs Python 3.11 or later.")
    # Packages are installed uncompiled, so that only what is imported gets compiled, and that once.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if command == "test":
        set_up("dev", needs_all=True)
        return subprocess.call(
            [PYTHON, "-m", "pytest", "-n", "auto", "--maxprocesses=4", *options], cwd=ROOT
        )
    if command not in SCRIPTS:
        sys.exit(f"error: expected test, {', '.join(SCRIPTS)}, and then that command's own flags.")
    set_up("test", needs_all=False)
    return subprocess.call([PYTHON, ROOT / "scripts" / f"{command}.py", *options])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
