"""Picks how a call on Paddle tensors runs: directly, recorded by autograd, or into a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from interop._adapters.paddle import _graph
from interop._adapters.paddle._tensors import NAME, convert, device, empty, spec
from interop._derivatives import VJP, vjp_arguments
from interop._dispatch import run
from interop._frameworks import PLAIN, adapter_named
from interop._memory import is_inexact
from interop._op import Op
from interop._trees import snapshot


def _untranslated(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Where `to_static` has fallen back to eager mode, it would translate each frame it meets."""

    def call(*args: Any) -> Any:
        translator = paddle.framework.core.set_eval_frame(None)
        try:
            return fn(*args)
        finally:
            paddle.framework.core.set_eval_frame(translator)

    return paddle.jit.marker.force_dynamic(call)


class _Recorded(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *varied: Any) -> Any:
        op, args, kept, wanted = call
        results = tuple(run(adapter_named(NAME), op, args))
        ctx.op, ctx.wanted, ctx.kept = op, wanted, kept
        ctx.devices = [device(x) for x in varied]
        ctx.specs, ctx.device = list(map(spec, results)), device(results[0])
        ctx.mark_non_differentiable(*(r for r in results if not is_inexact(spec(r).dtype)))
        # Under `paddle.grad`, Paddle 3.3 can crash while it makes zeros for an unused result.
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        live = [
            empty(like.shape, like.dtype, ctx.device)[0].zero_() if c is None else c
            for c, like in zip(cotangents, ctx.specs, strict=True)
            if is_inexact(like.dtype)
        ]
        found = apply(VJP, vjp_arguments(ctx.op, ctx.kept, ctx.wanted, live))
        return tuple(
            g if device(g) == where else convert(g, where, spec(g).dtype, False)
            for g, where in zip(found, ctx.devices, strict=True)
        )


def _kept(op: Op, position: int, arg: Any) -> Any:
    """What the backward pass may read after the caller has overwritten `arg`."""
    if not isinstance(arg, paddle.Tensor):
        return snapshot(arg)
    return spec(arg) if op.linear and position == 0 else arg.clone()


def is_recorded(x: Any) -> bool:
    return not paddle.in_dynamic_mode() or (not x.stop_gradient and paddle.is_grad_enabled())


@_untranslated
def apply(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    if not paddle.in_dynamic_mode():
        return _graph.record(op, args)
    tracked = [
        type(arg) not in PLAIN and isinstance(arg, paddle.Tensor) and not arg.stop_gradient
        for arg in args
    ]
    if any(tracked) and paddle.is_grad_enabled():
        wanted = [
            i for i in op.differentiable(args) if tracked[i] and is_inexact(spec(args[i]).dtype)
        ]
        if wanted:
            kept = [_kept(op, i, arg) for i, arg in enumerate(args)]
            results = _Recorded.apply((op, args, kept, wanted), *(args[i] for i in wanted))
            return results if isinstance(results, tuple | list) else (results,)
    return run(adapter_named(NAME), op, args)


@_untranslated
def call_opaque(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)
