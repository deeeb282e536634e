"""All that a package of ops needs from interop. xops imports no other module of it."""

from interop._adapters.marks import entry_point
from interop._cache import bounded, clear_cache, remembered
from interop._compile import by_platform
from interop._convert import to
from interop._cpu import pooled_rows, rehearsed, run_on_cpu
from interop._derivatives import pull_back
from interop._disk import include_package
from interop._dispatch import apply
from interop._frameworks import (
    Adapter,
    adapter_named,
    adapter_of,
    fresh_key,
    in_cuda_graph,
    is_recorded,
    is_symbolic,
    key_from,
)
from interop._inspect import shares_memory
from interop._limits import memory_beside
from interop._linear import with_transpose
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
    row_major_strides,
    shareable,
)
from interop._op import (
    Array,
    Buffer,
    Call,
    Kernel,
    LocalCall,
    Op,
    Output,
    Planned,
    Retry,
    Route,
    Shape,
    Spec,
    Tensor,
    Tuning,
    first_row,
    publish,
)
from interop._rehearsal import ProgramKey, Rehearsal
from interop._spelling import dtype_name, read_copy
from interop._standard import Size, StandardOps, Symbol
from interop._stored import migrates
from interop._trees import fetch, is_key, leaves, snapshot

__all__ = [
    "ALIGNMENT",
    "KNOWN",
    "Adapter",
    "Array",
    "Buffer",
    "Call",
    "Kernel",
    "LocalCall",
    "Op",
    "Output",
    "Planned",
    "ProgramKey",
    "Rehearsal",
    "Retry",
    "Route",
    "Shape",
    "Size",
    "Spec",
    "StandardOps",
    "Symbol",
    "Tensor",
    "Tuning",
    "adapter_named",
    "adapter_of",
    "address_of",
    "aligned_copy",
    "aligned_empty",
    "apply",
    "array_at",
    "bounded",
    "by_platform",
    "clear_cache",
    "dtype_name",
    "entry_point",
    "extent",
    "fetch",
    "first_row",
    "fresh_key",
    "in_cuda_graph",
    "include_package",
    "is_float",
    "is_inexact",
    "is_key",
    "is_recorded",
    "is_symbolic",
    "key_from",
    "leaves",
    "may_overlap",
    "memory_beside",
    "migrates",
    "pooled_rows",
    "publish",
    "pull_back",
    "read_copy",
    "rehearsed",
    "remembered",
    "row_major_strides",
    "run_on_cpu",
    "shareable",
    "shares_memory",
    "snapshot",
    "to",
    "with_transpose",
]
