"""Runs a program on the caller's stream and in the caller's memory, as its own operators run."""

import os
import threading
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from interop import _cache
from interop._compile import Program, nbytes, raise_if_out_of_memory
from interop._frameworks import Adapter
from interop._launch import executable
from interop._launch.plan import HOST, Plan
from interop._memory import XLA_ALIGNMENT, round_up
from interop._op import Buffer, Tensor

if TYPE_CHECKING:
    from interop._launch.cuda import Gpu, Kernels

# With these a card compiles what is tested without one, and compiling takes none of its memory.
# A matrix product then goes to cuBLAS, and not to a kernel whose tiles were never tuned.
OPTIONS = {
    "xla_gpu_enable_pdl": False,
    "xla_gpu_experimental_multi_phase_fusion": False,  # Its kernels need clusters.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}

_BYTE = np.dtype(np.uint8)


def _is_wanted() -> bool:
    setting = os.environ.get("XOPS_LAUNCH", "")
    if setting.strip().lower() not in ("", "auto", "xla"):
        raise ValueError(f"XOPS_LAUNCH is {setting!r}; expected 'xla' or 'auto'. Or unset it.")
    return setting.strip().lower() != "xla"


is_wanted = _is_wanted()

_gpus: dict[jax.Device, "Gpu | None"] = {}
_lock = threading.Lock()


def read(program: Program, compiled: jax.stages.Compiled) -> executable.Executable:
    """What `compiled`, a build of `program`, would launch. Raises if only XLA can run it."""
    found = executable.read(compiled.runtime_executable().serialize())  # type: ignore[union-attr]
    refusal = found.refusal()
    if refusal:
        raise executable.UnreadableError(refusal)
    # JAX may pass large constants as further arguments.
    expected = [list(map(nbytes, specs)) for specs in (program.inputs, program.outputs)]
    if [found.sizes("argument"), found.sizes("result")] != expected:
        raise executable.UnreadableError("its arguments or results are not the function's own")
    return found


def load(program: Program, device: jax.Device) -> "Kernels | str":
    """The kernels of a program that is compiled for `device`, or why XLA must run it."""
    gpu = trusted_gpu(device)
    if gpu is None:
        return "the launcher failed its trial"
    try:
        return gpu.load(read(program, program.executable))
    except executable.UnreadableError as error:
        return str(error)
    except RuntimeError as error:
        _warn(error, "this program")
        return str(error)


def trusted_gpu(device: jax.Device) -> "Gpu | None":
    """The driver's side of a JAX device, if a trial there gave the results of XLA's runtime."""
    if device not in _gpus:
        with _lock:
            if device not in _gpus:
                try:
                    _gpus[device] = _tried(device)
                except (ImportError, RuntimeError, executable.UnreadableError) as error:
                    _warn(error, "every program")
                    _gpus[device] = None
    return _gpus[device]


def _warn(error: Exception, programs: str) -> None:
    raise_if_out_of_memory(error)
    remedy = "Set XOPS_LAUNCH=xla to choose that, and not see this warning."
    if isinstance(error, ImportError):
        remedy = "Install xops with its cuda12 or cuda13 extra."
    warnings.warn(
        f"xops cannot launch kernels on your stream ({error}). XLA's runtime will run {programs}, "
        f"which is slower and cannot be captured in a CUDA graph. {remedy}",
        RuntimeWarning,
        stacklevel=2,
    )


def trial(numbers: jax.Array, indices: jax.Array) -> tuple[jax.Array, ...]:
    """Has kernels, a copy, a constant, scratch memory, a long loop and several results."""
    squares = jnp.asarray(np.arange(64, dtype=np.int32) ** 2)
    mixed = lax.fori_loop(0, 64, lambda i, x: x[::-1] * 3 + i, numbers + squares[indices])
    return mixed, indices, mixed.sum()


def _tried(device: jax.Device) -> "Gpu":
    from interop._launch import cuda

    inputs = [np.arange(1000, 1064, dtype=np.int32), np.arange(64, dtype=np.int32) * 5 % 64]
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    program = Program(trial, specs, False, device, key=(trial,))
    program.compile(OPTIONS)
    with jax.transfer_guard("allow"):
        expected = [np.asarray(result) for result in program.launch(inputs)]

    gpu = cuda.Gpu(device.local_hardware_id)
    kernels = gpu.load(read(program, program.executable))
    count = len(inputs) + len(expected)
    # Each input fills one of these parts, and each result fits one.
    with gpu.allocation(count * XLA_ALIGNMENT + kernels.scratch_bytes) as start:
        bases = [start + i * XLA_ALIGNMENT for i in range(count + 1)]
        kernels.launch(cuda.DEFAULT_STREAM, bases, np.concatenate(inputs).tobytes(), start)
        for address, wanted in zip(bases[len(inputs) : -1], expected, strict=True):
            if (gpu.read(cuda.DEFAULT_STREAM, address, wanted.shape, wanted.dtype) != wanted).any():
                raise RuntimeError("a trial's results differ from those of XLA's runtime")
    return gpu


@_cache.after_clearing
def _unload_unused() -> None:
    for gpu in filter(None, list(_gpus.values())):
        gpu.unload_unused()


def run(
    kernels: "Kernels",
    program: Program,
    plan: Plan,
    buffers: Sequence[Buffer],
    backend: Adapter,
    device: str,
    stream: int,
) -> list[Tensor]:
    tensors, result_addresses = [], []
    for shape, dtype, room in plan.results:
        tensor, address = backend.empty(shape if room is None else (room,), dtype, device)
        tensors.append(tensor)
        result_addresses.append(address)

    # One more tensor holds the host's values, the status and XLA's temporaries. It is dropped at
    # once: the allocator reuses its memory only for later work on this stream.
    status_bytes = 0 if plan.check is None else nbytes(program.outputs[-1])
    status_at = round_up(len(plan.host_values), XLA_ALIGNMENT)
    scratch_at = round_up(status_at + status_bytes, XLA_ALIGNMENT)
    scratch, start = backend.empty((scratch_at + kernels.scratch_bytes,), _BYTE, device)
    if plan.check is not None:
        result_addresses.append(start + status_at)

    argument_addresses = [
        (start if operand.source == HOST else buffers[operand.source].address) + operand.offset
        for operand in plan.operands
    ]
    bases = (*argument_addresses, *result_addresses, start + scratch_at)
    kernels.launch(stream, bases, plan.host_values, start)
    if plan.check is not None:
        status = program.outputs[-1]
        plan.check(kernels.gpu.read(stream, start + status_at, status.shape, status.dtype))
    del scratch
    # Only now: under some of Paddle's settings, the leading part is a copy.
    return [
        tensor if result.room is None else backend.leading(tensor, result.shape)
        for tensor, result in zip(tensors, plan.results, strict=True)
    ]
