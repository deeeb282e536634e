"""Large result buffers, which the next result is written into once their holders have let go.

A fresh buffer costs a page fault every 4 KiB, which for a large result is ten times the work.

Nothing runs when a result is dropped, since Python would swallow a Ctrl-C that came just then. So
the limits count the buffers in use too, and a buffer beyond them is simply freed with its result.
"""

import functools
import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from interop._limits import host_memory

MOST_BUFFERS = 64


class Lease:
    """Owns a buffer for as long as any view of it lives, in any framework."""

    __slots__ = ("__weakref__", "buffer")
    buffer: Any


class _Entry(NamedTuple):
    kind: Hashable
    buffer: Any
    nbytes: int
    lease: Any
    """A weak reference, which is dead while the buffer is idle."""


_entries: list[_Entry] = []
_lock = threading.RLock()


@functools.cache
def most_bytes() -> int:
    return min(2 << 30, host_memory() // 16)


def lend(kind: Hashable, buffer: Any, nbytes: int) -> Lease:
    lease = Lease()
    lease.buffer = buffer
    if nbytes <= most_bytes():
        with _lock:
            _entries.append(_Entry(kind, buffer, nbytes, weakref.ref(lease)))
            while len(_entries) > MOST_BUFFERS or sum([e.nbytes for e in _entries]) > most_bytes():
                del _entries[0]
    return lease


def take(kind: Hashable) -> Any:
    """The idle buffer of this kind that was lent last, and so is likeliest to be in cache."""
    with _lock:
        for i in reversed(range(len(_entries))):
            if _entries[i].lease() is None and _entries[i].kind == kind:
                return _entries.pop(i).buffer
    return None


def idle_bytes() -> int:
    return sum(entry.nbytes for entry in list(_entries) if entry.lease() is None)


def clear() -> None:
    with _lock:
        _entries.clear()
