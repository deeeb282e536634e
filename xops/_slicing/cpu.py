"""The slices' shortcut for host memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from interop._extend import ALIGNMENT, KNOWN, address_of, array_at, prepare_on_cpu, remembered
from xops._checks import SURELY_FITS
from xops._slicing import memory


def _prepare(signature: Any, *args: Any) -> tuple[Any, ...] | None:
    found = memory.plan(signature, *args)
    # A large copy must first be checked against the memory that there is.
    if found is None or (found[1].tuning.reads or 0) > SURELY_FITS:
        return None
    lead, call = found
    return lead, call.arrays[0].shape, call.arrays[0].dtype, prepare_on_cpu(call)


def copy_part(part_of: Callable[..., memory.Part], x: Any, *args: Any) -> list[np.ndarray] | None:
    """`memory.copy_part` with its program remembered: 36 us against 47 for a small select."""
    if type(x) is not np.ndarray or x.dtype not in KNOWN:
        return None
    address = address_of(x)
    found = remembered(_prepare, (part_of, x.shape, x.strides, x.dtype, address % ALIGNMENT), *args)
    if found is None:
        return None
    lead, shape, word, run = found
    return run(array_at(address - lead, shape, word, x))
