"""NumPy arrays, and the lists that count as such."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from interop._dispatch import run
from interop._dlpack import to_array
from interop._frameworks import NOT_CONTIGUOUS, Adapter
from interop._memory import (
    address_of,
    aligned_copy,
    aligned_empty,
    array_at,
    row_major_refusal,
    writable_alias,
)
from interop._op import Buffer, Op, Shape, Spec
from interop._streams import NO_STREAM, Stream

NAME = "numpy"
MUTABLE = HAS_VIEWS = True
_SELF: Adapter = sys.modules[__name__]


def owns(cls: type) -> bool:
    return issubclass(cls, np.ndarray | np.number | np.bool_) or (
        issubclass(cls, np.generic) and not issubclass(cls, np.flexible)
    )


def spec(x: np.ndarray) -> Spec:
    return Spec(x.shape, x.dtype.newbyteorder("="))


def device(x: np.ndarray) -> str:
    return "cpu"


def is_symbolic(x: np.ndarray) -> bool:
    return False


is_recorded = is_symbolic


def is_deterministic() -> bool:
    return False


def apply(op: Op, values: Sequence[Any]) -> Sequence[np.ndarray]:
    return run(_SELF, op, values)


def buffer(x: np.ndarray) -> Buffer:
    x = to_host(x)
    strides = None if x.flags.c_contiguous else x.strides
    return Buffer(_SELF, x, address_of(x), x.shape, x.dtype, x.ndim, strides)


compact = aligned_copy


def stream(device: str) -> Stream:
    return NO_STREAM


def empty(shape: Shape, dtype: np.dtype, device: str) -> tuple[np.ndarray, int]:
    array = aligned_empty(shape, dtype)
    return array, address_of(array)


def in_cuda_graph(device: str) -> bool:
    return False


def gpu_memory(device: str) -> int | None:
    return None


def _plain(x: np.ndarray) -> np.ndarray:
    """Without its subclass: a matrix would keep two axes."""
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask. Pass array.filled(value).")
    return np.asarray(x)


def to_host(x: np.ndarray) -> np.ndarray:
    if type(x) is not np.ndarray:
        x = _plain(x)
    return x if x.dtype.isnative else aligned_copy(x)


share = to_host


def host_refusal(array: np.ndarray) -> str | None:
    return None


def from_host(array: np.ndarray) -> np.ndarray:
    return array


def export(x: np.ndarray) -> Any:
    x = to_host(x)
    return aligned_copy(x) if row_major_refusal(x) else writable_alias(x)


def adopt(producer: Any) -> np.ndarray:
    return to_array(producer)


def layout(x: np.ndarray) -> tuple[int, Sequence[int]]:
    # A scalar has no lasting address.
    return address_of(x) if isinstance(x, np.ndarray) else id(x), x.strides


def convert(x: np.ndarray, device: str, dtype: np.dtype, copy: bool) -> np.ndarray:
    return aligned_copy(to_host(x), dtype) if copy or spec(x).dtype != dtype else x


def describe(value: object) -> str | None:
    return None


def gpu_count() -> int:
    return 0


def current_gpu() -> int:
    return 0


keeping_current_gpu = contextlib.nullcontext


def synchronize(x: np.ndarray) -> None:
    pass


def draw_key(like: np.ndarray) -> Any:
    return np.frombuffer(np.random.bytes(8), np.uint32)  # noqa: NPY002  np.random.seed governs it.


def key_from(generator: object) -> Any:
    if not isinstance(generator, np.random.Generator | np.random.RandomState):
        return None
    return np.frombuffer(generator.bytes(8), np.uint32)


def slice_view(x: np.ndarray, index: tuple[int | slice, ...]) -> np.ndarray | str:
    if not isinstance(x, np.ndarray):
        return "a NumPy scalar has no memory to share"
    # The ellipsis keeps a single element a view.
    return (x if type(x) is np.ndarray else _plain(x))[(*index, ...)]


def strided_view(
    x: np.ndarray, shape: Sequence[int], strides: Sequence[int], offset: int
) -> np.ndarray | str:
    if not isinstance(x, np.ndarray):
        return "a NumPy scalar has no memory to share"
    if not _plain(x).flags.c_contiguous:
        return NOT_CONTIGUOUS
    view = array_at(
        address_of(x) + offset * x.itemsize, shape, x.dtype, x, [s * x.itemsize for s in strides]
    )
    view.flags.writeable = x.flags.writeable
    return view


def call_opaque(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)
