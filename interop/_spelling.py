"""Reads devices, dtypes and `copy` as any framework spells them."""

import os
import re
import sys
from typing import Any

import numpy as np

from interop._frameworks import Adapter, adapter_named, packages_of
from interop._memory import DTYPES, is_float

_DEVICE = re.compile(r"(?:.*/)?(?:device:)?(cpu|gpu|cuda)(?::(\d+))?", re.IGNORECASE)


def _text(value: object) -> object:
    for name in packages_of(type(value)):
        text = adapter_named(name).describe(value)
        if text is not None:
            return text
    return value


def dtype_name(dtype: Any) -> str:
    text: Any = _text(dtype)
    if isinstance(text, str) and text in DTYPES:
        return text
    try:
        name = np.dtype(text).name
    except TypeError:
        name = ""
    if name not in DTYPES:
        raise TypeError(f"dtype is {dtype!r}; expected a numeric type, such as 'float16'.")
    return name


def read_float_type(dtype: object) -> np.dtype:
    found = DTYPES[dtype_name(dtype)]
    if not is_float(found):
        raise ValueError(
            f"dtype is {found}; expected a float type, since it applies to floating-point leaves "
            "alone. Cast other tensors in their own framework."
        )
    return found


def read_device(device: object, target: Adapter) -> str:
    """`device` as "cpu" or "cuda:N", for a tensor of the framework `target`."""
    text = _text(device)
    if not isinstance(text, str):
        raise TypeError(f"device is {device!r}; expected a device object, or a name like 'cuda:0'.")
    if text == "auto":
        count, rank = target.gpu_count(), os.environ.get("LOCAL_RANK")
        if not count:
            return "cpu"
        # A launcher may show each rank its own GPU alone.
        return f"cuda:{target.current_gpu() if rank is None else int(rank) % count}"
    match = _DEVICE.fullmatch(text)
    if match is None:
        raise ValueError(f"device is {text!r}; expected 'cpu', 'auto' or a GPU such as 'cuda:0'.")
    if match[1].lower() == "cpu":
        return "cpu"
    if text.startswith("/") and "tensorflow" in sys.modules:
        # TensorFlow counts only the GPUs that it has been left.
        match = _DEVICE.fullmatch(adapter_named("tensorflow").describe(text) or "") or match
    count = target.gpu_count()
    if int(match[2] or 0) >= count:
        raise ValueError(
            f"device is {text!r}, but {target.NAME} sees {count} GPUs here. "
            "Use device='auto' for this process's GPU where there is one, and else the CPU."
        )
    return f"cuda:{target.current_gpu() if match[2] is None else int(match[2])}"


def read_copy(copy: Any) -> bool | None:
    if copy is not None and not isinstance(copy, (bool, np.bool_)):
        raise TypeError(f"copy is {copy!r}; expected True, False or None.")
    return None if copy is None else bool(copy)
