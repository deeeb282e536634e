"""The one choice of path. Gradients and graphs are the adapters' part."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from interop import _cpu, _device, _jit
from interop._frameworks import PLAIN, Adapter, adapter_named, adapter_of, adapter_of_type
from interop._op import Op, Tensor
from interop._trees import is_traced

Path = Callable[[Adapter, Any, Op, Sequence[Any]], Sequence[Tensor]]


def _wants_device_path() -> bool:
    setting = os.environ.get("XOPS_PATH", "")
    if setting.strip().lower() not in ("", "auto", "device"):
        raise ValueError(f"XOPS_PATH is {setting!r}; expected 'device' or 'auto'. Or unset it.")
    return setting.strip().lower() == "device"


device_path_on_cpu = _wants_device_path()


def choose_path(device: str | None) -> Path:
    """How to run a call on `device`. That is None inside a trace and on a mesh."""
    if device is None:
        return _jit.run
    return _cpu.run if device == "cpu" and not device_path_on_cpu else _device.run


def run(backend: Adapter, op: Op, values: Sequence[Any]) -> Sequence[Tensor]:
    """Runs `op` now and records no gradient. The results are tensors of `backend`."""
    device: str | None = "cpu"
    if backend.NAME == "jax":
        device = _jit.device_outside_jit(op, values)
    else:
        for value in values:
            if adapter_of_type(type(value)) is backend:
                device = backend.device(value)
                break
    return choose_path(device)(backend, device, op, values)


def _backend_for_numpy(values: Sequence[Any]) -> Adapter:
    """NumPy, unless only a graph can hold the results."""
    for value in values:
        if type(value) in (list, tuple) and is_traced(value):
            return adapter_named("jax")
        adapter = None if type(value) in PLAIN else adapter_of(value)
        if adapter is not None and adapter.is_symbolic(value):
            return adapter
    return adapter_named("numpy")


def apply(op: Op, values: Sequence[Any]) -> Sequence[Tensor]:
    """Runs `op` in the caller's mode. The results have the first value's framework and device."""
    backend = adapter_of(values[0])
    if backend is None or backend.NAME == "numpy":
        backend = _backend_for_numpy(values)
    return backend.apply(op, values)
