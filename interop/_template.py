"""Splits a call into what a graph carries and what stays fixed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from interop._frameworks import adapter_of
from interop._op import Tensor
from interop._trees import map_leaves, refuse_listed, snapshot


class _Hole:
    """Where a graph's tensor belongs."""


class Template:
    """A call's arguments without the graph's tensors, which may also stand inside lists."""

    def __init__(self, args: Sequence[Any], in_graph: Callable[[Any], bool]) -> None:
        self.tensors: list[Tensor] = []

        def hollow(arg: Any) -> Any:
            if not in_graph(arg):
                return snapshot(arg)
            self.tensors.append(arg)
            return _Hole

        for arg in args:
            refuse_listed(arg)
        self._args = map_leaves(hollow, list(args))

    def fill(self, tensors: Iterable[Any]) -> list[Any]:
        remaining = iter(tensors)
        return map_leaves(lambda arg: next(remaining) if arg is _Hole else arg, self._args)


def describe_arguments(args: Sequence[Any], in_graph: Callable[[Any], bool]) -> list[Any]:
    """The arguments for `Op.result_specs`: a `Spec` for each of the graph's tensors."""

    def describe(arg: Any) -> Any:
        adapter = adapter_of(arg)
        return adapter.spec(arg) if adapter is not None and in_graph(arg) else snapshot(arg)

    return map_leaves(describe, list(args))
