"""The state of this process: whether JAX has started, and whether it has forked since."""

import os
import threading

import jax

from interop import _private_jax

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


def start(gpu: int | None = None) -> None:
    """Call before JAX first works for another framework's tensor, which lies on `gpu`."""
    global _used
    refuse_if_forked()
    with _lock:
        if not _private_jax.backends_started():
            # Otherwise JAX takes 75% of each GPU, beside a framework that needs it.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            if gpu is not None and "LOCAL_RANK" in os.environ:
                _start_on_one_gpu(gpu)
        _used = True


def _start_on_one_gpu(gpu: int) -> None:
    """JAX opens a context on every GPU that it sees, and a rank should keep to its own."""
    setting = "jax_cuda_visible_devices"
    if jax.config.values.get(setting) != "all":
        return
    jax.config.update(setting, str(gpu))
    try:
        jax.local_devices()
    finally:
        jax.config.update(setting, "all")
