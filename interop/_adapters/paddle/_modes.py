"""Picks the way for a call on Paddle tensors: plain, recorded by autograd, or into a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from interop._adapters.paddle import _graph
from interop._adapters.paddle._tensors import NAME, spec
from interop._derivatives import VJP, vjp_arguments
from interop._frameworks import adapter_named
from interop._memory import is_inexact
from interop._op import Op
from interop._run import run, snapshot


def _unread(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps both of `to_static`'s translators out of `fn`."""
    marker = paddle.jit.marker
    return marker.force_dynamic(marker.unified(fn, for_sot=False, for_ast=True))


class _Recorded(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, call: tuple[Op, Sequence[Any], Sequence[int]], *varied: Any) -> Any:
        op, args, wanted = call
        results = tuple(run(adapter_named(NAME), op, args))
        ctx.op, ctx.wanted = op, wanted
        ctx.kept = [_kept(op, i, arg) for i, arg in enumerate(args)]
        ctx.inexact = [is_inexact(spec(result).dtype) for result in results]
        ctx.mark_non_differentiable(*(r for r in results if not is_inexact(spec(r).dtype)))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        live = [c for c, inexact in zip(cotangents, ctx.inexact, strict=True) if inexact]
        return tuple(apply(VJP, vjp_arguments(ctx.op, ctx.kept, ctx.wanted, live)))


def _kept(op: Op, position: int, arg: Any) -> Any:
    """What the backward pass may read after the caller has overwritten `arg`."""
    if not isinstance(arg, paddle.Tensor):
        return snapshot(arg)
    return spec(arg) if op.linear and position == 0 else arg.detach().clone()


@_unread
def apply(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    if not paddle.in_dynamic_mode():
        return _graph.record(op, args)
    tracked = [isinstance(arg, paddle.Tensor) and not arg.stop_gradient for arg in args]
    if any(tracked) and paddle.is_grad_enabled():
        wanted = [i for i in op.wrt(*args) if tracked[i] and is_inexact(spec(args[i]).dtype)]
        if wanted:
            results = _Recorded.apply((op, args, wanted), *(args[i] for i in wanted))
            return results if isinstance(results, tuple | list) else (results,)
    return run(adapter_named(NAME), op, args)


@_unread
def call_opaque(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)
