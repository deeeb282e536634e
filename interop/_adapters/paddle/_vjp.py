"""The gradients of a function that is written in Paddle."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle


def vjp(fn: Callable[..., Any], inputs: Sequence[Any], cotangent: Any) -> Sequence[Any]:
    leaves = [x.detach() for x in inputs]
    for leaf in leaves:
        leaf.stop_gradient = False
    with paddle.enable_grad():
        # `fn` may write to its arguments, which a leaf forbids.
        result = fn(*(leaf.clone() for leaf in leaves))
        if result.stop_gradient:
            return [None] * len(leaves)
        return paddle.grad(result, leaves, cotangent, allow_unused=True)
