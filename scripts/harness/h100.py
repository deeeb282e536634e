"""XLA's GPU compiler, aimed at an H100 that is not there, and what its programs would do.

It needs JAX's CUDA plugin and `ptxas`, but no driver and no CUDA library.
"""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from jax.experimental import topologies

from interop._compile import Options
from interop._launch import executable, launcher, xla
from interop._launch.program import DeviceProgram

# The H100 SXM's published limits, in the text form of XLA's GpuTargetConfigProto.
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
}
_FLOAT_ATOMIC = re.compile(r"\b(atom|red)\S*\.(b?f\d\d|cas)")


def device(capability: tuple[int, int] = (9, 0)) -> Any:
    """An H100, or one that has another card's instruction set."""
    limits = " ".join(f"{name}: {value}" for name, value in _LIMITS.items())
    limits += " cuda_compute_capability: {{ major: {} minor: {} }}".format(*capability)
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ {limits} }} "
        "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 13 }"
    )
    topology = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1")
    return topology.devices[0]


@contextlib.contextmanager
def programs_run() -> Iterator[list[DeviceProgram]]:
    """The programs that the device path runs on the CPU. Each can be built for a GPU too."""
    programs: list[DeviceProgram] = []
    with mock.patch.object(xla, "run", side_effect=xla.run) as run:
        yield programs
    programs.extend(call.args[0] for call in run.call_args_list)


@dataclasses.dataclass
class Counts:
    launches: int
    """Kernels, copies, fills and library calls, but for those inside a branch or an open loop."""
    waits: int
    """Branches, and loops of unknown length: the host must read a value before it can go on."""
    atomics: int
    """Kernels that add floats with atomics, whose sums differ from run to run."""
    reads: int
    """Kernels that take memory of over half the size of the largest argument."""
    temporary_megabytes: float
    refusal: str | None
    """Why the launcher must leave the program to XLA's runtime."""

    def __add__(self, other: "Counts") -> "Counts":
        """For one program after another."""
        return Counts(
            self.launches + other.launches,
            self.waits + other.waits,
            self.atomics + other.atomics,
            self.reads + other.reads,
            max(self.temporary_megabytes, other.temporary_megabytes),
            self.refusal or other.refusal,
        )


def count(build: Callable[[Options], Any]) -> Counts:
    """For the program that `build(options)` compiles, with the launcher's options."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = build(launcher.OPTIONS | {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        found = executable.read(compiled.runtime_executable().serialize())
        texts = [path.read_text() for path in Path(folder).glob("*.ptx")]
    if not texts:
        raise RuntimeError("XLA dumped no PTX, so its atomics cannot be counted.")
    kernels = [kernel for text in texts for kernel in text.split(".entry ")[1:]]
    half = max(found.sizes("argument")) / 2
    launches = waits = reads = 0
    for step, times in found.walk():
        if isinstance(step, executable.Foreign) and step.waits:
            waits += times
        else:
            launches += times
            reads += times * any(part.size > half for part in executable.slices_of(step))
    atomics = sum(bool(_FLOAT_ATOMIC.search(kernel)) for kernel in kernels)
    megabytes = sum(found.sizes("scratch")) / 1e6
    return Counts(launches, waits, atomics, reads, megabytes, found.refusal())
