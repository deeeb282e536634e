"""Bounded caches that can all be emptied at once."""

import functools
import gc
import pickle
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from interop import _pool, _programs, _streams

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_LONGEST_KEY = 4096
_caches: list[Any] = []
_cleanups: list[Callable[[], None]] = []


def bounded(size: int, typed: bool = False) -> Callable[[F], F]:
    """Remembers a function's last `size` answers, until `clear_cache`."""

    def decorate(fn: F) -> F:
        _caches.append(functools.lru_cache(size, typed)(fn))
        return cast(F, _caches[-1])

    return decorate


def after_clearing(fn: Callable[[], None]) -> Callable[[], None]:
    """Has `clear_cache` call `fn`, once the programs are gone."""
    _cleanups.append(fn)
    return fn


@bounded(256)
def _answers_for(key: Hashable) -> list[Any]:
    return []


def remembered(make: Callable[..., T], signature: Hashable, *args: Any) -> T:
    """`make(signature, *args)`, remembered by `signature` and the exact `args`.

    Checking and planning a small call take longer than its kernel. The pickle is only a key: it
    is quick to make, tells 1 from 1.0 and True, and takes lists.
    """
    try:
        key = pickle.dumps(args)
    except Exception:  # Whatever cannot be pickled is for `make` to read, or to refuse.
        return make(signature, *args)
    answers = _answers_for((make, signature, key)) if len(key) < _LONGEST_KEY else []
    if not answers:
        answers.append(make(signature, *args))
    return answers[0]


def clear_cache() -> None:
    """Frees xops's compiled programs, plans and the memory that it holds. Results stay valid.

    Without it, xops keeps at most 2,048 programs, within an estimated 2 GiB, an eighth of memory,
    and on Linux half of the process's free memory maps. On the CPU it also keeps up to 64 buffers
    of dropped results, within 2 GiB and a sixteenth of memory: a fresh buffer costs more in page
    faults than an op does. Programs on disk stay.
    """
    _streams.release(wait=True)
    for cache in _caches:
        cache.cache_clear()
    _programs.clear()
    # Compiled programs sit in reference cycles.
    gc.collect()
    _pool.clear()
    for cleanup in _cleanups:
        cleanup()
