"""Nests of containers that may hold any framework's tensors, and those tensors' values."""

import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from interop._frameworks import adapter_for, adapter_of, adapter_of_type
from interop._memory import is_inexact
from interop._op import Array, Buffer, Tensor

_NUMBERS = frozenset((bool, int, float, type(None)))


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `fn(leaf)` for each leaf but plain numbers.

    Unlike `jax.tree`, this keeps the order of a dict, and enters the subclasses of containers.
    """
    if type(tree) in _NUMBERS:
        return tree
    if isinstance(tree, (list, tuple)):
        # Most lists hold only numbers, and a set of types shows that without a Python loop.
        plain = set(map(type, tree)) <= _NUMBERS
        items = tree if plain else [map_leaves(fn, item) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, Mapping):
        # A shallow copy of any other mapping would share its storage with the original.
        mapped: Any = copy.copy(tree) if isinstance(tree, (dict, UserDict)) else {}
        for key, value in tree.items():
            mapped[key] = map_leaves(fn, value)
        return mapped
    return fn(tree)


def map_inside(fn: Callable[[Any], Any], tree: Any) -> Any:
    """`map_leaves`, which also enters dataclasses and whatever is registered as a JAX pytree."""
    return map_leaves(functools.partial(_map_object, fn), tree)


def _map_object(fn: Callable[[Any], Any], node: Any) -> Any:
    if adapter_of(node) is not None:
        return fn(node)
    structure: Any
    children, structure = jax.tree_util.tree_flatten(node, lambda child: child is not node)
    if structure.num_nodes > structure.num_leaves:
        return structure.unflatten([map_inside(fn, child) for child in children])
    if not dataclasses.is_dataclass(node) or isinstance(node, type):
        return fn(node)
    # Not `dataclasses.replace`, which would run `__post_init__` again.
    mapped = copy.copy(node)
    for field in dataclasses.fields(node):
        if hasattr(node, field.name):
            object.__setattr__(mapped, field.name, map_inside(fn, getattr(node, field.name)))
    return mapped


def tensors_inside(tree: Any) -> list[Tensor]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_inside(note, tree)
    return [leaf for leaf in found if adapter_of(leaf) is not None]


def leaves(tree: Any) -> list[Any]:
    """All that `map_leaves` visits, in order. torch.compile can read this, and not that."""
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if not isinstance(tree, (list, tuple)):
        return [] if type(tree) in _NUMBERS else [tree]
    return [leaf for item in tree if type(item) not in _NUMBERS for leaf in leaves(item)]


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if adapter_of(leaf) is not None]


def is_key(x: Any) -> bool:
    """Whether `x` is a typed JAX key, which must be unwrapped to uint32 before it can cross."""
    return isinstance(x, jax.Array) and not isinstance(x.dtype, np.dtype)


def first_jax_array(values: Sequence[Any]) -> Any:
    """The array on whose device a call runs: the data, unless that is NumPy's."""
    for value in values:
        if isinstance(value, jax.Array):
            return value
    return None


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves(tree))


def refuse_listed(value: Any) -> None:
    """A gradient would not find its way to a tensor inside a list, but for JAX's."""
    for tensor in tensors(value) if type(value) in (list, tuple) else ():
        adapter = adapter_for("item", tensor)
        if adapter.NAME not in ("numpy", "jax") and is_inexact(adapter.spec(tensor).dtype):
            raise TypeError(
                f"A list holds {adapter.NAME} tensors of floats; expected one. Stack them."
            )


def fetch(value: Array | Tensor) -> Any:
    """A concrete tensor as a NumPy array, and anything else as it is. Waits for its device."""
    if type(value) is Buffer:
        return value.read()
    adapter = adapter_of_type(type(value))
    return value if adapter is None else adapter.to_host(value)


def _host_copy(leaf: Any) -> Any:
    keeps = adapter_of(leaf) is None or isinstance(leaf, jax.core.Tracer)
    return leaf if keeps else fetch(leaf).copy()


def snapshot(value: Any) -> Any:
    """An auxiliary argument in a form that outlives what its owner does to it."""
    refuse_listed(value)
    return map_leaves(_host_copy, value)
