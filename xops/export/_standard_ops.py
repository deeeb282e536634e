"""Finds an op's form for `torch.onnx.export`, without importing torch before then."""

from collections.abc import Callable
from typing import Any


def decomposition(name: str) -> Callable[..., tuple[Any, ...]]:
    def call(args: Any) -> tuple[Any, ...]:
        from xops.export import _torch_onnx

        return getattr(_torch_onnx, name)(*args)

    return call
