"""Takes a call across the border and back. Gradients and graphs are the adapters' part."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from interop._cpu import run_call
from interop._frameworks import PLAIN, Adapter, adapter_named, adapter_of
from interop._jit import run_on_device
from interop._lists import is_traced, map_listed, refuse_listed
from interop._op import Array, Call, Op, Tensor

_general = contextvars.ContextVar("general_route", default=False)
is_general = _general.get


@contextlib.contextmanager
def general_route() -> Iterator[None]:
    """Sends CPU tensors the way of GPU tensors: DLPack in, all in jit, DLPack out."""
    token = _general.set(True)
    try:
        yield
    finally:
        _general.reset(token)


def _leader(args: Sequence[Any]) -> Adapter:
    """The framework of the results for NumPy data: NumPy, unless only a graph can hold them."""
    for arg in args:
        if type(arg) in (list, tuple) and is_traced(arg):
            return adapter_named("jax")
        adapter = None if type(arg) in PLAIN else adapter_of(arg)
        if adapter is not None and adapter.is_symbolic(arg):
            return adapter
    return adapter_named("numpy")


def apply(op: Op, *args: Any) -> Sequence[Tensor]:
    """Runs `op`. The results have the framework and the device of the first argument."""
    home = adapter_of(args[0])
    if home is None or home.NAME == "numpy":
        home = _leader(args)
    return home.apply(op, args)


def is_key(x: Any) -> bool:
    """Whether `x` is a typed JAX key, whose words must be unwrapped before they can cross."""
    return isinstance(x, jax.Array) and not isinstance(x.dtype, np.dtype)


def host_value(arg: Any) -> Any:
    """A tensor as a NumPy array, and anything else as it is."""
    adapter = adapter_of(arg)
    return arg if adapter is None else adapter.to_host(arg)


def _host_copy(arg: Any) -> Any:
    keeps = adapter_of(arg) is None or isinstance(arg, jax.core.Tracer)
    return arg if keeps else host_value(arg).copy()


def snapshot(arg: Any) -> Any:
    """A lesser argument in a form that outlives what its owner does to it."""
    refuse_listed(arg)
    return map_listed(_host_copy, arg)


def compute_on_host(op: Op, args: Sequence[Any]) -> Sequence[np.ndarray]:
    arrays = [arg if type(arg) in PLAIN else host_value(arg) for arg in args]
    results = None if op.cpu is None else op.cpu(*arrays)
    return run_call(op.plan(*arrays), op.x64) if results is None else results


def device_value(arg: Any, device: str, home: Adapter | None = None) -> Any:
    """A tensor on `device` as a JAX array over the same memory, and a host tensor as NumPy's."""
    adapter = adapter_of(arg)
    if adapter is None:
        return arg
    where = adapter.device(arg)
    if where == device:
        if adapter.MUTABLE and adapter is not home and device != "cpu":
            # Only the stream of the result's framework waits for the kernel to have read it.
            arg = adapter.convert(arg, where, adapter.spec(arg).dtype, True)
        return arg if adapter.NAME == "jax" else adapter_named("jax").adopt(adapter.export(arg))
    if where == "cpu" or device == "cpu":
        # A copy: the transfer may read it after the call has returned.
        return snapshot(arg)
    raise ValueError(
        f"The tensors lie on two accelerators, {device} and {where}; expected one. "
        f"Move them together with xops.interop.to(tensors, device='{device}')."
    )


def run(home: Adapter, op: Op, args: Sequence[Any]) -> Sequence[Tensor]:
    """Runs `op` now, on the device of the first of `home`'s tensors, with no gradients."""
    device = "cpu"
    for arg in args:
        if adapter_of(arg) is home:
            device = home.device(arg)
            break
    if device == "cpu" and not is_general():
        return list(map(home.from_host, compute_on_host(op, args)))
    results = run_on_device(op.plan(*[device_value(arg, device, home) for arg in args]), op.x64)
    if device == "cpu":
        # There is no stream to order: the inputs are free only once the kernel has read them.
        jax.block_until_ready(results)
    return [home.adopt(result) for result in results]


def peek(kernel: Any, *arrays: Array, static: tuple[Any, ...] = ()) -> list[np.ndarray]:
    """A few numbers about concrete JAX arrays, brought to the host. Waits for the device."""
    return [fetch(result) for result in run_on_device(Call(kernel, arrays, static))]


def fetch(array: Array) -> np.ndarray:
    """A concrete array on the host. Every process that holds a part of it must call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(array, tiled=True)
    return np.asarray(array)


def fresh_key(like: Any) -> Any:
    """Two random words from the global generator of the framework of `like`, if it has one."""
    return (adapter_of(like) or adapter_named("numpy")).draw_key(like)
