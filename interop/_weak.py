"""A registry that does not keep its values alive."""

import functools
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakRegistry(Generic[T]):
    """`WeakValueDictionary` runs Python when a value dies, which would swallow a Ctrl-C."""

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[T]] = {}

    def add(self, key: Hashable, value: T) -> T:
        self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))
        return value

    def get(self, key: Hashable) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def values(self) -> list[T]:
        return [v for v in map(self.get, list(self._references)) if v is not None]
