"""Marks for the compilers that rewrite Python, set before any framework has been imported.

Each is the attribute that the framework's own decorator sets. The tests of each framework's graphs
fail if one stops working.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class _AlreadyUnified:
    """As `paddle.jit.marker.unified`: both of Paddle's translators call the function as it is."""

    def need_transform(self, mode: object) -> bool:
        return False

    def need_capture_control_flow(self) -> bool:
        return False


def entry_point(fn: F) -> F:
    """Keeps AutoGraph and `paddle.jit.to_static` from rewriting `fn` and all that it calls."""
    setattr(fn, "___jit_transform_options___", _AlreadyUnified())  # noqa: B010
    setattr(fn, "autograph_info__", None)  # noqa: B010
    return fn


def runs_while_compiling(fn: F) -> F:
    """As `torch.compiler.assume_constant_result`: torch.compile runs `fn` instead of reading it."""
    setattr(fn, "_dynamo_marked_constant", True)  # noqa: B010
    return fn
