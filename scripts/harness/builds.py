"""Which builds of the frameworks suit this machine. It needs nothing but the standard library."""

import platform
import re
import subprocess
import sys
from typing import NamedTuple


class Builds(NamedTuple):
    cuda: int | None
    """The major version of CUDA for JAX and torch, or None for the CPU."""
    torch: str
    reason: str

    def summary(self) -> str:
        if self.cuda is None:
            return f"Using CPU builds of every framework: {self.reason}."
        return (
            f"Using CUDA {self.cuda} builds of JAX and torch for {self.reason}; "
            "Paddle and TensorFlow stay on the CPU."
        )


class _Cuda(NamedTuple):
    major: int
    least_driver: int
    least_capability: float
    torch: str


# Both must be of one major version, or their NCCL packages overwrite each other. Paddle pins an
# older cuDNN than JAX takes, and TensorFlow has no build for CUDA 13.
_CUDAS = (_Cuda(13, 580, 7.5, "torch==2.11.0"), _Cuda(12, 525, 7.0, "torch==2.10.0"))
_CPU_TORCH = "torch==2.13.0"
_CARD = re.compile(r"^\s*((\d+)[\d.]*)\s*,\s*(\d+\.\d+)\s*,\s*(.+?)\s*$", re.M)


def driver_report() -> str:
    """A line for each NVIDIA card: the driver's version, its compute capability and its name."""
    query = ["--query-gpu=driver_version,compute_cap,name", "--format=csv,noheader"]
    try:
        done = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout or done.stderr


def choose(report: str, declined: bool = False, system: str = sys.platform) -> Builds:
    cards = _CARD.findall(report)
    if declined:
        return Builds(None, _CPU_TORCH, "--device=cpu was given")
    if not cards:
        said = report.strip().splitlines()
        reason = f"nvidia-smi says {said[0][:80]!r}" if said else "no NVIDIA driver was found"
        return Builds(None, _CPU_TORCH, reason)
    version, major, capability, name = min(cards, key=lambda card: float(card[2]))
    found = f"{name} with driver {version}"
    if system != "linux":
        return Builds(None, _CPU_TORCH, f"JAX has CUDA builds for Linux alone, despite the {name}")
    for cuda in _CUDAS:
        if int(major) >= cuda.least_driver and float(capability) >= cuda.least_capability:
            return Builds(cuda.major, cuda.torch, found)
    oldest = _CUDAS[-1]
    needs = f"driver {oldest.least_driver} and compute capability {oldest.least_capability}"
    return Builds(None, _CPU_TORCH, f"{found} is too old, as CUDA builds need {needs}")


def frameworks(builds: Builds) -> list[str]:
    has_cpu_build = platform.machine().lower() in ("x86_64", "amd64") and sys.platform != "darwin"
    tensorflow = "tensorflow-cpu" if has_cpu_build else "tensorflow"
    # TensorFlow 2.22 accepts NumPy 2.6, and then fails to import.
    return [builds.torch, "paddlepaddle", tensorflow, "numpy<2.6"]
