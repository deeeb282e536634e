"""Host memory as NumPy sees it: element types, alignment, and arrays over raw addresses."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

ALIGNMENT = 64
"""Below this, XLA copies silently and TensorFlow aborts the process."""

CUDA_ALIGNMENT = 16
"""What XLA asks of an argument on a GPU."""

XLA_ALIGNMENT = 256
"""What its kernels assume of results and temporaries there. Every CUDA allocator gives as much."""

# NumPy copies into huge pages from here, and XLA never: 20 ms against 50 for 69 MB.
_STAGED_FROM = 4 << 20

# NumPy's own DLPack export does not know these types. The values are DLPack's type codes.
EXTENDED = {
    np.dtype(jnp.bfloat16): 4,
    np.dtype(jnp.float8_e4m3fn): 10,
    np.dtype(jnp.float8_e5m2): 12,
}

_NATIVE = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
DTYPES = {dtype.name: dtype for dtype in (*map(np.dtype, _NATIVE), *EXTENDED)}
"""Every element type that crosses between frameworks, by name."""

KNOWN = frozenset(DTYPES.values())

WIDE = frozenset(DTYPES[name] for name in ("int64", "uint64", "float64", "complex128"))
"""What JAX narrows outside 64-bit mode."""


def is_float(dtype: np.dtype) -> bool:
    return dtype in EXTENDED or getattr(dtype, "kind", "") == "f"


def is_inexact(dtype: np.dtype) -> bool:
    return is_float(dtype) or getattr(dtype, "kind", "") == "c"


def unsupported_dtype(dtype: object, framework: str = "xops") -> TypeError:
    return TypeError(
        f"{framework} cannot take a tensor of dtype {dtype}; expected bool, an integer, a float "
        "or a complex type that it has. Cast the tensor first."
    )


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % ALIGNMENT)


def aligned_copy(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """A row-major, aligned, writable copy in native byte order: every framework can share it."""
    copy = aligned_empty(array.shape, array.dtype.newbyteorder("=") if dtype is None else dtype)
    np.copyto(copy, array, casting="unsafe")
    return copy


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and highest offset that a non-empty strided pattern reaches."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False if each stride clears all that the smaller ones reach, as in any slice or transpose."""
    reach = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


class _AnyMemory(ctypes.Array):
    """Exposes any address as a writable buffer. One type serves all sizes: ctypes keeps each."""

    _type_ = ctypes.c_char
    _length_ = 1 << 56
    owner: object


def array_at(
    address: int,
    shape: Sequence[int],
    dtype: np.dtype,
    owner: object,
    strides: Sequence[int] | None = None,
) -> np.ndarray:
    """A writable array over memory that `owner` keeps alive. Strides are in bytes."""
    if 0 in shape:
        return aligned_empty(shape, dtype)
    below = 0 if strides is None else -extent(shape, strides)[0]
    memory: Any = _AnyMemory.from_address(address - below)
    memory.owner = owner
    return np.ndarray(shape, dtype, memory, below, strides)


def writable_alias(array: np.ndarray) -> np.ndarray:
    """`array` without its read-only flag, which DLPack before 1.0 cannot carry."""
    if array.flags.writeable:
        return array
    return array_at(address_of(array), array.shape, array.dtype, array, array.strides)


def strides_refusal(array: np.ndarray) -> str | None:
    """Why a framework that counts forward strides in elements cannot share `array`."""
    if not array.dtype.isnative:
        return "its byte order is not this machine's"
    if not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        return "its elements are not aligned"
    if any(stride < 0 for stride in array.strides):
        return "it has a negative stride"
    return None


def row_major_refusal(array: np.ndarray) -> str | None:
    """Why a framework that holds only aligned row-major data cannot share `array`."""
    if not array.dtype.isnative:
        return "its byte order is not this machine's"
    if not array.flags.c_contiguous:
        return "it is not contiguous in row-major order"
    if address_of(array) % ALIGNMENT:
        return f"its address is not a multiple of {ALIGNMENT} bytes"
    return None


def shareable(array: np.ndarray) -> np.ndarray:
    """`array`, or a copy if it is large and XLA would have to make one."""
    if array.nbytes < _STAGED_FROM or not row_major_refusal(array):
        return array
    return aligned_copy(array)
