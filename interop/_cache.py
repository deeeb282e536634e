"""Bounded caches that can all be emptied at once."""

import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar, cast

from interop import _pool

F = TypeVar("F", bound=Callable[..., Any])

_caches: list[Any] = []


def bounded(size: int) -> Callable[[F], F]:
    """Remembers a function's last `size` answers, until `clear_cache`."""

    def decorate(fn: F) -> F:
        _caches.append(functools.lru_cache(size)(fn))
        return cast(F, _caches[-1])

    return decorate


def clear_cache() -> None:
    """Frees xops's compiled programs, plans and idle result buffers. Results stay valid."""
    for cache in _caches:
        cache.cache_clear()
    # Compiled programs sit in reference cycles.
    gc.collect()
    _pool.clear()
