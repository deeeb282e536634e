"""Walks nests of containers. Unlike JAX's trees, these keep their order and their subclasses."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

from interop._dispatch import is_key
from interop._frameworks import Adapter, adapter_of
from interop._op import Tensor


def map_tensors(fn: Callable[[Adapter, Tensor], Any], tree: Any) -> Any:
    """`tree` with `fn(adapter, tensor)` in each tensor's place."""
    adapter = adapter_of(tree)
    if adapter is not None:
        return fn(adapter, tree)
    if isinstance(tree, Mapping):
        # A shallow copy of any other mapping would share its storage with the original.
        mapped: Any = copy.copy(tree) if isinstance(tree, dict | UserDict) else {}
        for key, value in tree.items():
            mapped[key] = map_tensors(fn, value)
        return mapped
    if isinstance(tree, list | tuple):
        items = [map_tensors(fn, item) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return tree


def first_adapter(items: Any) -> Adapter | None:
    """The framework of the first tensor in a list, tuple or dict that is not NumPy's."""
    for item in items.values() if isinstance(items, dict) else items:
        adapter = first_adapter(item) if isinstance(item, (list, tuple, dict)) else adapter_of(item)
        if adapter is not None and adapter.NAME != "numpy" and not is_key(item):
            return adapter
    return None
