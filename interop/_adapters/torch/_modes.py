"""Picks how a call on torch tensors runs: directly, recorded by autograd, or into a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from interop._adapters.torch import _autograd, _distributed, _graph, _standard
from interop._adapters.torch._tensors import PLAIN_TYPES, is_distributed
from interop._frameworks import PLAIN
from interop._op import Op

_in_transform = torch._C._are_functorch_transforms_active


def is_recorded(x: torch.Tensor) -> bool:
    if _graph.is_capturing() or _in_transform() or forward_ad._current_level >= 0:
        return True
    return type(x) not in PLAIN_TYPES or (x.requires_grad and torch.is_grad_enabled())


def in_current_mode(op: Op, args: Sequence[Any]) -> Sequence[torch.Tensor]:
    captured = _graph.is_capturing()
    if captured and torch.onnx.is_in_onnx_export():
        return _standard.for_onnx(op, args)
    # A bare custom op would give zeros under forward-mode differentiation.
    if _in_transform() or forward_ad._current_level >= 0:
        return _autograd.record(_autograd.Transformed, op, args)
    tracked = False
    for arg in args:
        if type(arg) in PLAIN_TYPES:
            tracked, captured = tracked or arg.requires_grad, captured or arg.is_meta
        elif type(arg) not in PLAIN and isinstance(arg, torch.Tensor):
            if is_distributed(arg):
                return _distributed.apply_to_shards(op, args)
            tracked, captured = tracked or arg.requires_grad, True
    if captured:
        return _graph.call(op, args)
    if tracked and torch.is_grad_enabled():
        return _autograd.record(_autograd.Recorded, op, args)
    return _graph.run_now(op, args)
