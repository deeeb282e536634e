"""What a backward pass keeps and computes, in eager mode and in graphs alike."""

from collections.abc import Sequence
from typing import Any

import torch

from interop._adapters.torch._tensors import spec
from interop._derivatives import VJP, vjp_arguments
from interop._dispatch import apply
from interop._op import Op


def _is_inexact(x: object) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def save(
    ctx: Any, op: Op, args: Sequence[Any], results: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    ctx.op = op
    ctx.differentiable = {i: args[i].device for i in op.wrt(*args) if _is_inexact(args[i])}
    ctx.inexact = [_is_inexact(result) for result in results]
    kept = list(args)
    if op.linear and isinstance(kept[0], torch.Tensor):
        kept[0] = spec(kept[0])
    ctx.positions = [i for i, arg in enumerate(kept) if isinstance(arg, torch.Tensor)]
    ctx.literals = [None if isinstance(arg, torch.Tensor) else arg for arg in kept]
    tensors = [kept[i] for i in ctx.positions]
    ctx.save_for_backward(*tensors)
    return tensors


def restore(ctx: Any) -> list[Any]:
    args = list(ctx.literals)
    for i, tensor in zip(ctx.positions, ctx.saved_tensors, strict=True):
        args[i] = tensor
    return args


def gradients(
    ctx: Any, needed: Sequence[bool], cotangents: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """One gradient, or None, for each argument."""
    found: list[torch.Tensor | None] = [None] * len(needed)
    wanted = [i for i in ctx.differentiable if needed[i]]
    live = [c for c, inexact in zip(cotangents, ctx.inexact, strict=True) if inexact]
    if wanted and live:
        results = apply(VJP, *vjp_arguments(ctx.op, restore(ctx), wanted, live))
        for i, gradient in zip(wanted, results, strict=True):
            found[i] = gradient.to(ctx.differentiable[i])
    return found
