"""Questions about any framework's tensors."""

from typing import Any

import numpy as np

from interop._frameworks import adapter_for
from interop._memory import array_at
from interop._op import Tensor
from interop._trees import tensors_inside

# Exact overlap is NP-hard in general. Ordinary views are settled in a few steps.
_MOST_WORK = 1 << 20


def framework_of(x: Tensor) -> str:
    """One of "numpy", "jax", "torch", "paddle" and "tensorflow". A list counts as NumPy.

    >>> interop.framework_of(np.zeros(3))
    'numpy'
    """
    return "numpy" if isinstance(x, list) else adapter_for("x", x).NAME


def device_of(x: Tensor) -> str:
    """Where `x` lies, as "cpu" or "cuda:0". The GPUs of a sharded array are joined by commas.

    >>> interop.device_of(np.zeros(3))
    'cpu'
    """
    return "cpu" if isinstance(x, list) else adapter_for("x", x).device(x)


def _footprint(name: str, x: Tensor) -> np.ndarray:
    """An array with the addresses of `x`. It is never read, so they may be a GPU's."""
    adapter = adapter_for(name, x)
    spec = adapter.spec(x)
    if 0 in spec.shape:
        return np.empty(0)
    address, strides = adapter.layout(x)
    return array_at(address, spec.shape, np.dtype(f"V{spec.dtype.itemsize}"), x, strides)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors, of any frameworks, have a byte in common.

    >>> x = np.arange(6)
    >>> interop.shares_memory(x, x[3:]), interop.shares_memory(x[::2], x[1::2])
    (True, False)
    """
    first, second = _footprint("a", a), _footprint("b", b)
    try:
        return device_of(a) == device_of(b) and bool(np.shares_memory(first, second, _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def synchronize(tree: Any) -> Any:
    """Waits until every tensor in a nest has been computed, and returns the nest.

    >>> interop.synchronize({"x": np.zeros(1)})
    {'x': array([0.])}
    """
    for x in tensors_inside(tree):
        adapter_for("x", x).synchronize(x)
    return tree
