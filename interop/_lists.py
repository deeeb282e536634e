"""Arguments that are lists, of numbers or of any framework's tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from interop._frameworks import adapter_for, adapter_of
from interop._memory import is_inexact
from interop._op import Tensor

_NUMBERS = frozenset((bool, int, float, type(None)))


def _tensors(arg: Any) -> Iterator[Tensor]:
    """The tensors inside a list, at any depth."""
    # Most lists hold only numbers, and a set of types shows that without a Python loop.
    if type(arg) in (list, tuple) and not _NUMBERS.issuperset(map(type, arg)):
        for item in arg:
            yield from _tensors(item) if adapter_of(item) is None else (item,)


def is_traced(arg: Any) -> bool:
    """Whether `arg` is a JAX tracer, or a list that holds one."""
    if type(arg) in (list, tuple):
        return any(map(is_traced, _tensors(arg)))
    return isinstance(arg, jax.core.Tracer)


def refuse_listed(arg: Any) -> None:
    """A gradient would not find its way to a tensor inside a list, but for JAX's."""
    for tensor in _tensors(arg):
        adapter = adapter_for("item", tensor)
        if adapter.NAME not in ("numpy", "jax") and is_inexact(adapter.spec(tensor).dtype):
            raise TypeError(
                f"A list holds {adapter.NAME} tensors of floats; expected one. Stack them."
            )


def map_listed(fn: Callable[[Any], Any], arg: Any) -> Any:
    """`fn(arg)`, or a copy of a list with `fn` applied to all in it but plain numbers."""
    if type(arg) not in (list, tuple):
        return fn(arg)
    if _NUMBERS.issuperset(map(type, arg)):
        return arg[:]
    return type(arg)([map_listed(fn, item) for item in arg])
