"""Any op as a custom operator, `xops::call`, for torch.compile and torch.export."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from interop._adapters.torch import _saved
from interop._adapters.torch._recipe import decode, encode
from interop._adapters.torch._tensors import ADAPTER, TORCH_DTYPE, no_values, spec
from interop._device import can_be_captured
from interop._dispatch import run
from interop._op import Op

_mode_count = torch._C._len_torch_dispatch_stack
_jit_trace = torch._C._get_tracing_state

run_now = functools.partial(run, ADAPTER)


def is_capturing() -> bool:
    """Whether something is recording torch's operators, and would miss work done past them."""
    # In this order, torch.compile never has to read the private calls.
    return bool(torch.compiler.is_compiling() or _mode_count() or _jit_trace())


def call(op: Op, args: Sequence[Any]) -> Sequence[torch.Tensor]:
    tensors, sizes, recipe = encode(op, args)
    chosen = _capturable if not sizes and _fits_a_cuda_graph(op, args, tensors) else _operator
    return chosen(tensors, sizes, recipe)


def _fits_a_cuda_graph(op: Op, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> bool:
    """Whether torch.compile may capture the call. At other sizes it might be another program."""
    return (
        not torch.compiler.is_exporting()
        and len(tensors) == sum(isinstance(arg, torch.Tensor) for arg in args)
        and all(x.is_cuda and is_fake(x) and x.device == tensors[0].device for x in tensors)
        and all(type(size) is int for x in tensors for size in x.shape)
        # torch records the graph on aligned copies of the inputs, which must take the same program.
        and all(x.is_contiguous() and x.storage_offset() == 0 for x in tensors)
        and can_be_captured(ADAPTER, str(tensors[0].device), op, args)
    )


def _run(tensors: list[torch.Tensor], sizes: list[int], recipe: str) -> list[torch.Tensor]:
    return list(run_now(*decode(tensors, sizes, recipe)))


def _fake(tensors: list[torch.Tensor], sizes: list[int], recipe: str) -> list[torch.Tensor]:
    for tensor in tensors:
        # torch sends a call here if any one of its tensors is on meta.
        if tensor.is_meta and not tensors[0].is_meta:
            raise no_values(tensor, tensors[0].device)
    op, args = decode([spec(tensor) for tensor in tensors], sizes, recipe)
    return [
        tensors[0].new_empty(
            [torch.library.get_ctx().new_dynamic_size() if n is None else n for n in result.shape],
            dtype=TORCH_DTYPE[result.dtype],
        )
        for result in op.result_specs(args)
    ]


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    tensors, sizes, recipe = inputs
    _saved.save(ctx, *decode(tensors, sizes, recipe), output)
    # Where each tensor stands among the arguments. One inside a list has no position of its own.
    marked = decode([slice(i) for i in range(len(tensors))], sizes, recipe)[1]
    ctx.positions_of = {arg.stop: i for i, arg in enumerate(marked) if isinstance(arg, slice)}
    ctx.shapes = [tensor.shape for tensor in tensors]
    ctx.no_sizes = None if sizes else []


def _backward(ctx: Any, cotangents: list[torch.Tensor]) -> tuple[Any, Any, None]:
    needs = ctx.needs_input_grad[0]
    needed = [False] * len(ctx.literals)
    for i, position in ctx.positions_of.items():
        needed[position] = needs[i]
    found = _saved.gradients(ctx, needed, cotangents)
    grads = [
        found[ctx.positions_of[i]] if i in ctx.positions_of else None for i in range(len(needs))
    ]
    # The migration of an old recipe may have given an option further axes.
    grads = [
        g if g is None or g.ndim == len(shape) else g.reshape(shape)
        for g, shape in zip(grads, ctx.shapes, strict=True)
    ]
    return grads, ctx.no_sizes, None


def _define(name: str, tags: Sequence[torch.Tag]) -> Any:
    operator = torch.library.custom_op(name, _run, mutates_args=(), tags=tags)
    operator.register_fake(_fake)
    operator.register_autograd(_backward, setup_context=_setup)
    return operator


# Exported programs hold the first. A call through it may wait for the GPU, or run on XLA's stream.
_operator = _define("xops::call", [torch.Tag.cudagraph_unsafe])
_capturable = _define("xops::capturable_call", [])
