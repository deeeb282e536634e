"""`StandardOps` in the torch operators that both ONNX exporters turn into plain ones."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interop._adapters.torch._tensors import TORCH_DTYPE, spec
from interop._memory import EXTENDED
from interop._op import Op, Shape, Spec
from interop._standard import Size, decompose, no_standard_form


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(trace)


class _Ops:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def describe(self, value: object) -> Spec | None:
        if not isinstance(value, Tensor):
            return None
        # To the older exporter a size is a tensor, but the example's own sizes serve the checks.
        with _untraced():
            found = spec(value)
        return Spec(tuple(n if type(n) is int else None for n in found.shape), found.dtype)

    def constant(self, value: np.ndarray | Size) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if not isinstance(value, np.ndarray):
            dtype = torch.float64 if isinstance(value, torch.SymFloat) else torch.int64
            return torch.scalar_tensor(value, dtype=dtype, device=self._device)
        items = (value.astype(np.float32) if value.dtype in EXTENDED else value).tolist()
        # The older exporter would warn that this becomes a constant.
        with _untraced():
            made = torch.tensor(items, dtype=TORCH_DTYPE[value.dtype], device=self._device)
            return made if value.size else made.reshape(value.shape)

    def shape(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def as_size(self, scalar: Tensor) -> Size:
        if torch.jit.is_tracing():
            return scalar
        size = scalar.item()
        torch._check(size >= 0)
        return size

    def as_result(self, x: Tensor, shape: Shape) -> Tensor:
        # The caller may go on to `view` it. ONNX has no strides, so this adds no operator.
        return x.clone(memory_format=torch.contiguous_format)

    def require(self, holds: Callable[[], Tensor], complaint: str, x: Tensor) -> Tensor:
        return x

    def insist(
        self, holds: Callable[[], Tensor], complaint: str, x: Tensor, of_sizes: bool = False
    ) -> Tensor:
        # A gather out of range.
        failures = (~holds()).to(torch.int64).reshape(-1).sum(0, keepdim=True)
        zero = self.constant(np.zeros(1, np.int64)).index_select(0, failures).sum()
        return x + zero.to(x.dtype)

    def measure(self, x: Tensor, axis: int) -> Tensor:
        if torch.jit.is_tracing() or type(x.shape[axis]) is int:
            return self.constant(x.shape[axis])
        # torch.export takes axes of one name to be equal, and would drop their comparison.
        sizes = torch.onnx.ops.symbolic("::Shape", (x,), dtype=torch.int64, shape=(x.ndim,))
        return sizes[axis]

    def open_axes_broadcast(self) -> bool:
        return torch.jit.is_tracing()

    def arange(self, size: Size) -> Tensor:
        return torch.arange(size, dtype=torch.int64, device=self._device)

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x if x.dtype == TORCH_DTYPE[dtype] else x.to(TORCH_DTYPE[dtype])

    def movable(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return x.expand(list(shape))

    def slice(self, x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
        return x[(slice(None),) * axis + (slice(start, end, step),)]

    def flip(self, x: Tensor, axis: int) -> Tensor:
        return x.flip(axis)

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        if index.ndim == 1:
            return x.index_select(axis, index)
        return x[(slice(None),) * axis + (index,)]

    def scatter(self, size: Size, index: Tensor, values: Tensor) -> Tensor:
        # TensorRT refuses more indices than the output has elements.
        room = values.new_zeros([size + index.shape[0]])
        return room.scatter(0, index, values)[:size]

    def where(self, keep: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
        if not isinstance(other, Tensor):
            other = torch.full((), other, dtype=x.dtype, device=self._device)
        # onnxruntime's Where takes no bool.
        return (keep & x) | (~keep & other) if x.dtype == torch.bool else x.where(keep, other)

    def quotient(self, x: Tensor, divisor: Tensor | int) -> Tensor:
        return x // divisor

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    reshape = staticmethod(torch.reshape)
    unsqueeze = staticmethod(torch.unsqueeze)
    transpose = staticmethod(torch.permute)
    concat = staticmethod(torch.cat)
    select = staticmethod(torch.select)
    cumsum = staticmethod(torch.cumsum)
    sum = staticmethod(torch.sum)
    max = staticmethod(torch.max)
    multiply = staticmethod(operator.mul)
    floor = staticmethod(torch.floor)
    ceil = staticmethod(torch.ceil)
    round = staticmethod(torch.round)
    isnan = staticmethod(torch.isnan)
    matmul = staticmethod(torch.matmul)


def for_onnx(op: Op, args: Sequence[Any]) -> Sequence[Tensor]:
    if op.decomposition is None:
        raise NotImplementedError(no_standard_form(op, "ONNX"))
    device = next(arg.device for arg in args if isinstance(arg, Tensor))
    return decompose(_Ops(device), op, args)
