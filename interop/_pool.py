"""Result buffers that their holders have let go, kept for XLA to write the next result into.

A fresh buffer costs a page fault every 4 KiB, which for a large result is ten times the work.
"""

import functools
import itertools
from collections.abc import Hashable

import jax

from interop._process import host_memory

MOST_BUFFERS = 64

# Changed by single dict operations alone. A lock would not do: a lease can end in any thread at
# any time, also during a collection inside the locked code.
_idle: dict[int, tuple[Hashable, jax.Array, int]] = {}
_tickets = itertools.count()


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
        held = 0
        for count, (ticket, (_, _, nbytes)) in enumerate(reversed(_idle.copy().items())):
            held += nbytes
            if held > self._limit or count >= MOST_BUFFERS:
                _idle.pop(ticket, None)


def take(kind: Hashable) -> jax.Array | None:
    """The idle buffer of this kind that was used last, and so is likeliest to be in cache."""
    for ticket, entry in reversed(_idle.copy().items()):
        if entry[0] == kind and _idle.pop(ticket, None) is not None:
            return entry[1]
    return None


def idle_bytes() -> int:
    return sum(nbytes for _, _, nbytes in _idle.copy().values())


def clear() -> None:
    _idle.clear()
