"""DLPack capsules, written by hand: any shape and dtype over any memory, with no framework's op."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._cache import bounded
from interop._memory import DTYPES, EXTENDED, array_at, row_major_strides

CPU, CUDA = 1, 2
"""DLPack's device types."""
HOST = (CPU, 0)

_NAME = b"dltensor"
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_TYPES = {d: (EXTENDED.get(d) or _KINDS[d.kind], 8 * d.itemsize) for d in DTYPES.values()}
_DTYPES = {code: dtype for dtype, code in _TYPES.items()}


class _Managed(ctypes.Structure):
    """`DLManagedTensor`, with its `DLTensor` laid out in place."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_POINTER = ctypes.c_void_p
_SIZE = ctypes.sizeof(_Managed)
_HEADER = ctypes.POINTER(_Managed)
_open = _python_api("PyCapsule_GetPointer", _HEADER, ctypes.py_object, ctypes.c_char_p)
_seal = _python_api("PyCapsule_New", ctypes.py_object, _POINTER, ctypes.c_char_p, _POINTER)
_allocate = _python_api("PyMem_RawMalloc", _HEADER, ctypes.c_size_t)
# As a deleter, this frees the header alone, from any thread and without the GIL.
_FREE = ctypes.cast(ctypes.pythonapi.PyMem_RawFree, _POINTER)


def header(capsule: object) -> Any:
    """The fields of an unconsumed capsule. Valid while the capsule lives."""
    return _open(capsule, _NAME)[0]


class Layout:
    """A row-major shape and a dtype. Keep it until its capsules have been consumed."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, device: tuple[int, int]) -> None:
        sizes = ctypes.c_int64 * len(shape)
        self._header = _Managed(
            None,
            device,
            len(shape),
            *_TYPES[dtype],
            1,
            sizes(*shape),
            sizes(*row_major_strides(shape)),
            deleter=_FREE,
        )

    def capsule(self, address: int) -> object:
        """A capsule that owns nothing: the caller keeps the memory alive."""
        block = _allocate(_SIZE)
        block[0] = self._header
        block[0].data = address
        return _seal(block, _NAME, None)

    def impose(self, capsule: object, offset: int = 0) -> object:
        """Makes a capsule of JAX or TensorFlow show its memory this way, from byte `offset`."""
        theirs, ours = _open(capsule, _NAME)[0], self._header
        theirs.ndim, theirs.shape, theirs.strides = ours.ndim, ours.shape, ours.strides
        theirs.code, theirs.bits = ours.code, ours.bits
        if offset:
            theirs.data += offset
        return capsule


layout = bounded(1024)(Layout)


def to_capsule(array: np.ndarray) -> object:
    """A capsule of a writable array, bfloat16 and float8 included."""
    code = EXTENDED.get(array.dtype)
    if code is None:
        return array.__dlpack__()
    capsule = array.view(f"u{array.itemsize}").__dlpack__()
    header(capsule).code = code
    return capsule


def dtype_of(capsule: object) -> np.dtype:
    fields = header(capsule)
    return _DTYPES[fields.code, fields.bits]


def to_array(capsule: object) -> np.ndarray:
    """A writable array over a row-major capsule. `np.from_dlpack` has no bfloat16."""
    fields = header(capsule)
    return array_at(fields.data, fields.shape[: fields.ndim], dtype_of(capsule), capsule)
