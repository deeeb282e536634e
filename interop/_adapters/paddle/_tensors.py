"""The memory of Paddle tensors."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from interop import _dlpack
from interop._frameworks import NOT_CONTIGUOUS, adapter_named
from interop._memory import (
    ALIGNMENT,
    DTYPES,
    EXTENDED,
    address_of,
    array_at,
    extent,
    may_overlap,
    strides_refusal,
    unsupported_dtype,
)
from interop._op import Buffer, Shape, Spec
from interop._streams import would_wait
from interop._weak import WeakRegistry

NAME = "paddle"
MUTABLE = HAS_VIEWS = True
_SELF = sys.modules["interop._adapters.paddle"]

# Paddle's uint16 is another name for bfloat16.
PADDLE_DTYPE = {
    dtype: getattr(paddle, name)
    for name, dtype in DTYPES.items()
    if name != "uint16" and hasattr(paddle, name)
}
_NUMPY_DTYPE = {theirs: ours for ours, theirs in PADDLE_DTYPE.items()}
_FLOAT8 = {dtype for dtype in EXTENDED if dtype.itemsize == 1}
_CPU = paddle.CPUPlace()
_DETERMINISTIC = "FLAGS_cudnn_deterministic"


@dataclasses.dataclass
class _Import:
    tensor: paddle.Tensor
    form: tuple[Any, ...]


_IMPORTS: WeakRegistry[_Import] = WeakRegistry()


def owns(cls: type) -> bool:
    return issubclass(cls, (paddle.Tensor, paddle.pir.Value))


def _dtype(x: paddle.Tensor) -> np.dtype:
    if x.dtype not in _NUMPY_DTYPE:
        raise unsupported_dtype(x.dtype)
    return _NUMPY_DTYPE[x.dtype]


def _require(dtype: np.dtype) -> None:
    if dtype not in PADDLE_DTYPE:
        raise unsupported_dtype(dtype, "Paddle")


def spec(x: paddle.Tensor) -> Spec:
    return Spec(tuple([None if n < 0 else n for n in x.shape]), _dtype(x))


def _name(place: Any) -> str:
    if place.is_cpu_place() or place.is_cuda_pinned_place():
        return "cpu"
    return f"cuda:{place.gpu_device_id()}" if place.is_gpu_place() else str(place)


def device(x: paddle.Tensor) -> str:
    _refuse_symbol(x)
    return _name(x.place)


def is_symbolic(x: paddle.Tensor) -> bool:
    return isinstance(x, paddle.pir.Value)


def _refuse_symbol(x: paddle.Tensor) -> None:
    if is_symbolic(x):
        raise TypeError(
            "A value of a static Paddle graph has no memory; expected an eager tensor. "
            "Inside the graph, keep the data in Paddle."
        )


def in_cuda_graph(device: str) -> bool:
    return device != "cpu" and paddle.device.is_current_stream_capturing()


def to_host(x: paddle.Tensor) -> np.ndarray:
    if device(x) != "cpu":
        if in_cuda_graph(device(x)):
            raise would_wait()
        x = x.cpu()
    shape, dtype = x.shape, _dtype(x)
    if 0 in shape:
        return np.empty(shape, dtype)
    # `.numpy()` copies, and shows bfloat16 as uint16.
    address, strides = (x.data_ptr(), None) if x.is_dense() and x.is_contiguous() else layout(x)
    # The caller may point its own tensor at other memory, so the view holds on to a second one.
    return array_at(address, shape, dtype, x.detach(), strides)


share = to_host


def host_refusal(array: np.ndarray) -> str | None:
    return strides_refusal(array)


def from_host(array: np.ndarray) -> paddle.Tensor:
    """Not by DLPack: see `adopt`. And NumPy's deleter can deadlock a static graph's threads."""
    _require(array.dtype)
    if not array.size:
        return empty(array.shape, array.dtype, "cpu")[0]
    if not array.flags.c_contiguous:
        strides = [stride // array.itemsize for stride in array.strides]
        flat = array_at(
            address_of(array), (1 + extent(array.shape, strides)[1],), array.dtype, array
        )
        return paddle.as_strided(from_host(flat), list(array.shape), strides)
    if array.dtype in _FLOAT8:
        return from_host(array.view(np.uint8)).view(PADDLE_DTYPE[array.dtype])
    bits = array.view(np.uint16) if array.dtype in EXTENDED else array
    return paddle.Tensor(value=bits, place=_CPU, zero_copy=True)


class _Producer:
    """Reports the CPU as DLPack's device 0. Paddle says None, which consumers refuse."""

    def __init__(self, x: paddle.Tensor) -> None:
        self._x = x

    def block_until_ready(self) -> None:
        synchronize(self._x)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.HOST if self._x.place.is_cpu_place() else self._x.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        if self._x.place.is_cpu_place():
            return self._x.__dlpack__(**{**options, "stream": None})
        # The export waits for the current GPU's stream, whichever GPU holds the tensor.
        with paddle.device.device_guard(f"gpu:{self._x.place.gpu_device_id()}"):
            return self._x.__dlpack__(**options)


def buffer(x: paddle.Tensor) -> Buffer:
    shape, dtype = tuple(x.shape), _dtype(x)
    address, strides = (0, ()) if 0 in shape else layout(x)
    steps = None if 0 in shape or x.is_contiguous() else tuple(strides)
    return Buffer(_SELF, x, address, shape, dtype, len(shape), steps)


