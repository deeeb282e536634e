"""JAX arrays and tracers."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from interop import _dlpack, _private_jax, _runtime
from interop._adapters._jax_gradients import is_eager_gradient, with_derivatives
from interop._dispatch import run
from interop._jax_devices import gpu_named, name_of
from interop._memory import EXTENDED, row_major_refusal, row_major_strides
from interop._op import Buffer, Op, Spec

NAME = "jax"
MUTABLE = HAS_VIEWS = False
_SELF: Any = sys.modules[__name__]

_NO_VIEWS = "JAX has no views"
_DETERMINISTIC = re.compile(r"--xla_gpu_(exclude_non)?deterministic_ops(=(true|1))?(\s|$)", re.I)


def owns(cls: type) -> bool:
    return issubclass(cls, jax.Array | jax.core.Tracer)


def spec(x: jax.Array) -> Spec:
    return Spec(x.shape, x.dtype)


def device(x: jax.Array) -> str:
    _refuse_tracer(x)
    return ",".join(sorted({name_of(jax_device) for jax_device in x.sharding.device_set}))


def is_symbolic(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def _refuse_tracer(x: object) -> None:
    if is_symbolic(x):
        raise TypeError(
            "A JAX tracer has no memory and no device; expected a concrete array. "
            "Under jit, vmap or grad, keep the data in JAX."
        )


is_recorded = is_symbolic


def is_deterministic() -> bool:
    return _DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")) is not None


def apply(op: Op, values: Sequence[Any]) -> Sequence[jax.Array]:
    # Without a `vjp` of its own, an op's gradient has a program for each shape in any case.
    if op.vjp is None or not is_eager_gradient(op, values):
        return run(_SELF, op, values)
    try:
        return with_derivatives(apply, op, values)
    except ValueError:
        # A bad value in a tracer does not raise, as under jit. Any other fault raises there too.
        with contextlib.suppress(ValueError):
            return run(_SELF, op, values)
        raise


def buffer(x: jax.Array) -> Buffer:
    order = x.format.layout.major_to_minor if x.ndim > 1 else ()  # type: ignore[attr-defined]
    if list(order) != sorted(order):
        x = compact(x)
    return Buffer(_SELF, x, x.unsafe_buffer_pointer(), x.shape, x.dtype, x.ndim)


def compact(x: jax.Array) -> jax.Array:
    with jax.core.eval_context(), jax.enable_x64(True):
        return jnp.copy(x)


def in_cuda_graph(device: str) -> bool:
    return False


def to_host(x: jax.Array) -> np.ndarray:
    """Every process that holds a part of `x` must call this."""
    _refuse_tracer(x)
    if not (x.sharding.is_fully_addressable or x.is_fully_replicated):
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(x, tiled=True)
    return np.asarray(x)


share = to_host
host_refusal = row_major_refusal


def from_host(array: np.ndarray) -> jax.Array:
    _runtime.start()
    cpu = jax.local_devices(backend="cpu")[0]
    # Where the CPU is JAX's default, the array stays free to follow the arrays that it meets.
    return _private_jax.put(array, make_single_device_sharding(cpu), jax.default_backend() != "cpu")


def export(x: jax.Array) -> Any:
    return x


def adopt(producer: Any) -> jax.Array:
    if isinstance(producer, np.ndarray) and producer.dtype in EXTENDED:
        return from_host(producer)
    kind, gpu = producer.__dlpack_device__()
    if kind == _dlpack.CUDA:
        gpu_named(f"cuda:{gpu}")
    else:
        _runtime.start()
    with jax.core.eval_context(), jax.enable_x64(True):
        return jax.dlpack.from_dlpack(producer)


def layout(x: jax.Array) -> tuple[int, Sequence[int]]:
    _refuse_tracer(x)
    if x.sharding.num_devices > 1:
        raise ValueError(
            "The array is sharded over several devices and has no one address; expected one "
            "device. Pass a shard, as in array.addressable_data(0)."
        )
    return x.unsafe_buffer_pointer(), [s * x.itemsize for s in row_major_strides(x.shape)]


def convert(x: jax.Array, to: str, dtype: np.dtype, copy: bool) -> jax.Array:
    with jax.core.eval_context(), jax.enable_x64(True):
        if to != device(x):
            jax_device = jax.local_devices(backend="cpu")[0] if to == "cpu" else gpu_named(to)
            x = jax.device_put(x, jax_device)
        if x.dtype != dtype:
            return x.astype(dtype)
        # The original may be shared with a framework that overwrites it next.
        return jnp.copy(x).block_until_ready() if copy else x


def describe(value: object) -> str | None:
    return name_of(value) if isinstance(value, jax.Device) else None


def gpu_count() -> int:
    _runtime.start()
    try:
        return 1 + max(
            jax_device.local_hardware_id for jax_device in jax.local_devices(backend="cuda")
        )
    except RuntimeError:
        return 0


def current_gpu() -> int:
    return 0


keeping_current_gpu = contextlib.nullcontext


def synchronize(x: jax.Array) -> None:
    if not is_symbolic(x):
        x.block_until_ready()


def draw_key(like: jax.Array) -> Any:
    return None


def key_from(generator: object) -> Any:
    return None


def slice_view(x: jax.Array, index: tuple[int | slice, ...]) -> str:
    return _NO_VIEWS


def strided_view(x: jax.Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> str:
    return _NO_VIEWS


def call_opaque(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


def vjp(fn: Callable[..., Any], inputs: Sequence[Any], cotangent: Any) -> Sequence[Any]:
    return jax.vjp(fn, *inputs)[1](cotangent)
