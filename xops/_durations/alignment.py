"""`alignment`: which token each frame belongs to, as a matrix."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Shape,
    Spec,
    Tensor,
    apply,
    dtype_name,
    entry_point,
    publish,
)
from xops import _checks
from xops._buckets import COARSE, MOST_ROWS, OCTAVES, bucket, result_bucket
from xops._durations import bucket_kernels, buckets, checks, cpu, kernels
from xops._durations.standard import expand as standard


class AlignmentArgs(NamedTuple):
    durations: Array
    max_len: Any
    dtype: str
    check: bool


@entry_point
def alignment(
    durations: Tensor, *, max_len: int | None = None, dtype: Any = None, check: bool = True
) -> Tensor:
    """The 0/1 matrix `M` of shape `(*batch, L, T)` for which `M @ encodings` is `expand`.

    >>> xops.alignment([2, 0, 1])
    array([[1., 0., 0.],
           [1., 0., 0.],
           [0., 0., 1.]], dtype=float32)

    `dtype` takes any framework's spelling, and is float32 by default. `max_len` and `check` are
    as in `expand`.
    """
    name = "float32" if dtype is None else dtype_name(dtype)
    return apply(ALIGNMENT, AlignmentArgs(durations, max_len, name, check))[0]


def _shape(durations: Array, length: Any, dtype: np.dtype) -> Shape:
    matrix = (*durations.shape[:-1], length, durations.shape[-1])
    _checks.refuse_oversize(matrix, dtype.itemsize, durations, checks.REMEDY)
    _checks.refuse_oversize(matrix[:-1], 12, durations, checks.REMEDY)
    return matrix


def _read(args: AlignmentArgs) -> tuple[Array, Shape, np.dtype]:
    given, dtype = checks.durations_array(args.durations), np.dtype(args.dtype)
    durations, length = checks.read_durations(given, args.max_len, args.check)
    return durations, _shape(given, length, dtype), dtype


def _exact(durations: Array, shape: Shape, dtype: np.dtype) -> Call:
    sharding = (*range(durations.ndim - 1), None, None)
    return Call(kernels.alignment, (durations,), (shape[-2], dtype), output_sharding=sharding)


def _plan(args: AlignmentArgs) -> Call:
    return _exact(*_read(args))


def _bucket(shape: Shape, dtype: np.dtype) -> int | None:
    size = math.prod(shape)
    return result_bucket(size, dtype.itemsize, COARSE, 4096) if 0 < size < MOST_ROWS else None


def _eager(args: AlignmentArgs) -> Call:
    durations, shape, dtype = _read(args)
    size = _bucket(shape, dtype)
    if size is None:
        return _exact(durations, shape, dtype)
    flat = buckets.Flat(shape, durations, durations.ndim - 1, shape[-2])
    slots, frames = bucket(flat.slots, OCTAVES, 256), bucket(flat.frames, OCTAVES, 256)
    arrays = flat.operands(durations, slots)
    return Call(bucket_kernels.alignment, arrays, (slots, frames, size, dtype), [(shape, dtype)])


def _on_cpu(args: AlignmentArgs) -> list[np.ndarray] | None:
    durations, shape, dtype = _read(args)
    size = _bucket(shape, dtype)
    return None if size is None else cpu.alignment(durations, shape, size, dtype)


def _abstract_eval(args: AlignmentArgs) -> list[Spec]:
    durations, dtype = checks.durations_array(args.durations), np.dtype(args.dtype)
    length = checks.graph_length(durations, args.max_len, args.check)
    return [Spec(_shape(durations, length, dtype), dtype)]


def _on_rows(args: AlignmentArgs, local: Callable[[Any], Any], first_row: int) -> LocalCall | None:
    if args.durations.ndim < 2:
        return None
    return ALIGNMENT, args._replace(max_len=checks.common_length(args)), False


ALIGNMENT: Op = publish(
    Op(
        "alignment",
        AlignmentArgs,
        _plan,
        _abstract_eval,
        eager=_eager,
        cpu=_on_cpu,
        on_rows=_on_rows,
        decomposition=standard.alignment,
    )
)
