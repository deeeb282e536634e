"""All that a package of ops needs from interop. xops imports no other module of it."""

from interop._adapters.marks import entry_point
from interop._cache import bounded, clear_cache, remembered
from interop._cpu import Program, Tuning, constant, program_for, run_call, run_on_cpu
from interop._derivatives import VJP, vjp_arguments
from interop._dispatch import apply, fetch, fresh_key, host_value, is_key, peek, snapshot
from interop._frameworks import Adapter, adapter_of
from interop._memory import (
    ALIGNMENT,
    KNOWN,
    address_of,
    aligned_copy,
    aligned_empty,
    array_at,
    extent,
    is_float,
    is_inexact,
    may_overlap,
)
from interop._op import Array, Call, Op, Spec, Tensor, publish
from interop._runtime import memory_beside
from interop._spelling import dtype_name, read_copy

__all__ = [
    "ALIGNMENT",
    "KNOWN",
    "VJP",
    "Adapter",
    "Array",
    "Call",
    "Op",
    "Program",
    "Spec",
    "Tensor",
    "Tuning",
    "adapter_of",
    "address_of",
    "aligned_copy",
    "aligned_empty",
    "apply",
    "array_at",
    "bounded",
    "clear_cache",
    "constant",
    "dtype_name",
    "entry_point",
    "extent",
    "fetch",
    "fresh_key",
    "host_value",
    "is_float",
    "is_inexact",
    "is_key",
    "may_overlap",
    "memory_beside",
    "peek",
    "program_for",
    "publish",
    "read_copy",
    "remembered",
    "run_call",
    "run_on_cpu",
    "snapshot",
    "vjp_arguments",
]
