"""Reads a call from a stored graph, whose op may since have changed its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from interop._derivatives import JVP, VJP
from interop._op import Op, published

Migration = Callable[[str, Sequence[Any]], tuple[str, dict[str, Any]]]
"""From an op's name and the arguments of a call that stored no names, to today's name and
arguments. Those that were stored come first, in their stored order."""

_migrations: list[Migration] = []


def migrates(migration: Migration) -> Migration:
    _migrations.append(migration)
    return migration


def argument_names(op: Op, args: Sequence[Any]) -> Sequence[str]:
    """Those of `op`, or of the op that it is a derivative of. A wrapped function has none."""
    if op in (VJP, JVP):
        derivative = op.arguments(*args)
        return argument_names(derivative.op, derivative.values)
    return getattr(op.arguments, "_fields", ())


def restored(name: str, args: Sequence[Any], names: Sequence[str] | None) -> tuple[Op, Any]:
    """The op and its arguments, in today's order. An op among `args` is given by its name."""
    return _restored(name, args, names)[:2]


def _restored(
    name: str, args: Sequence[Any], names: Sequence[str] | None
) -> tuple[Op, Any, Sequence[int]]:
    """Also gives the position that each stored argument now has."""
    if name in (VJP.name, JVP.name):
        vectors, values, inner_name, wanted = VJP.arguments(*args)
        inner, values, moved = _restored(inner_name, values, names)
        count = len(vectors)
        packed = (*vectors, *values, inner, tuple(moved[i] for i in wanted), count)
        return published(name), packed, [*range(count), *(count + i for i in moved)]
    if names is None:
        (migration,) = _migrations
        name, named = migration(name, args)
    elif names:
        named = dict(zip(names, args, strict=True))
    else:
        return published(name), args, range(len(args))
    op = published(name)
    return op, op.arguments(**named), [op.arguments._fields.index(field) for field in named]
