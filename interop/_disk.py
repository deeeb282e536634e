"""Compiled programs on disk, so that a later process neither traces nor compiles them.

An entry is tied to xops's source, JAX's version and settings, and the kind of CPU or GPU.
Whatever goes wrong here costs a compile, and nothing else.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import pickle
import platform
import sys
import tempfile
import types
from pathlib import Path

import jax
import jaxlib.version
import numpy as np
import platformdirs
from jax.experimental import serialize_executable

MOST_BYTES = 1 << 30

_DIGEST_BYTES = 32
_COMPILE_SETTINGS = ("optimization", "effort", "precision")

_sources: dict[str, str] = {}
"""A digest for each package whose kernels may be stored."""


def include_package(name: str) -> None:
    """Call this as the package is imported. Later, its files may differ from the running code."""
    with contextlib.suppress(OSError):
        paths = sorted(Path(sys.modules[name].__path__[0]).rglob("*.py"))
        if paths:
            _sources[name] = hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


include_package(__name__.partition(".")[0])


def _folder() -> Path | None:
    """None if the cache is off, or if others can write to it: an entry is code that gets run."""
    setting = os.environ.get("XOPS_CACHE_DIR")
    if setting == "":
        return None
    try:
        folder = Path(setting or platformdirs.user_cache_dir("xops")).expanduser() / "programs"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # The user may have no home.
        return None
    is_private = not hasattr(os, "getuid") or (
        status.st_uid == os.getuid() and not status.st_mode & 0o022
    )
    return folder if is_private else None


@functools.cache
def _processor() -> str:
    """A program for the CPU uses all the instructions that this one has."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.processor() + platform.node()


def _environment() -> str:
    """All that a program depends on, apart from its key."""
    versions = (jax.__version__, jaxlib.version.__version__, sys.version_info[:2])
    settings = [
        (name, value)
        for name, value in sorted(jax.config.values.items())
        if any(part in name for part in _COMPILE_SETTINGS)
    ]
    flags = os.environ.get("XLA_FLAGS")
    return repr(
        (sorted(_sources.items()), versions, settings, flags, platform.machine(), _processor())
    )


def _described(value: object) -> object:
    """A program's key as plain values. A `TypeError` if it holds code from outside `_sources`."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, jax.Device):
        return value.device_kind, value.local_hardware_id, value.client.platform_version
    code = value if isinstance(value, types.FunctionType) else type(value)
    name = f"{code.__module__}.{code.__qualname__}"
    if code is not tuple and (name.partition(".")[0] not in _sources or "<" in name):
        raise TypeError(name)
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, tuple):
        return name, *map(_described, value)
    if code is not value:
        raise TypeError(name)
    return name


def path_for(key: tuple[object, ...]) -> Path | None:
    """Where the program of `key` is kept, if it can be."""
    folder = _folder()
    if folder is None:
        return None
    try:
        text = repr((_described(key), _environment()))
    except TypeError:
        return None
    return folder / f"{hashlib.sha256(text.encode()).hexdigest()}.xla"


def load(path: Path, device: jax.Device) -> tuple[jax.stages.Compiled, int] | None:
    """An executable and its footprint in memory."""
    try:
        data = path.read_bytes()
        digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if digest != hashlib.sha256(path.name.encode() + body).digest():
            return None
        (serialised, inputs, outputs), footprint = pickle.loads(body)
        executable = serialize_executable.deserialize_and_load(
            serialised, inputs, outputs, device.client, [device]
        )
    except Exception:  # XLA has many ways to refuse an executable.
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return executable, footprint


def store(path: Path, executable: jax.stages.Compiled, footprint: int) -> None:
    # The disk may be full, and JAX cannot serialise every executable.
    with contextlib.suppress(Exception):
        body = pickle.dumps((serialize_executable.serialize(executable), footprint))
        handle, draft = tempfile.mkstemp(".xla", dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(path.name.encode() + body).digest() + body)
            # Other processes see all of an entry, or none.
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _prune(path.parent)


def _prune(folder: Path) -> None:
    """Deletes the entries that were used longest ago."""
    entries = []
    for path in folder.glob("*.xla"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
