"""The `copy` argument: a view, a copy, or a view where there is one."""

from typing import Any

from interop._extend import Adapter, Tensor, adapter_of, bounded, read_copy
from xops._slicing import bounds

NO_MEMORY = "a list has no memory to share"

_LISTS = frozenset((list, tuple))
_BOUNDS = frozenset((int, type(None)))


def viewer(x: Tensor, copy: Any) -> Adapter | None:
    """The adapter to ask for a view, if one is wanted."""
    adapter = None if read_copy(copy) else adapter_of(x)
    if adapter is None and not copy:
        granted(NO_MEMORY, copy)
    return adapter


def granted(view: Tensor | str, copy: Any) -> bool:
    """Whether an adapter gave a view. Raises if it gave a reason, and only a view would do."""
    if not isinstance(view, str):
        return True
    if copy is None:
        return False
    raise ValueError(f"copy is False, but {view}. Pass copy=None for a view where there is one.")


def _index(
    shape: tuple[Any, ...], axes: Any, starts: Any, ends: Any, strides: Any = None
) -> tuple[slice, ...]:
    return bounds.as_index(shape, bounds.read_bounds(len(shape), axes, starts, ends, strides))


# A view of three axes takes 9.5 us with this, and 16.7 without.
_cached_index = bounded(256)(_index)


def sliced(
    adapter: Adapter, x: Tensor, axes: Any, starts: Any, ends: Any, strides: Any
) -> Tensor | str:
    """A strided slice as a view, or why there is none."""
    shape = tuple(x.shape)
    if not adapter.HAS_VIEWS:
        bounds.read_bounds(len(shape), axes, starts, ends, strides)
        return adapter.slice_view(x, ())
    lists = (axes, starts, ends) if strides is None else (axes, starts, ends, strides)
    if not adapter.is_symbolic(x) and _LISTS.issuperset(map(type, lists)):
        key = tuple(map(tuple, lists))
        # As keys, 1.0 and True would pass for 1, and a compiler's sizes would be fixed.
        if _BOUNDS.issuperset(map(type, sum(key, shape))):
            return adapter.slice_view(x, _cached_index(shape, *key))
    return adapter.slice_view(x, _index(shape, *lists))
