"""Every use of JAX's private interface. Each has a public fallback, taken if the call breaks."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from interop._memory import WIDE, aligned_empty


def _blocking_cpu() -> Any:
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


@functools.cache
def host_device() -> Any:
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


DlpackCalls = tuple[int | None, Callable[[Any], jax.Array], Callable[[jax.Array, Any], Any]]
"""`stream`, `adopt(capsule)` and `export(array, stream)`.

What is adopted counts as ready once `stream` has come that far. If that is None, it must be ready.
"""


def _direct_dlpack(device: Any, dlpack: tuple[int, int]) -> DlpackCalls:
    from jaxlib import _jax

    stream = None if device.platform == "cpu" else device.get_stream_for_external_ready_events()
    options = {"device": device, "stream": stream, "copy": False, "dl_device_type": dlpack[0]}
    adopt = functools.partial(_jax.dlpack_managed_tensor_to_buffer, **options)
    return stream, adopt, _jax.buffer_to_dlpack_managed_tensor


def _public_dlpack(device: Any, dlpack: tuple[int, int]) -> DlpackCalls:
    def adopt(capsule: Any) -> jax.Array:
        producer: Any = types.SimpleNamespace(
            __dlpack__=lambda **options: capsule, __dlpack_device__=lambda: dlpack
        )
        with jax.core.eval_context(), jax.enable_x64(True):
            return jax.dlpack.from_dlpack(producer)

    return None, adopt, lambda array, stream: array.__dlpack__(stream=stream)


@functools.cache
def _has_direct_dlpack() -> bool:
    try:
        _, adopt, export = _direct_dlpack(host_device(), (1, 0))
        array = adopt(aligned_empty((1,), np.dtype(np.int64)).__dlpack__())
        return array.dtype == np.int64 and '"dltensor"' in repr(export(array, None))
    except (ImportError, AttributeError, TypeError, RuntimeError):
        return False


def dlpack_calls(device: Any, dlpack: tuple[int, int]) -> DlpackCalls:
    """On an H100 the direct import takes 39 us against 155, and the export 14 against 31."""
    return (_direct_dlpack if _has_direct_dlpack() else _public_dlpack)(device, dlpack)


def dlpack_cpu() -> Any:
    """The device that other frameworks' CPU tensors are adopted on."""
    return host_device() if _has_direct_dlpack() else jax.local_devices(backend="cpu")[0]


def _rewrapped(array: Any) -> jax.Array:
    return type(array)(array.aval, array.sharding, [array], committed=False, _skip_checks=True)


def uncommitted(array: jax.Array) -> jax.Array:
    """`array`, free to follow the arrays that it meets. The fallback leaves it on its device."""
    try:
        return _rewrapped(array)
    except (AttributeError, TypeError):
        return array


def backends_started() -> bool:
    """Whether anyone has started JAX. The fallback knows only of xops's own calls."""
    try:
        from jax._src import xla_bridge

        # The flag itself: its accessor takes a lock, which a forked child may find held.
        return bool(xla_bridge._backends)
    except (ImportError, AttributeError):
        return False
