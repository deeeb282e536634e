"""The memory of torch tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from interop import _dlpack
from interop._memory import (
    ALIGNMENT,
    DTYPES,
    EXTENDED,
    array_at,
    strides_refusal,
    unsupported_dtype,
)
from interop._op import Buffer, Shape, Spec
from interop._streams import would_wait

NAME = "torch"
MUTABLE = HAS_VIEWS = True
ADAPTER: Any = sys.modules["interop._adapters.torch"]

TORCH_DTYPE = {dtype: getattr(torch, name) for name, dtype in DTYPES.items()}
_NUMPY_DTYPE = {theirs: ours for ours, theirs in TORCH_DTYPE.items()}
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_BITS = {1: torch.uint8, 2: torch.int16}


def owns(cls: type) -> bool:
    return issubclass(cls, torch.Tensor)


def is_distributed(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def whole(x: Any) -> Any:
    return x.full_tensor() if is_distributed(x) else x


def spec(x: torch.Tensor) -> Spec:
    if x.dtype not in _NUMPY_DTYPE:
        raise unsupported_dtype(x.dtype)
    return Spec(tuple(x.shape), _NUMPY_DTYPE[x.dtype])


def device(x: torch.Tensor) -> str:
    return "cpu" if x.is_cpu else str(x.device)


def is_symbolic(x: torch.Tensor) -> bool:
    return torch.compiler.is_compiling()


def refuse_other_devices(name: str) -> None:
    if not name.startswith(("cpu", "cuda")):
        raise ValueError(
            f"The tensor is on {name}; expected the CPU or CUDA. Move it with .cpu() first."
        )


def _refuse_sparse(x: torch.Tensor) -> None:
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(
            f"The tensor is sparse or nested ({x.layout}); expected a dense one. "
            "Call to_dense() or to_padded_tensor() first."
        )


def _refuse_stand_in(x: torch.Tensor) -> None:
    if x.is_meta or isinstance(x, FakeTensor):
        raise no_values(x, "cpu")


def no_values(x: torch.Tensor, data_device: object) -> ValueError:
    return ValueError(
        f"A tensor is on meta{'' if x.is_meta else f', as a fake of {x.device}'}, and has no "
        f"values, but the call runs on {data_device}. Put every tensor on meta, or none."
    )


def _with_memory(x: torch.Tensor) -> torch.Tensor:
    """For a tensor at address 0. Autograd passes gradients of zero that way."""
    if not x._is_zerotensor():
        raise ValueError(
            "The tensor's storage has been freed, as FSDP does between uses; expected one that "
            "holds its values. Gather it first."
        )
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device)


def in_cuda_graph(device: str) -> bool:
    if not device.startswith("cuda:"):
        return False
    with torch.cuda.device(int(device.removeprefix("cuda:"))):
        return torch.cuda.is_current_stream_capturing()


def to_host(x: torch.Tensor) -> np.ndarray:
    """Not `x.numpy()`, after which the caller could never resize the storage of `x`."""
    is_plain = type(x) in PLAIN_TYPES and x.layout is torch.strided and not x.is_nested
    if is_plain and x.is_cpu and x.dtype in _NUMPY_DTYPE and not (x.is_neg() or x.is_conj()):
        strides = None if x.is_contiguous() else [n * x.itemsize for n in x.stride()]
        try:
            address = x.data_ptr()
        except RuntimeError:  # Inside torch.func, a tensor wraps another.
            return share(x.detach().clone())
        if address or not x.numel():
            return array_at(address, x.shape, _NUMPY_DTYPE[x.dtype], x, strides)
        return to_host(_with_memory(x))
    _refuse_sparse(x)
    _refuse_stand_in(x)
    if in_cuda_graph(device(x)):
        raise would_wait()
    return share(whole(x).detach().to("cpu", copy=True))


def share(x: torch.Tensor) -> np.ndarray:
    _refuse_sparse(x)
    _refuse_stand_in(x)
    dtype = spec(x).dtype
    if dtype in EXTENDED:
        return x.detach().resolve_neg().view(_BITS[dtype.itemsize]).numpy(force=True).view(dtype)
    # A copy only of what is lazily negated or conjugated, or lies on an accelerator.
    return x.numpy(force=True)


host_refusal = strides_refusal


def from_host(array: np.ndarray) -> torch.Tensor:
    if array.dtype in EXTENDED:
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(TORCH_DTYPE[array.dtype])
    return torch.from_numpy(array)


class _Producer:
    """Exports pinned memory as the CPU's, and a GPU's memory whichever GPU is current."""

    def __init__(self, x: torch.Tensor) -> None:
        self._x = x

    def block_until_ready(self) -> None:
        synchronize(self._x)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.HOST if self._x.is_cpu else self._x.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        if not self._x.is_cuda:
            return self._x.__dlpack__(**options)
        with torch.cuda.device(self._x.device):
            return self._x.__dlpack__(**options)


def buffer(x: torch.Tensor) -> Buffer:
    if x.layout is not torch.strided or x.is_nested or x.dtype not in _NUMPY_DTYPE:
        _refuse_sparse(x)
        raise unsupported_dtype(x.dtype)
    if type(x) not in PLAIN_TYPES:
        _refuse_stand_in(x)
        x = whole(x)
    if x.is_neg() or (x.dtype.is_complex and x.is_conj()):
        x = x.detach().resolve_conj().resolve_neg()
    strides = None if x.is_contiguous() else tuple([n * x.itemsize for n in x.stride()])
    address = x.data_ptr()
    if not address and x.numel():
        return buffer(_with_memory(x))
    return Buffer(ADAPTER, x, address, tuple(x.shape), _NUMPY_DTYPE[x.dtype], x.ndim, strides)


def compact(x: torch.Tensor) -> torch.Tensor:
    return (x.detach() if x.requires_grad else x).clone(memory_format=torch.contiguous_format)


def empty(shape: Shape, dtype: np.dtype, device: str) -> tuple[torch.Tensor, int]:
    x = torch.empty(shape, dtype=TORCH_DTYPE[dtype], device=device)
    return x, x.data_ptr()


def leading(x: torch.Tensor, shape: Shape) -> torch.Tensor:
    # Unlike a slice this is no view, which autograd would not let the caller change in place.
    return x.resize_(shape)


def gpu_memory(device: str) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory


is_deterministic = torch.are_deterministic_algorithms_enabled


def export(x: torch.Tensor) -> Any:
    _refuse_sparse(x)
    refuse_other_devices(device(x))
    # torch's export drops a lazy negation without a word.
    x = x.detach().resolve_conj().resolve_neg()
    if not x.is_contiguous() or x.data_ptr() % ALIGNMENT:
        x = compact(x)
    # Axes of length 1 may carry any stride, and not every consumer overlooks that.
    return _Producer(x.view(-1).view(x.shape))


def adopt(producer: Any) -> torch.Tensor:
    return torch.from_dlpack(producer)


def layout(x: torch.Tensor) -> tuple[int, Sequence[int]]:
    _refuse_sparse(x)
    return x.data_ptr(), [stride * x.element_size() for stride in x.stride()]


def convert(x: torch.Tensor, to: str, dtype: np.dtype, copy: bool) -> torch.Tensor:
    return x.detach().to(to, TORCH_DTYPE[dtype], copy=copy)


def describe(value: object) -> str | None:
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    return None


def gpu_count() -> int:
    return torch.cuda.device_count()


def current_gpu() -> int:
    return torch.cuda.current_device()


def keeping_current_gpu() -> Any:
    return torch.cuda.device(current_gpu() if torch.cuda.is_initialized() else -1)


def synchronize(x: torch.Tensor) -> None:
    if not (x.is_cpu or x.is_meta):
        torch.accelerator.synchronize(x.device)
