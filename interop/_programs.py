"""One cache for all compiled programs, bounded by what they cost the process.

A CPU program takes three memory maps for each of its kernels, and a sampler has a hundred kernels.
Linux allows a process 65,530 maps by default, and past that XLA's loader crashes it.
"""

import dataclasses
import functools
import gc
import sys
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

from interop._limits import host_memory
from interop._runtime import refuse_if_forked

F = TypeVar("F", bound=Callable[..., Any])

MOST_PROGRAMS = 2048
# For a jitted function, whose programs JAX keeps to itself.
_UNKNOWN_BYTES = 4 << 20


@dataclasses.dataclass(slots=True)
class _Entry:
    program: Any
    nbytes: int
    last_used: int
    """`_compiles` at the time: a clock that a hit reads, and need not advance."""


_entries: dict[Hashable, _Entry] = {}
_lock = threading.RLock()
_compiles = 0
_maps_when_empty = 0


@functools.cache
def most_bytes() -> int:
    return min(2 << 30, host_memory() // 8)


@functools.cache
def most_maps() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())


def maps_in_use() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def _is_short_of_maps() -> bool:
    """Whether half of the maps that were free before the first program are gone."""
    global _maps_when_empty
    if sys.platform != "linux":
        return False
    used = maps_in_use()
    _maps_when_empty = min(_maps_when_empty, used) if _entries else used
    return bool(_entries) and 2 * used > _maps_when_empty + most_maps()


def make_room() -> None:
    """Drops the programs that were used longest ago, a quarter at a time."""
    with _lock:
        while _is_short_of_maps() or len(_entries) >= MOST_PROGRAMS or held_bytes() > most_bytes():
            oldest = sorted(_entries, key=lambda key: _entries[key].last_used)
            del oldest[len(oldest) // 4 + 1 :]
            while oldest:
                del _entries[oldest.pop()]
            # Compiled programs sit in reference cycles.
            gc.collect()


def find(make: Callable[..., Any], key: tuple[Hashable, ...]) -> Any:
    """The program of `make(*key)`, or None if it has not been compiled."""
    entry = _entries.get((make, key))
    if entry is None:
        return None
    entry.last_used = _compiles
    return entry.program


def add(make: Callable[..., Any], key: tuple[Hashable, ...]) -> Any:
    global _compiles
    refuse_if_forked()
    make_room()
    program = make(*key)
    with _lock:
        _compiles += 1
        size = getattr(program, "footprint", _UNKNOWN_BYTES)
        _entries[make, key] = _Entry(program, size, _compiles)
    return program


def cached(make: F) -> F:
    """Remembers the programs that `make` compiles."""
    return cast(F, lambda *key: find(make, key) or add(make, key))


def held() -> list[Any]:
    with _lock:
        return [entry.program for entry in _entries.values()]


def held_bytes() -> int:
    with _lock:
        return sum(entry.nbytes for entry in _entries.values())


def clear() -> None:
    with _lock:
        _entries.clear()
