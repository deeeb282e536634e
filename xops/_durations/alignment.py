"""`alignment`: which token each frame belongs to, as a matrix."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Route,
    Shape,
    Size,
    Spec,
    Tensor,
    apply,
    dtype_name,
    entry_point,
    publish,
)
from xops import _checks
from xops._buckets import COARSE, MOST_ROWS, result_bucket
from xops._durations import checks
from xops._durations.batch import Batch
from xops._durations.segment_sum import Summation
from xops._durations.segments import Segments
from xops._durations.standard import expand as standard
from xops._kernels import put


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


def _kernel(
    segments: Segments, how: Summation, data: None, scalar: None, size: int | None, dtype: np.dtype
) -> tuple[jax.Array]:
    """One example's matrix, or else the whole batch's in a flat bucket of `size`."""
    tokens, dtype = segments.frame_tokens, jax.dtypes.canonicalize_dtype(dtype)
    if size is None:
        return ((tokens[:, None] == lax.iota(jnp.int32, segments.counts.shape[0])).astype(dtype),)
    # Each row's length is a value here, so comparing would take a division for every element.
    frame, (_, width, length) = lax.iota(jnp.int32, len(tokens)), segments.sizes
    ones = (frame - lax.div(frame, length)) * width + tokens
    return (put(jnp.zeros(size, dtype), ones, jnp.ones((), dtype), tokens >= 0),)


def _shape(durations: Array, length: Size, dtype: np.dtype) -> Shape:
    matrix = (*durations.shape[:-1], length, durations.shape[-1])
    _checks.refuse_oversize(matrix, dtype.itemsize, durations, checks.REMEDY)
    _checks.refuse_oversize(matrix[:-1], checks.INDEX_BYTES_PER_FRAME, durations, checks.REMEDY)
    return matrix


def _plan(args: AlignmentArgs, route: Route) -> Call:
    values, dtype = checks.durations_array(args.durations), np.dtype(args.dtype)
    durations, length = checks.read_durations(values, args.max_len, args.check)
    shape = _shape(values, length, dtype)
    batch = Batch(shape, durations, values.ndim - 1, route)
    if not batch.is_bucketed or math.prod(shape) >= MOST_ROWS:
        call = batch.exact_call(_kernel, None, None, (None, dtype))
        return call._replace(output_sharding=(*range(values.ndim - 1), None, None))
    size = result_bucket(math.prod(shape), dtype.itemsize, COARSE, 4096)
    static, results = (size, dtype), [(shape, dtype)]
    return batch.bucketed_call(_kernel, (None, None), static, results, "other", "frame_tokens")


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
        decomposition=standard.alignment,
        on_rows=_on_rows,
    )
)
