"""XLA's GPU compiler, aimed at an H100 that is not there, and what its programs would do.

It needs JAX's CUDA plugin and `ptxas`, but no driver and no CUDA library.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.experimental import topologies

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
    "cuda_compute_capability": "{ major: 9 }",
}

# These only name or regroup memory.
_NO_WORK = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_OPCODE = re.compile(r" = .*? ([a-z][a-z-]*)\(")


def device() -> Any:
    limits = " ".join(f"{name}: {value}" for name, value in _LIMITS.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ {limits} }} "
        "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 13 }"
    )
    return topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices[
        0
    ]


@dataclasses.dataclass
class Counts:
    launches: int = 0
    """Kernels and copies. A loop of known length counts each trip, and any other none."""
    waits: int = 0
    """Branches, and loops of unknown length: the host must read a value before it can go on."""
    atomics: int = 0
    """Scatters that add floats, whose sums differ from run to run."""
    callbacks: int = 0
    temporary_megabytes: float = 0


class _Step(NamedTuple):
    opcode: str
    line: str
    callees: list[str]


def count(compiled: Any) -> Counts:
    text = compiled.as_text()
    bodies = {"" if entry else name: body for entry, name, body in _COMPUTATION.findall(text)}

    def steps(name: str) -> Iterator[_Step]:
        for line in bodies[name].splitlines():
            found = _OPCODE.search(line)
            if found and found[1] not in _NO_WORK:
                named = re.findall(r"%([\w.-]+)", line[found.end() :])
                yield _Step(found[1], line, [callee for callee in named if callee in bodies])

    def adds_floats(step: _Step) -> bool:
        if step.opcode != "scatter":
            return any(adds_floats(inner) for callee in step.callees for inner in steps(callee))
        combiner = bodies[step.callees[0]]
        is_unique = "unique_indices=true" in step.line
        return not is_unique and bool(re.search(r"= (b?f|c)\d+\[\] add\(", combiner))

    counts = Counts(temporary_megabytes=compiled.memory_analysis().temp_size_in_bytes / 1e6)

    def visit(name: str, times: int) -> None:
        for step in steps(name):
            if step.opcode not in ("call", "while", "conditional"):
                counts.launches += times
                counts.atomics += adds_floats(step)
                counts.callbacks += bool(re.search('custom_call_target="[^"]*callback', step.line))
                continue
            known = re.search(r'known_trip_count":\{"n":"(\d+)', step.line)
            trips = 1 if step.opcode == "call" else int(known[1]) if known else 0
            counts.waits += step.opcode != "call" and not known
            # With a known length, the host does not evaluate the condition.
            for callee in re.findall(r"body=%([\w.-]+)", step.line) if known else step.callees:
                visit(callee, times * trips)

    visit("", 1)
    return counts
