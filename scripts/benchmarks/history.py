"""Races the xops of another commit in this process, where both meet the same noise."""

import dataclasses
import functools
import importlib
import io
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from harness import ROOT, cli

from benchmarks.cases import Case, Entry, Settings, Target

_PACKAGES = re.compile(r"(?<![\w./])(xops|interop|benchmarks)\b(?![-=])")
_SLOWEST = 0.8


@functools.cache
def _folder() -> Any:
    return tempfile.TemporaryDirectory()


@functools.cache
def families(commit: str) -> Any:
    """That commit's benchmark cases, over its own packages, each with `_then` after its name."""
    packages = ("xops", "interop", "scripts/benchmarks")
    done = subprocess.run(["git", "archive", commit, *packages], cwd=ROOT, capture_output=True)
    if done.returncode:
        cli.fail(f"--against is {commit!r}; expected a commit of this repository.")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        for member in archive:
            if member.name.endswith(".py"):
                name = _PACKAGES.sub(r"\1_then", member.name.removeprefix("scripts/"))
                path = Path(_folder().name, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                source = archive.extractfile(member).read().decode()  # type: ignore[union-attr]
                path.write_text(_PACKAGES.sub(r"\1_then", source))
    sys.path.append(_folder().name)
    found = importlib.import_module("benchmarks_then.suite").FAMILIES
    return {name.removesuffix("_then"): family for name, family in found.items()}


def _joined(
    now: Callable[[str], Iterable[Entry]], then: Any, title: str, framework: str
) -> Iterator[Entry]:
    yield from now(framework)
    for entry in then(framework):
        if entry.role == "xops_then":
            yield Entry(title, entry.run, "context")


def with_commit(cases: Iterable[Case], commit: str, op: str, settings: Settings) -> Iterator[Case]:
    """`cases`, with a further row for each that the commit has too."""
    family, title = families(commit).get(op), f"at {commit}"
    old = {case.title: case for case in family.cases(settings)} if family else {}
    for case in cases:
        if case.title in old:
            entries = functools.partial(_joined, case.entries, old[case.title].entries, title)
            target = Target("an earlier xops", _SLOWEST, "torch", (title,), "context")
            case = dataclasses.replace(case, entries=entries, targets=[*case.targets, target])
        yield case
