"""Every use of JAX's private interface. Each has a public fallback, taken if the call breaks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from interop._memory import WIDE


def _blocking_cpu() -> Any:
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


_client_lock = threading.Lock()


def host_device() -> Any:
    """Two threads must not each make a client: a buffer of one is no use to the other."""
    with _client_lock:
        return _host_device()


@functools.cache
def _host_device() -> Any:
    """The device for host memory.

    JAX's own CPU client hands each call to another thread: 15 us on an idle machine and 100 us
    when the other cores are busy, as they are just after a torch op. A client of our own also
    leaves JAX's backends unstarted, so that a CPU call takes nothing on a GPU.
    """
    try:
        return _blocking_cpu()
    except (ImportError, AttributeError, TypeError):
        return jax.local_devices(backend="cpu")[0]


def _direct_put() -> Callable[[np.ndarray, Any, bool], jax.Array]:
    from jax._src.interpreters.pxla import batched_device_put

    def put(array: np.ndarray, sharding: Any, committed: bool) -> jax.Array:
        aval = jax.core.ShapedArray(array.shape, array.dtype)
        return batched_device_put(aval, sharding, [array], list(sharding.device_set), committed)

    return put


def _public_put(array: np.ndarray, sharding: Any, committed: bool) -> jax.Array:
    with jax.core.eval_context(), jax.default_device(*sharding.device_set):
        return jax.device_put(array, sharding if committed else None, may_alias=True)


@functools.cache
def _chosen_put() -> Callable[[np.ndarray, Any, bool], jax.Array]:
    try:
        put = _direct_put()
        put(np.zeros(1, np.float32), jax.sharding.make_single_device_sharding(host_device()), True)
    except (ImportError, AttributeError, TypeError):
        return _public_put
    return put


def put(array: np.ndarray, sharding: Any, committed: bool) -> jax.Array:
    """`jax.device_put` in 9 us against 75. On the CPU it shares aligned memory."""
    if array.dtype not in WIDE:
        return _chosen_put()(array, sharding, committed)
    with jax.enable_x64(True):
        return _chosen_put()(array, sharding, committed)


def _rewrapped(array: Any) -> jax.Array:
    return type(array)(array.aval, array.sharding, [array], committed=False, _skip_checks=True)


def uncommitted(array: jax.Array) -> jax.Array:
    """`array`, free to follow the arrays that it meets. The fallback leaves it on its device."""
    try:
        return _rewrapped(array)
    except (AttributeError, TypeError):
        return array


@contextlib.contextmanager
def explicit_x64_only() -> Iterator[None]:
    """JAX's 32-bit defaults, but 64-bit arrays keep their type. The public switch is global."""
    try:
        from jax._src.config import explicit_x64_dtypes
    except ImportError as error:
        raise NotImplementedError("this JAX has no other mode that keeps them") from error
    with jax.enable_x64(False), explicit_x64_dtypes("allow"):
        yield


def backends_started() -> bool:
    """Whether anyone has started JAX. The fallback knows only of xops's own calls."""
    try:
        from jax._src import xla_bridge

        # The flag itself: its accessor takes a lock, which a forked child may find held.
        return bool(xla_bridge._backends)
    except (ImportError, AttributeError):
        return False
