"""What a backward pass keeps and computes, in eager mode and in graphs alike."""

from collections.abc import Sequence
from typing import Any

import torch

from interop._adapters.torch._tensors import spec
from interop._derivatives import VJP, vjp_arguments
from interop._dispatch import apply
from interop._frameworks import PLAIN
from interop._op import Op

_is_batched = torch._C._functorch.is_legacy_batchedtensor


def save(
    ctx: Any, op: Op, args: Sequence[Any], results: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    ctx.op, ctx.differentiable, ctx.positions, ctx.literals = op, {}, [], list(args)
    ctx.inexact = [r.dtype.is_floating_point or r.dtype.is_complex for r in results]
    wrt, tensors = op.differentiable(args), []
    for i, arg in enumerate(args):
        if type(arg) in PLAIN or not isinstance(arg, torch.Tensor):
            continue
        if i in wrt and (arg.dtype.is_floating_point or arg.dtype.is_complex):
            ctx.differentiable[i] = arg.device
        if op.linear and i == 0:
            ctx.literals[i] = spec(arg)
        else:
            ctx.literals[i] = None
            ctx.positions.append(i)
            tensors.append(arg)
    ctx.save_for_backward(*tensors)
    return tensors


def restore(ctx: Any) -> list[Any]:
    args = list(ctx.literals)
    for i, tensor in zip(ctx.positions, ctx.saved_tensors, strict=True):
        args[i] = tensor
    return args


def apply_to_vectors(op: Op, args: Sequence[Any], count: int) -> Sequence[torch.Tensor]:
    """`apply` for a derivative, whose first `count` arguments are the vectors.

    `jacobian(vectorize=True)` and `is_grads_batched` batch those by torch's older vmap, which has
    no hook for a function of ours. So they are taken apart here.
    """
    if torch.compiler.is_compiling() or not any(map(_is_batched, args[:count])):
        return apply(op, args)
    batched = next(filter(_is_batched, args[:count]))
    # Removing a level that is not there gives the size that was asked for.
    sizes = ((level, len(torch._remove_batch_dim(batched, level, 0, 0))) for level in range(1, 64))
    level, size = next(found for found in sizes if found[1])
    stacks = [torch._remove_batch_dim(vector, level, size, 0) for vector in args[:count]]
    rows = [
        apply_to_vectors(op, (*vectors, *args[count:]), count)
        for vectors in zip(*stacks, strict=True)
    ]
    return [torch._add_batch_dim(torch.stack(c), 0, level) for c in zip(*rows, strict=True)]


def gradients(
    ctx: Any, needed: Sequence[bool], cotangents: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """One gradient, or None, for each argument."""
    found: list[torch.Tensor | None] = [None] * len(needed)
    wanted = [i for i in ctx.differentiable if needed[i]]
    live = [c for c, inexact in zip(cotangents, ctx.inexact, strict=True) if inexact]
    if wanted and live:
        results = apply_to_vectors(
            VJP, vjp_arguments(ctx.op, restore(ctx), wanted, live), len(live)
        )
        for i, gradient in zip(wanted, results, strict=True):
            found[i] = gradient.to(ctx.differentiable[i])
    return found
