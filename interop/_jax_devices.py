"""JAX's devices: their names, and what DLPack and XLA need to know of them."""

import dataclasses
import functools

import jax

from interop import _dlpack, _runtime
from interop._memory import ALIGNMENT, CUDA_ALIGNMENT


def name_of(device: jax.Device) -> str:
    if device.platform == "cpu":
        return "cpu"
    return f"{'cuda' if device.platform == 'gpu' else device.platform}:{device.local_hardware_id}"


@functools.lru_cache(64)
def _one_device(sharding: jax.sharding.Sharding) -> str | None:
    on_mesh = isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.axis_names
    return None if on_mesh or sharding.num_devices > 1 else name_of(*sharding.device_set)


def device_name(array: jax.Array) -> str | None:
    """None for an array on a mesh."""
    return _one_device(array.sharding)


def gpu_named(name: str) -> jax.Device:
    """The JAX device for "cuda:N"."""
    gpu = int(name.removeprefix("cuda:"))
    _runtime.start(gpu)
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise ValueError(
            f"The tensor is on cuda:{gpu}, but this JAX has no CUDA backend. Install xops with "
            "the extra for your driver, '.[cuda12]' or '.[cuda13]', or move the tensor to the CPU."
        ) from error
    for device in gpus:
        if device.local_hardware_id == gpu:
            return device
    raise ValueError(
        f"The tensor is on cuda:{gpu}, but JAX was started on {', '.join(map(name_of, gpus))} "
        "alone. Keep each rank to its own GPU, or call jax.devices() before xops."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """The JAX device that a program runs on."""

    device: jax.Device
    dlpack: tuple[int, int]
    """DLPack's device type and number."""
    alignment: int
    """What XLA asks of an argument's address."""


@functools.cache
def target_of(device: jax.Device | str) -> Target:
    """For a JAX device, or for the name of another framework's."""
    if device == "cpu":
        _runtime.start()
        device = jax.local_devices(backend="cpu")[0]
    elif isinstance(device, str):
        device = gpu_named(device)
    on_gpu = device.platform != "cpu"
    dlpack = (_dlpack.CUDA if on_gpu else _dlpack.CPU, device.local_hardware_id)
    alignment = CUDA_ALIGNMENT if on_gpu else ALIGNMENT
    return Target(device, dlpack, alignment)
