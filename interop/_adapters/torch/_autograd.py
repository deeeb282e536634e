"""Any op as an `autograd.Function`: reverse mode, forward mode and `torch.func`."""

from collections.abc import Sequence
from typing import Any

import torch

from interop._adapters.torch import _graph, _saved
from interop._derivatives import JVP, jvp_arguments
from interop._dispatch import apply
from interop._frameworks import SCALARS
from interop._op import Op
from interop._trees import snapshot


class Recorded(torch.autograd.Function):
    """Plain reverse mode. With `setup_context`, torch would inspect a signature at every call."""

    @staticmethod
    def forward(ctx: Any, op: Op, *args: Any) -> tuple[torch.Tensor, ...]:
        results = tuple(_graph.run_now(op, args))
        _saved.save(ctx, op, args, results)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (None, *_saved.gradients(ctx, ctx.needs_input_grad[1:], cotangents))


class Transformed(Recorded):
    """Forward mode and `torch.func` too."""

    @staticmethod
    def forward(op: Op, *args: Any) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        return tuple(_graph.call(op, args) if _graph.is_capturing() else _graph.run_now(op, args))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.save_for_forward(*_saved.save(ctx, inputs[0], inputs[1:], output))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        wanted = [i for i in ctx.differentiable if tangents[i] is not None]
        packed = jvp_arguments(ctx.op, _saved.restore(ctx), wanted, [tangents[i] for i in wanted])
        results = iter(_saved.apply_to_vectors(JVP, packed, len(wanted)) if wanted else ())
        return tuple(next(results, None) if inexact else None for inexact in ctx.inexact)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], op: Op, *args: Any) -> tuple[Any, Any]:
        # A call for each example keeps every check, and lengths that depend on the data.
        def example(i: int) -> Sequence[torch.Tensor]:
            pairs = zip(args, in_dims[1:], strict=True)
            return apply(op, [a.select(d, i) if isinstance(d, int) else a for a, d in pairs])

        columns = list(zip(*map(example, range(info.batch_size)), strict=True))
        if not columns or any(r.shape != column[0].shape for column in columns for r in column):
            raise ValueError(
                f"Under vmap, {op.name} needs at least one example, and results of one shape. "
                "Where the length depends on the data, pass max_len."
            )
        return tuple(map(torch.stack, columns)), (0,) * len(columns)


def _frozen(arg: Any) -> Any:
    """What the backward pass may read after the caller has overwritten `arg`."""
    if not isinstance(arg, torch.Tensor):
        return snapshot(arg)
    # Parameters change only under no_grad, and autograd raises if that comes before backward.
    return arg if arg.is_leaf and arg.requires_grad else arg.clone()


def record(function: Any, op: Op, args: Sequence[Any]) -> Sequence[torch.Tensor]:
    frozen = [
        arg if (op.linear and i == 0) or type(arg) in SCALARS else _frozen(arg)
        for i, arg in enumerate(args)
    ]
    return function.apply(op, *frozen)
