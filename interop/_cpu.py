"""The CPU's own path: NumPy views in, and writable NumPy arrays over XLA's results out."""

import contextlib
import contextvars
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from interop import _pool, _private_jax, _runtime
from interop._compile import Program, nbytes, raise_if_out_of_memory
from interop._frameworks import PLAIN, Adapter
from interop._memory import address_of, aligned_empty, array_at, shareable
from interop._op import Call, Kernel, Op, Output, Route, Tensor, Tuning, stages
from interop._programs import cached
from interop._trees import fetch, first_jax_array

# From about here malloc gives memory back to the system, and a fresh result faults it in again:
# 180 us against 60 for 1.5 MB.
_REUSE_FROM = 512 << 10
# Waking a second thread costs 30 us or more. For a result of 1.5 MB, one thread takes a quarter
# less time than two on an EPYC, and a fifth more on an Ice Lake.
_PARALLEL_FROM = 2 << 20

# 512-bit vectors, where there are any, take a third off the sampler's pass.
_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
_SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_NO_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}

Signature = tuple[tuple[tuple[int, ...], np.dtype] | None, ...]


class _CpuProgram(Program):
    """Writes a large first result into a buffer from the pool."""

    def __init__(
        self,
        kernel: Kernel,
        static: tuple[Hashable, ...],
        signature: Signature,
        x64: bool,
        tuning: Tuning,
    ) -> None:
        _runtime.start()
        specs = [None if entry is None else jax.ShapeDtypeStruct(*entry) for entry in signature]
        key, device = (kernel, static, signature, x64, tuning), _private_jax.host_device()
        super().__init__(lambda *arrays: kernel(*arrays, *static), specs, x64, device, key)
        self._kinds = [(output.shape, output.dtype) for output in self.outputs]
        self._nbytes = sum(map(nbytes, self.outputs[:1]))
        self._reuses = self._nbytes >= _REUSE_FROM
        reads = sum(map(nbytes, self.inputs)) if tuning.reads is None else tuning.reads
        small = reads + sum(map(nbytes, self.outputs)) < _PARALLEL_FROM
        self._may_stage = not small
        options = _OPTIONS | (_SERIAL if small else {}) | ({} if tuning.library else _NO_LIBRARY)
        donated = self.outputs[:1] if self._reuses else []
        self.compile(options, donated)

    def __call__(self, arrays: Sequence[Any], results: Sequence[Any] | None) -> list[np.ndarray]:
        if self._may_stage:
            arrays = [None if array is None else shareable(array) for array in arrays]
        if self._reuses:
            spare = _pool.take(self._kinds[0])
            # With no spare, XLA is offered NumPy's memory, declines it, and allocates its own.
            arrays = (*arrays, aligned_empty(*self._kinds[0]) if spare is None else spare)
        try:
            outputs = self.launch(arrays)
            for output in outputs:
                # Even a blocking client returns early if it is still copying an unaligned input.
                output.block_until_ready()
        except (RuntimeError, ValueError) as error:
            raise_if_out_of_memory(error)
            raise
        # A status comes after the results, and is no bucket.
        kinds = self._kinds if results is None else [*results, self._kinds[-1]]
        views: list[np.ndarray] = []
        for output, (shape, dtype) in zip(outputs, kinds):  # noqa: B905
            owner: Any = output
            if self._reuses and not views:
                owner = _pool.lend(self._kinds[0], output, self._nbytes)
            views.append(array_at(output.unsafe_buffer_pointer(), shape, dtype, owner))
        return views


program = cached(_CpuProgram)


def pooled_rows(rows: int, room: int, row: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A result for NumPy to fill. Those with the same `room` for rows reuse each other's memory."""
    size = room * math.prod(row) * dtype.itemsize
    if size < _REUSE_FROM:
        return aligned_empty((rows, *row), dtype)
    spare = _pool.take(size)
    buffer = aligned_empty((room, *row), dtype) if spare is None else spare
    return array_at(address_of(buffer), (rows, *row), dtype, _pool.lend(size, buffer, size))


rehearsed: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("keys", default=None)
"""While a plan is only being rehearsed, a list for the keys of its programs."""


class _RehearsedError(Exception):
    """Ends a plan that has named its programs."""


def _key(call: Call, x64: bool) -> tuple[Any, ...]:
    signature = tuple([None if a is None else (a.shape, a.dtype) for a in call.arrays])
    return call.kernel, call.static, signature, x64, call.tuning


def run_on_cpu(call: Call, x64: bool = True) -> list[np.ndarray]:
    if (keys := rehearsed.get()) is not None:
        keys.extend(_key(stage, x64) for stage in stages(call))
        raise _RehearsedError
    found: dict[int, list[np.ndarray]] = {}
    for stage in stages(call):
        arrays = [found[id(a.call)][a.index] if type(a) is Output else a for a in stage.arrays]
        results = found[id(stage)] = program(*_key(stage, x64))(arrays, stage.results)
    if call.check is not None:
        call.check(results.pop())
    return results


def _results(op: Op, args: Any) -> list[np.ndarray]:
    planned = op.plan(args, Route.HOST)
    return run_on_cpu(planned, op.x64) if isinstance(planned, Call) else planned


def keys_of(op: Op, args: Any) -> list[tuple[Hashable, ...]]:
    """The programs that a call would run. A plan that runs many parts must use the same for all."""
    keys: list[tuple[Hashable, ...]] = []
    token = rehearsed.set(keys)
    try:
        with contextlib.suppress(_RehearsedError):
            _results(op, args)
    finally:
        rehearsed.reset(token)
    return keys


def run(backend: Adapter, device: str, op: Op, values: Sequence[Any]) -> Sequence[Tensor]:
    args = op.arguments(*[v if type(v) in PLAIN else fetch(v) for v in values])
    results = _results(op, args)
    if backend.NAME != "jax":
        return list(map(backend.from_host, results))
    data, arrays = first_jax_array(values), []
    for i, array in enumerate(results):
        if i in op.indices and not jax.enable_x64.value:
            array = array.astype(np.int32)
        arrays.append(_private_jax.put(array, data.sharding, data.committed))
    return arrays
