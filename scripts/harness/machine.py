"""What a run ran on, and what it used."""

import contextlib
import ctypes
import gc
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cpuinfo
import jax
import psutil

import xops
from harness import native
from interop import _dispatch


def path_on(device: str) -> str:
    """Which of xops's paths serves `device`: "device", or the CPU's own, "cpu"."""
    return "device" if device == "gpu" or _dispatch.device_path_on_cpu else "cpu"


def heading(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{hardware(machine)}; Python {machine['python']}; {versions}"


def hardware(machine: dict[str, Any]) -> str:
    if machine["gpu"]:
        return machine["gpu"]
    # Files from before XOPS_PATH have no "path".
    path = ", on the device path (XOPS_PATH=device)" * (machine.get("path") == "device")
    return f"{machine['cpu']}, {machine['cores']} cores{path}"


def describe(device: str, frameworks: Sequence[str]) -> dict[str, Any]:
    names = [name for name in dict.fromkeys(["jax", *frameworks]) if native.is_installed(name)]
    return {
        "device": device,
        "path": path_on(device),
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.processor()),
        "cores": os.cpu_count(),
        "gpu": jax.devices()[0].device_kind if device == "gpu" else None,
        "python": platform.python_version(),
        "versions": {"xops": xops.__version__, **{name: native.version(name) for name in names}},
    }


def load_during(fn: Callable[[], object]) -> float:
    """The share of the cores' time that other programs, or a virtual machine's host, took."""

    def others() -> float:
        spent = psutil.cpu_times()
        busy = sum(getattr(spent, name, 0) for name in ("user", "nice", "system", "steal"))
        return busy - time.process_time()

    before, start = others(), time.perf_counter()
    fn()
    # The system counts in hundredths of a second, which would show as load in a very short race.
    seconds = max(time.perf_counter() - start, 0.2) * (os.cpu_count() or 1)
    return max(0.0, (others() - before) / seconds)


def resident() -> int:
    return int(psutil.Process().memory_info().rss)


def release_free_memory() -> None:
    """Makes glibc give back what it holds, so that the next call's needs show."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def peak_growth(fn: Callable[[], object]) -> int:
    """The most that resident memory rose during `fn`, sampled each millisecond."""
    done, seen = threading.Event(), [resident()]

    def watch() -> None:
        while not done.wait(0.001):
            seen.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        _held = fn()
        seen.append(resident())
    finally:
        done.set()
        watcher.join()
    return max(seen) - seen[0]


@contextlib.contextmanager
def compiles() -> Iterator[list[float]]:
    """A list that gains the seconds of each program that XLA compiles."""
    seen: list[float] = []

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            seen.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
