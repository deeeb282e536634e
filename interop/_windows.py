"""Parts of a tensor's memory as arrays of their own, with no copy, on the host or on a device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._memory import (
    ALIGNMENT,
    address_of,
    aligned_copy,
    array_at,
    row_major_strides,
    shareable,
)
from interop._op import Buffer

Memory = Any
"""A NumPy array or a `Buffer`."""


def is_row_major(x: Memory) -> bool:
    return x.strides is None if isinstance(x, Buffer) else x.flags.c_contiguous


def row_major_copy(x: Buffer) -> Buffer:
    """Made by the tensor's own framework."""
    x.was_used = True
    return x.adapter.buffer(x.adapter.compact(x.tensor))


def row_windows(x: Memory, rows: int, dtype: np.dtype) -> tuple[Memory, Memory, int]:
    """`x` as a table of `rows` rows of `dtype`: its first rows, its last, and the row they end at.

    Each window has the largest power of two that fits, so together they cover the table.
    """
    if type(x) is not Buffer:
        x = shareable(x) if x.flags.c_contiguous else aligned_copy(x)
        table, size = x.reshape(rows, -1).view(dtype), 1 << rows.bit_length() - 1
        return table[:size], table[-size:], rows
    if x.strides is not None or x.address % dtype.itemsize:
        x = row_major_copy(x)
    row_bytes = math.prod(x.shape) // rows * x.dtype.itemsize
    size = 1 << rows.bit_length() - 1
    if not ALIGNMENT % row_bytes:
        # Narrow rows go on to the end of their cache line, which aligns the last window.
        rows += -(x.address + rows * row_bytes) % ALIGNMENT // row_bytes
        if rows > 2 * size or rows * row_bytes <= ALIGNMENT:
            size = 1 << rows.bit_length() - 1
    shape = (size, row_bytes // dtype.itemsize)
    first = x.view(x.address, shape, dtype)
    if size == rows:
        return first, first, rows
    address = x.address + (rows - size) * row_bytes
    step = row_bytes if ALIGNMENT % row_bytes else 0
    return first, x.view(address, shape, dtype, step), rows


def placement(x: Memory) -> tuple[int, Sequence[int]]:
    """The address of the first element, and the strides in bytes."""
    if not isinstance(x, Buffer):
        return address_of(x), x.strides
    return x.address, x.strides or tuple(s * x.dtype.itemsize for s in row_major_strides(x.shape))


def memory_at(x: Memory, address: int, count: int, dtype: np.dtype) -> Memory:
    """`count` elements from `address` on, in the memory that `x` keeps alive."""
    if isinstance(x, Buffer):
        return x.view(address, (count,), dtype)
    return array_at(address, (count,), dtype, x)
