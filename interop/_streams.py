"""Orders a framework's stream against XLA's, and holds memory until a stream is done with it."""

import threading
from typing import Any, NamedTuple, Protocol

MOST_HELD, MOST_HELD_BYTES = 16, 256 << 20


class Event(Protocol):
    def query(self) -> bool:
        """Whether all the work before it is complete."""

    def synchronize(self) -> None: ...


class Stream:
    """A framework's current stream on one device. This one has none: its work is done at once."""

    handle: int | None = None
    """As DLPack and the CUDA driver name it. If there is none, the host waits for XLA instead."""

    def precede(self, other: int | None) -> None:
        """Makes the stream `other`, or else the host, wait for all that has been queued here."""

    def record(self) -> Event | None:
        """An event after all that has been queued here, or None if that is complete."""
        return None


NO_STREAM = Stream()


def not_capturable(action: str, remedy: str) -> RuntimeError:
    return RuntimeError(f"This call would {action}. A CUDA graph cannot capture that. {remedy}")


def would_wait() -> RuntimeError:
    remedy = "Pass check=False, and max_len where there is one. Give sizes as Python integers."
    return not_capturable("wait for the GPU", remedy)


class _Held(NamedTuple):
    event: Event
    owner: Any
    nbytes: int


held: list[_Held] = []
_lock = threading.RLock()


def hold(owner: Any, nbytes: int, event: Event) -> None:
    """Keeps `owner` until `event`. Past the limits, this waits for the oldest events."""
    with _lock:
        held.append(_Held(event, owner, nbytes))
        release()
        while len(held) > MOST_HELD or sum(entry.nbytes for entry in held) > MOST_HELD_BYTES:
            held[0].event.synchronize()
            del held[0]


def release(wait: bool = False) -> None:
    """Lets go of what is no longer read. With `wait`, that is everything."""
    with _lock:
        for entry in held if wait else ():
            entry.event.synchronize()
        held[:] = [entry for entry in held if not entry.event.query()]
