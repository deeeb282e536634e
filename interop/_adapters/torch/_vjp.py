"""The gradients of a function that is written in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def vjp(fn: Callable[..., Any], inputs: Sequence[Any], cotangent: Any) -> Sequence[Any]:
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.detach().clone().requires_grad_() for x in inputs]
        # `fn` may write to its arguments, which a leaf forbids.
        result = fn(*(leaf.clone() for leaf in leaves))
        if not result.requires_grad:
            return [None] * len(leaves)
        return torch.autograd.grad(result, leaves, cotangent, allow_unused=True)
