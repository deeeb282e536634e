"""Result buffers that their holders have let go, kept for XLA to write the next result into.

A fresh buffer costs a page fault every 4 KiB, which for a large result is ten times the work.
"""

import functools
import itertools
import operator
from collections.abc import Hashable

import jax

from interop._runtime import host_memory

MOST_BUFFERS = 64

# Changed by single dict operations alone. A lock would not do: a lease can end in any thread at
# any time, also during a collection inside the locked code.
_idle: dict[int, tuple[Hashable, jax.Array, int]] = {}
_tickets = itertools.count()
_BYTES = operator.itemgetter(2)


@functools.cache
def most_bytes() -> int:
    return min(2 << 30, host_memory() // 16)


class Lease:
    """Owns a buffer for as long as any view of it lives, in any framework."""

    __slots__ = ("_entry", "_limit")

    def __init__(self, kind: Hashable, buffer: jax.Array, nbytes: int) -> None:
        self._entry = (kind, buffer, nbytes)
        self._limit = most_bytes()

    def __del__(self) -> None:
        # Module globals are None while the interpreter shuts down.
        if _idle is None or self._entry[2] > self._limit:
            return
        _idle[next(_tickets)] = self._entry
        while len(_idle) > MOST_BUFFERS or idle_bytes() > self._limit:
            _idle.pop(min(_idle.copy(), default=-1), None)


def take(kind: Hashable) -> jax.Array | None:
    """The idle buffer of this kind that was used last, and so is likeliest to be in cache."""
    for ticket in reversed(list(_idle)):
        entry = _idle.get(ticket)
        if entry and entry[0] == kind and _idle.pop(ticket, None):
            return entry[1]
    return None


def idle_bytes() -> int:
    return sum(map(_BYTES, list(_idle.values())))


def clear() -> None:
    _idle.clear()
