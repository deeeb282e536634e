"""Slices of host memory. Any layout is a pattern over flat memory, so no input is copied first."""

import numpy as np

from interop._cache import bounded
from interop._host import run_on_host
from interop._memory import ALIGNMENT, address_of, aligned_copy, array_at, extent
from xops._kernels import slicing as kernels
from xops._slicing.bounds import offsets

_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
Sizes = tuple[int, ...]


@bounded(1024)
def _geometry(
    shape: Sizes, strides: Sizes, part_shape: Sizes, part_strides: Sizes, itemsize: int
) -> tuple[int, int, int, Sizes]:
    low, high = extent(shape, strides)
    steps = [s // itemsize if n > 1 else 0 for n, s in zip(part_shape, part_strides, strict=True)]
    return low, high + itemsize, extent(part_shape, part_strides)[0], tuple(steps)


def in_whole_elements(x: np.ndarray) -> np.ndarray:
    """`x`, or a copy if its elements do not lie on multiples of their size."""
    size = x.itemsize
    if x.flags.aligned and x.dtype.alignment == size:
        return x
    return aligned_copy(x) if any(n % size for n in (address_of(x), *x.strides)) else x


def copy_of(x: np.ndarray, part: np.ndarray) -> np.ndarray:
    """A compact copy of `part`, a view of `x` that is not empty."""
    size = x.itemsize
    low, high, part_low, steps = _geometry(x.shape, x.strides, part.shape, part.strides, size)
    address = address_of(x)
    # XLA shares only aligned memory. The few bytes that this adds at each end are never read.
    start = (address + low) & -ALIGNMENT
    count = ((address + high - start + ALIGNMENT - 1) & -ALIGNMENT) // size
    memory = array_at(start, (count,), _WORDS.get(size, x.dtype), x)
    first = offsets((address_of(part) + part_low - start) // size, 2 * count)
    return run_on_host(kernels.strided, (memory, first), (part.shape, steps), None, x.dtype)[0]
