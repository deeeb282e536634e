"""JAX arrays and tracers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, make_single_device_sharding

from interop import _private_jax, _runtime
from interop._cache import bounded
from interop._dispatch import compute_on_host, device_value, is_general, snapshot
from interop._jit import run_on_device, run_traced
from interop._lists import is_traced
from interop._memory import EXTENDED, WIDE, row_major_refusal, row_major_strides
from interop._op import Op, Spec

NAME = "jax"
MUTABLE = False

_NO_VIEWS = "JAX has no views"
_DLPACK_CUDA = 2


def owns(cls: type) -> bool:
    return issubclass(cls, jax.Array | jax.core.Tracer)


def spec(x: jax.Array) -> Spec:
    return Spec(x.shape, x.dtype)


def _name(place: Any) -> str:
    if place.platform == "cpu":
        return "cpu"
    return f"{'cuda' if place.platform == 'gpu' else place.platform}:{place.local_hardware_id}"


def device(x: jax.Array) -> str:
    _refuse_tracer(x)
    return ",".join(sorted({_name(place) for place in x.sharding.device_set}))


def is_symbolic(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def _refuse_tracer(x: object) -> None:
    if is_symbolic(x):
        raise TypeError(
            "A JAX tracer has no memory and no device; expected a concrete array. "
            "Under jit, vmap or grad, keep the data in JAX."
        )


def _on_host(x: jax.Array) -> bool:
    return _is_one_cpu(x.sharding)


@bounded(64)
def _is_one_cpu(sharding: Any) -> bool:
    on_mesh = isinstance(sharding, NamedSharding) and sharding.mesh.axis_names
    return sharding.num_devices == 1 and not on_mesh and _name(*sharding.device_set) == "cpu"


def _traced_value(arg: Any) -> Any:
    if is_symbolic(arg) or (isinstance(arg, jax.Array) and not _on_host(arg)):
        return arg
    # Plans read host values as NumPy's. JAX's own cannot change, so they need no copy.
    return to_host(arg) if isinstance(arg, jax.Array) else snapshot(arg)


def _beside(arg: Any, data: jax.Array, where: str) -> Any:
    """A lesser argument for a kernel that runs where `data` lies."""
    if isinstance(arg, jax.Array):
        shared = arg.sharding.device_set & data.sharding.device_set
        if arg.sharding.device_set == data.sharding.device_set or not arg.is_fully_addressable:
            return arg
        if _on_host(arg):
            return to_host(arg)
        if shared or not arg.committed:
            return arg
    elif where == "cpu":
        return snapshot(arg)
    return device_value(arg, where)


def apply(op: Op, args: Sequence[Any]) -> Sequence[jax.Array]:
    data = None
    for arg in args:
        if arg is None or type(arg) is int:
            continue
        if is_traced(arg):
            with jax.disable_jit(False):
                return run_traced(op.plan(*map(_traced_value, args)))
        if data is None and isinstance(arg, jax.Array):
            data = arg
    assert data is not None
    narrow = op.indices and not jax.enable_x64.value
    if _on_host(data) and not is_general():
        results = list(compute_on_host(op, args))
        for i in op.indices if narrow else ():
            results[i : i + 1] = [r.astype(np.int32) for r in results[i : i + 1]]
        return [_put(result, data.sharding, data.committed) for result in results]
    where = device(data)
    outputs = run_on_device(op.plan(*[_beside(arg, data, where) for arg in args]), op.x64)
    with jax.enable_x64(True), jax.core.eval_context():
        return [
            r.astype(np.int32) if narrow and i in op.indices else r for i, r in enumerate(outputs)
        ]


def to_host(x: jax.Array) -> np.ndarray:
    _refuse_tracer(x)
    return np.asarray(x)


host_refusal = row_major_refusal


def _put(array: np.ndarray, sharding: Any, committed: bool) -> jax.Array:
    with jax.enable_x64(True) if array.dtype in WIDE else contextlib.nullcontext():
        return _private_jax.host_put()(array, sharding, committed)


def from_host(array: np.ndarray) -> jax.Array:
    _runtime.start()
    cpu = jax.local_devices(backend="cpu")[0]
    # Where the CPU is JAX's default, the array stays free to follow the arrays that it meets.
    return _put(array, make_single_device_sharding(cpu), jax.default_backend() != "cpu")


def export(x: jax.Array) -> Any:
    return x


def _gpu(card: int) -> Any:
    _runtime.start(card)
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
        f"The tensor is on cuda:{card}, but JAX was started on {', '.join(map(_name, cards))} "
        "alone. Keep each rank to its own card, or call jax.devices() before xops."
    )


def adopt(producer: Any) -> jax.Array:
    if isinstance(producer, np.ndarray) and producer.dtype in EXTENDED:
        return from_host(producer)
    kind, card = producer.__dlpack_device__()
    if kind == _DLPACK_CUDA:
        _gpu(card)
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
            place = jax.local_devices(backend="cpu")[0] if to == "cpu" else _gpu(int(to[5:]))
            x = jax.device_put(x, place)
        if x.dtype != dtype:
            return x.astype(dtype)
        # The original may be shared with a framework that overwrites it next.
        return jnp.copy(x).block_until_ready() if copy else x


def describe(value: object) -> str | None:
    return _name(value) if isinstance(value, jax.Device) else None


def gpu_count() -> int:
    _runtime.start()
    try:
        return 1 + max(place.local_hardware_id for place in jax.local_devices(backend="cuda"))
    except RuntimeError:
        return 0


def current_gpu() -> int:
    return 0


def synchronize(x: jax.Array) -> None:
    if not is_symbolic(x):
        x.block_until_ready()


def draw_key(like: jax.Array) -> Any:
    return None


def slice_view(x: jax.Array, index: tuple[int | slice, ...]) -> str:
    return _NO_VIEWS


def strided_view(x: jax.Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> str:
    return _NO_VIEWS


def call_opaque(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)
