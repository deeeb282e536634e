"""How much memory this process and its devices have."""

import contextlib
from pathlib import Path
from typing import Any

import jax
import psutil

from interop._op import Buffer

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int:
    """The most bytes that this process could hold: the machine's, or a lower limit set on it."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits += [psutil.Process().rlimit(r)[0] for r in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)


def memory_beside(array: Any) -> int | None:
    """The bytes of memory on the devices that hold `array`; None where that is unknown."""
    if isinstance(array, Buffer):
        if array.adapter.NAME == "jax":
            return memory_beside(array.tensor)
        where = array.adapter.device(array.tensor)
        return host_memory() if where == "cpu" else array.adapter.gpu_memory(where)
    if isinstance(array, jax.core.Tracer):
        return None
    if not isinstance(array, jax.Array):
        return host_memory() if hasattr(array, "__array__") else None
    sharding: Any = array.sharding
    device = next(iter(sharding.addressable_devices))
    if device.platform == "cpu":
        return host_memory() * len({d.process_index for d in sharding.device_set})
    # Some allocators report a limit of 0.
    return (device.memory_stats() or {}).get("bytes_limit", 0) * sharding.num_devices or None
