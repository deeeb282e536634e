"""The state of this process: starting JAX, surviving a fork, and its devices and memory."""

import contextlib
import functools
import os
import threading
from pathlib import Path
from typing import Any

import jax
import psutil

from interop import _private_jax
from interop._op import Buffer

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_lock = threading.Lock()
_used = False
forked = False


def _after_fork() -> None:
    global forked
    forked = _used or _private_jax.backends_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def refuse_if_forked() -> None:
    """XLA's threads do not survive a fork, and a call that needs them would wait for ever."""
    if forked:
        raise RuntimeError(
            "xops cannot run in a process that was forked after its parent ran JAX. Start workers "
            "with 'spawn' or 'forkserver', as in DataLoader(..., multiprocessing_context='spawn')."
        )


def start(card: int | None = None) -> None:
    """Call before JAX first works for another framework's tensor, which lies on GPU `card`."""
    global _used
    refuse_if_forked()
    with _lock:
        if not _private_jax.backends_started():
            # Otherwise JAX takes 75% of each card, beside a framework that needs it.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            if card is not None and "LOCAL_RANK" in os.environ:
                _start_on_one_card(card)
        _used = True


def _start_on_one_card(card: int) -> None:
    """JAX opens a context on every card that it sees, and a rank should keep to its own."""
    setting = "jax_cuda_visible_devices"
    if jax.config.values.get(setting) != "all":
        return
    jax.config.update(setting, str(card))
    try:
        jax.local_devices()
    finally:
        jax.config.update(setting, "all")


def host_memory() -> int:
    """The most bytes that this process could hold: the machine's, or a lower limit set on it."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits += [psutil.Process().rlimit(r)[0] for r in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)


def name_of(place: Any) -> str:
    if place.platform == "cpu":
        return "cpu"
    return f"{'cuda' if place.platform == 'gpu' else place.platform}:{place.local_hardware_id}"


@functools.lru_cache(64)
def _one_device(sharding: Any) -> str | None:
    on_mesh = isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.axis_names
    return None if on_mesh or sharding.num_devices > 1 else name_of(*sharding.device_set)


def device_name(array: jax.Array) -> str | None:
    """None for an array on a mesh."""
    return _one_device(array.sharding)


def gpu_named(name: str) -> Any:
    """The JAX device for "cuda:N"."""
    card = int(name.removeprefix("cuda:"))
    start(card)
    try:
        cards = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise ValueError(
            f"The tensor is on cuda:{card}, but this JAX has no CUDA backend. Install xops with "
            "the extra for your driver, '.[cuda12]' or '.[cuda13]', or move the tensor to the CPU."
        ) from error
    for place in cards:
        if place.local_hardware_id == card:
            return place
    raise ValueError(
        f"The tensor is on cuda:{card}, but JAX was started on {', '.join(map(name_of, cards))} "
        "alone. Keep each rank to its own card, or call jax.devices() before xops."
    )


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
