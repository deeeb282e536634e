"""`alignment`: which token each frame belongs to, as a matrix."""

from typing import Any

import numpy as np

from interop._extend import Array, Call, Op, Spec, Tensor, apply, dtype_name, entry_point, publish
from xops import _checks
from xops._durations import checks, kernels, repeats
from xops._durations.runs import MOST_ROWS, Runs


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
    return apply(ALIGNMENT, durations, max_len, name, check)[0]


def _shape(durations: Array, length: Any, dtype: np.dtype) -> tuple[Any, ...]:
    matrix = (*durations.shape[:-1], length, durations.shape[-1])
    _checks.refuse_oversize(matrix, dtype.itemsize, durations, checks.REMEDY)
    _checks.refuse_oversize(matrix[:-1], 12, durations, checks.REMEDY)
    return matrix


def _plan(durations: Any, max_len: Any, dtype: str, check: Any) -> Call:
    durations = checks.durations_array(durations)
    length = checks.frame_count(durations, max_len, check)
    _shape(durations, length, np.dtype(dtype))
    output_sharding = (*range(durations.ndim - 1), None, None)
    static = (length, np.dtype(dtype))
    return Call(
        kernels.alignment, (checks.for_kernel(durations),), static, output_sharding=output_sharding
    )


def _results(durations: Any, max_len: Any, dtype: str, check: Any) -> list[Spec]:
    durations = checks.durations_array(durations)
    length = checks.graph_length(durations, max_len, check)
    return [Spec(_shape(durations, length, np.dtype(dtype)), np.dtype(dtype))]


def _on_host(durations: Any, max_len: Any, dtype: str, check: Any) -> list[np.ndarray] | None:
    durations = checks.durations_array(durations)
    if not durations.size:
        return None
    runs = Runs(checks.host_counts(durations, check), checks.fixed_length(max_len))
    if not runs.frames or max(runs.frames, 256) * runs.tokens >= MOST_ROWS:
        return None
    return [repeats.one_hot(runs, np.dtype(dtype), _shape(durations, runs.length, np.dtype(dtype)))]


ALIGNMENT = publish(
    Op(
        "alignment",
        _plan,
        _results,
        wrt=lambda *args: (),
        cpu=_on_host,
        runtime_assert=lambda results, *args: checks.runtime_assert(args[0], args[-1]),
    )
)
