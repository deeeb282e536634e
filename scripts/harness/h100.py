"""XLA's GPU compiler, aimed at an H100 that is not there, and what its programs would do.

It needs JAX's CUDA plugin and `ptxas`, but no driver and no CUDA library.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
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
_IN_PLACE = {"scatter", "dynamic-update-slice"}
_PICKING = ("gather", "dynamic-slice", *_IN_PLACE)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_VALUE = re.compile(r"%([\w.-]+) = (.*?) [a-z][a-z-]*\(")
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
    reads: int = 0
    """Passes over the largest input, or a copy of it. Picking out some of it is no pass."""
    callbacks: int = 0
    temporary_megabytes: float = 0


class _Step(NamedTuple):
    name: str
    opcode: str
    line: str
    callees: list[str]
    operands: list[str]


def _elements(types: str) -> int:
    """Those of the largest array in a type such as `(f32[8,4], s32[])`."""
    shapes = re.findall(r"\[([\d,]*)\]", types)
    return max((math.prod(map(int, re.findall(r"\d+", s))) for s in shapes), default=0)


def count(compiled: Any) -> Counts:
    text = compiled.as_text()
    bodies = {"" if entry else name: body for entry, name, body in _COMPUTATION.findall(text)}

    def steps(name: str) -> Iterator[_Step]:
        for line in bodies[name].splitlines():
            found = _OPCODE.search(line)
            if found and found[1] not in _NO_WORK:
                named = re.findall(r"%([\w.-]+)", line[found.end() :])
                callees = [callee for callee in named if callee in bodies]
                yield _Step(line.split("%")[1].split()[0], found[1], line, callees, named)

    sizes = {name: _elements(types) for name, types in _VALUE.findall(text)}
    half = max(math.prod(x.shape) for x in jax.tree.leaves(compiled.args_info)) / 2

    def large_operands(step: _Step) -> int:
        return sum(sizes.get(name, 0) > half for name in set(step.operands))

    def makes_a_pass(step: _Step) -> bool:
        if step.opcode != "fusion":
            return step.opcode not in _PICKING
        inner = list(steps(step.callees[0]))
        reduces = any(s.opcode in ("reduce", "reduce-window") and large_operands(s) for s in inner)
        # A fusion computes only the elements that its result needs.
        return reduces or (sizes[step.name] > half and not {s.opcode for s in inner} & _IN_PLACE)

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
                counts.reads += times * large_operands(step) * makes_a_pass(step)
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
