"""Flags that the scripts share, and one-line errors."""

import difflib
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from absl import app, flags, logging

from harness import native

JSON_VERSION = 1
FLOATS = ("float32", "float16", "bfloat16", "float64")


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def hint(word: str, options: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(options), 1)
    return f" Did you mean {close[0]}?" if close else ""


def choose(flag: str, value: str, options: Iterable[str]) -> str:
    options, spelt = list(options), value.strip().lower().replace("-", "_")
    if spelt not in options:
        fail(f"--{flag} is {value!r}; expected one of {', '.join(options)}.{hint(spelt, options)}")
    return spelt


def read_frameworks(names: Sequence[str]) -> list[str]:
    if not names:
        fail(f"--frameworks is empty; expected some of {', '.join(native.NAMES)}.")
    return list(dict.fromkeys(choose("frameworks", name, native.NAMES) for name in names))


def read_device(value: str) -> str:
    device = choose("device", value, ("auto", "cpu", "gpu"))
    if device == "cpu":
        return device
    if native.reaches("jax", "gpu"):
        return "gpu"
    if device == "gpu":
        fail("--device=gpu, but JAX sees no GPU. Install '.[cuda12]' or '.[cuda13]', or use cpu.")
    return "cpu"


def check_output(flag: str, path: str | None) -> None:
    """Fails now, and not after the run."""
    if path is not None and (Path(path).is_dir() or not Path(path).resolve().parent.is_dir()):
        fail(f"--{flag} is {path!r}; expected a file in a folder that exists.")


def absence(name: str, device: str) -> str | None:
    """Why a framework cannot take part, if it cannot."""
    if not native.is_installed(name):
        return "not installed"
    return None if native.reaches(name, device) else "cannot reach the GPU"


def write_json(path: str | Path, content: dict[str, Any]) -> None:
    Path(path).write_text(json.dumps({"version": JSON_VERSION, **content}, indent=1) + "\n")


def run(main: Callable[[], int]) -> None:
    def parse(argv: list[str]) -> list[str]:
        try:
            rest = flags.FLAGS(argv)
        except flags.Error as error:
            fail(str(error).splitlines()[0])
        if rest[1:]:
            fail(f"{rest[1]!r} is no flag; see --help.")
        return rest

    def quietly(_: list[str]) -> int:
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)
        return main()

    app.run(quietly, flags_parser=parse)
