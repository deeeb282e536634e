"""Loads the function that `--candidate` names, and finds out whose tensors it takes."""

import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from harness import cli, native
from xops.testing import _crosscheck
from xops.testing._candidate import Candidate, instance_of, read_signature

HELP = "Your own function: FILE.py:FUNCTION or module:function."
# Enough for one of them to be tame.
_PROBES = 4


class Loaded(NamedTuple):
    name: str
    fn: Callable[..., Any]
    op: str


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        cli.fail(f"--candidate names the file {source}, which does not exist.")
    # As when the file is run, it may import its neighbours.
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def load(text: str, op: str) -> Loaded:
    """Fails with one line, unless `text` names a function that can stand in for `op`."""
    source, _, name = text.rpartition(":")
    if not (source and name):
        cli.fail(f"--candidate is {text!r}; expected FILE.py:FUNCTION or module:function.")
    try:
        module = _import(source)
    except Exception as error:
        reason = " ".join(str(error).split())
        cli.fail(f"--candidate: importing {source} raised {type(error).__name__}: {reason}")
    try:
        fn = operator.attrgetter(name)(module)
    except AttributeError:
        cli.fail(f"--candidate: {source} has no {name}.{cli.hint(name, vars(module))}")
    try:
        fn = instance_of(fn)
        read_signature(op, fn)
    except TypeError as error:
        cli.fail(f"--candidate={text} does not fit {op}: {error}")
    return Loaded(name, fn, op)


def takes(loaded: Loaded, framework: str, device: str) -> bool:
    """Whether it answers this framework's tensors with one, right or wrong."""
    if cli.absence(framework, device):
        return False
    native.load(framework)
    candidate = Candidate(loaded.op, loaded.fn, framework, device)
    for seed in range(_PROBES):
        try:
            with np.errstate(all="ignore"):
                case, _ = next(_crosscheck.cases_for(candidate, [np.dtype("f4")], seed))
                result = candidate(case.arguments())
            return native.name_of(result[0] if isinstance(result, tuple) else result) == framework
        except Exception:
            continue
    return False


def framework_of(loaded: Loaded, device: str) -> str:
    """The first that it takes, trying those that its file imported before the others."""
    imported = [name for name in native.NAMES[2:] if name in sys.modules]
    order = [n for n in dict.fromkeys([*imported, *native.NAMES]) if native.is_installed(n)]
    fitting = (name for name in order if takes(loaded, name, device))
    # If it always raises, the cross-check will show what.
    return next(fitting, order[0])