def compact(x: paddle.Tensor) -> paddle.Tensor:
    # Not `.contiguous()`, which changes the caller's view in place.
    return x.detach().clone()


def empty(shape: Shape, dtype: np.dtype, device: str) -> tuple[paddle.Tensor, int]:
    _require(dtype)
    place = _CPU if device == "cpu" else paddle.CUDAPlace(gpu_number(device))
    x = paddle.empty(list(shape), PADDLE_DTYPE[dtype], device=place)
    return x, 0 if 0 in shape else x.data_ptr()


def leading(x: paddle.Tensor, shape: Shape) -> paddle.Tensor:
    if 0 in shape:  # Paddle refuses a view of no elements.
        return empty(shape, _dtype(x), device(x))[0]
    return x[: math.prod(shape)].view(list(shape))


def gpu_memory(device: str) -> int | None:
    return paddle.device.cuda.get_device_properties(gpu_number(device)).total_memory


def gpu_number(device: str) -> int:
    if not device.startswith("cuda:"):
        raise ValueError(
            f"The tensor is on {device}; expected the CPU or CUDA. Move it with .cpu() first."
        )
    return int(device.removeprefix("cuda:"))


def is_deterministic() -> bool:
    flags = paddle.base.core.globals()
    return _DETERMINISTIC in flags and bool(flags[_DETERMINISTIC])


def export(x: paddle.Tensor) -> _Producer:
    on_host = device(x) == "cpu"
    x = x.detach().cpu() if on_host else x.detach()
    if 0 not in x.shape and (not x.is_contiguous() or x.data_ptr() % ALIGNMENT):
        x = compact(x)
    return _Producer(x)


def adopt(producer: Any) -> paddle.Tensor:
    """Paddle keeps one deleter for each address, so a second import would leak the first."""
    if not hasattr(producer, "__dlpack__"):
        _require(_dlpack.dtype_of(producer))
        return paddle.from_dlpack(producer)
    kind, gpu = producer.__dlpack_device__()
    stream = None
    if kind == _dlpack.CUDA:
        stream = paddle.device.current_stream(paddle.CUDAPlace(gpu)).stream_base.raw_stream or 1
    capsule = producer.__dlpack__(stream=stream)
    _require(_dlpack.dtype_of(capsule))
    fields = _dlpack.header(capsule)
    address, form = fields.data, (fields.code, fields.bits, fields.shape[: fields.ndim])
    first = _IMPORTS.get(address)
    if first is None:
        first = _IMPORTS.add(address, _Import(paddle.from_dlpack(capsule), form))
    elif first.form != form:
        through = adapter_named("jax")
        return adopt(through.compact(through.adopt(producer)))
    result = first.tensor.detach()
    result._xops_import = first
    return result


def layout(x: paddle.Tensor) -> tuple[int, Sequence[int]]:
    _refuse_symbol(x)
    if not x.is_dense():
        raise TypeError("The tensor is sparse or distributed; expected a dense, local one.")
    size = x.element_size()
    return x.data_ptr(), [stride * size for stride in x.strides]


def convert(x: paddle.Tensor, to: str, dtype: np.dtype, copy: bool) -> paddle.Tensor:
    result = x.detach()
    if to != device(x):
        result = result.cpu() if to == "cpu" else result.cuda(gpu_number(to))
    elif copy and dtype == _dtype(x):
        result = result.clone()
    return result if dtype == _dtype(x) else result.astype(PADDLE_DTYPE[dtype])


def describe(value: object) -> str | None:
    if isinstance(value, paddle.base.core.Place):
        return _name(value)
    return str(value).removeprefix("paddle.") if isinstance(value, paddle.dtype) else None


def gpu_count() -> int:
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def current_gpu() -> int:
    kind, _, gpu = paddle.device.get_device().partition(":")
    return int(gpu) if kind == "gpu" else 0


keeping_current_gpu = contextlib.nullcontext


def synchronize(x: paddle.Tensor) -> None:
    if not is_symbolic(x) and x.place.is_gpu_place():
        paddle.device.synchronize(f"gpu:{x.place.gpu_device_id()}")


def draw_key(like: paddle.Tensor) -> paddle.Tensor:
    # Paddle's bounds are 32-bit.
    return paddle.randint(-(1 << 31), (1 << 31) - 1, [2], "int64")


def key_from(generator: object) -> Any:
    return None


def _no_views(x: paddle.Tensor) -> str | None:
    if is_symbolic(x) or not paddle.in_dynamic_mode():
        return "a static Paddle graph has no views"
    return None


def slice_view(x: paddle.Tensor, index: tuple[int | slice, ...]) -> Any:
    return _no_views(x) or x[index]


def strided_view(
    x: paddle.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Any:
    if any(stride < 0 for stride in strides):
        return "Paddle's as_strided has no negative strides"
    if not (is_symbolic(x) or x.is_contiguous()):
        return NOT_CONTIGUOUS
    if not x.stop_gradient and may_overlap(shape, strides):
        return "Paddle's gradient of an overlapping view does not add up"
    # Paddle counts the offset in bytes, from the start of the allocation.
    return _no_views(x) or paddle.as_strided(
        x, list(shape), list(strides), x.offset + offset * x.element_size()
    )
