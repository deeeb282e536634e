"""Runs a kernel on host memory: NumPy views in, writable NumPy arrays over XLA's results out."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from interop import _pool, _private_jax, _runtime
from interop._cache import bounded
from interop._jit import (
    MOST_PROGRAMS,
    apart_from_caller,
    raise_if_out_of_memory,
    usual_promotion,
)
from interop._memory import (
    KNOWN,
    WIDE,
    aligned_copy,
    aligned_empty,
    array_at,
    row_major_refusal,
    unsupported_dtype,
)
from interop._op import Call

# From about here malloc gives memory back to the system, and a fresh result faults it in again:
# 180 us against 60 for 1.5 MB.
_REUSE_FROM = 512 << 10
# Waking a second thread costs 30 us or more. For a result of 1.5 MB, one thread takes a quarter
# less time than two on an EPYC, and a fifth more on an Ice Lake.
_PARALLEL_FROM = 2 << 20
# NumPy copies into huge pages from here, and XLA never: 20 ms against 50 for 69 MB.
_STAGED_FROM = 4 << 20

# 512-bit vectors, where there are any, take a third off the sampler's pass.
_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
_SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_NO_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}

Kernel = Callable[..., tuple[Any, ...]]
Signature = tuple[tuple[tuple[int, ...], np.dtype] | None, ...]


class Tuning(NamedTuple):
    """What a kernel's author knows and XLA does not. It changes the speed alone."""

    reads: int | None = None
    """The bytes that the kernel reads, if that is less than all of its input."""
    library: bool = True
    """Whether sums may go to XLA's library, whose input must first be written to memory."""


_UNTUNED = Tuning()


def _compile(lowered: Any, options: dict[str, Any]) -> Any:
    try:
        return lowered.compile(options)
    except RuntimeError as error:
        # XLA's options come and go with its versions.
        if "compile option" not in str(error):
            raise
    return lowered.compile()


def _nbytes(spec: Any) -> int:
    return int(math.prod(spec.shape) * spec.dtype.itemsize)


class Program:
    """A kernel compiled for one signature. It runs at once, also inside a caller's JAX trace."""

    def __init__(
        self,
        kernel: Kernel,
        static: tuple[Hashable, ...],
        signature: Signature,
        x64: bool,
        tuning: Tuning,
    ) -> None:
        _runtime.start()
        device = _private_jax.host_device()
        sharding = jax.sharding.make_single_device_sharding(device)
        specs = [None if entry is None else jax.ShapeDtypeStruct(*entry) for entry in signature]
        given = [spec for spec in specs if spec is not None]
        for spec in given:
            if spec.dtype not in KNOWN:
                raise unsupported_dtype(spec.dtype)
        self._wide = any(spec.dtype in WIDE for spec in given)

        with apart_from_caller(x64), jax.set_mesh(None), usual_promotion():
            body = jax.jit(lambda *arrays: kernel(*arrays, *static), inline=True)
            results = body.eval_shape(*specs)
            self._results = [(result.shape, result.dtype) for result in results]
            self._nbytes = _nbytes(results[0]) if results else 0
            self._reuses = self._nbytes >= _REUSE_FROM
            if self._reuses:
                specs.append(jax.ShapeDtypeStruct(*self._results[0]))
                self._wide |= results[0].dtype in WIDE
            self._has_large_input = any(_nbytes(spec) >= _STAGED_FROM for spec in given)
            reads = sum(map(_nbytes, given)) if tuning.reads is None else tuning.reads
            small = reads + sum(map(_nbytes, results)) < _PARALLEL_FROM
            lowered = jax.jit(
                lambda *arrays: body(*arrays[: len(signature)]),
                in_shardings=sharding,
                out_shardings=sharding,
                donate_argnums=len(signature) if self._reuses else (),
                keep_unused=self._reuses,
            ).lower(*specs)
            options = (
                _OPTIONS | (_SERIAL if small else {}) | ({} if tuning.library else _NO_LIBRARY)
            )
            self._compiled = _compile(lowered, options)

    def __call__(
        self,
        arrays: Sequence[Any],
        shape: Sequence[int] | None = None,
        dtype: np.dtype | None = None,
    ) -> list[np.ndarray]:
        """The results; the first one's leading bytes are read as `shape` and `dtype` if given."""
        if _runtime.forked:
            _runtime.refuse_if_forked()
        if self._has_large_input:
            arrays = list(map(_shareable, arrays))
        if self._reuses:
            spare = _pool.take(self._results[0])
            # XLA never writes into memory that it does not own, so this stands in for a spare.
            arrays = (*arrays, aligned_empty(*self._results[0]) if spare is None else spare)
        try:
            if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                with apart_from_caller(x64=True):
                    results = self._compiled(*arrays)
            elif self._wide:
                with jax.enable_x64(True):
                    results = self._compiled(*arrays)
            else:
                results = self._compiled(*arrays)
            for result in results:
                # Even a blocking client returns early if it is still copying an unaligned input.
                result.block_until_ready()
        except (RuntimeError, ValueError) as error:
            raise_if_out_of_memory(error)
            raise
        views: list[np.ndarray] = []
        for owner, kind in zip(results, self._results, strict=True):
            address = owner.unsafe_buffer_pointer()
            if not views:
                owner = _pool.Lease(kind, owner, self._nbytes) if self._reuses else owner
                kind = kind[0] if shape is None else shape, kind[1] if dtype is None else dtype
            views.append(array_at(address, kind[0], kind[1], owner))
        return views


def constant(array: np.ndarray | None) -> Any:
    """A copy of a small argument for many calls. Each NumPy array costs a call 3 us more."""
    if array is None:
        return None
    sharding = jax.sharding.make_single_device_sharding(_private_jax.host_device())
    with jax.core.eval_context(), jax.enable_x64(True):
        return _private_jax.host_put()(aligned_copy(array), sharding, True)


def _shareable(array: Any) -> Any:
    if type(array) is not np.ndarray or array.nbytes < _STAGED_FROM or not row_major_refusal(array):
        return array
    return aligned_copy(array)


program = bounded(MOST_PROGRAMS)(Program)


def run_call(call: Call, x64: bool = True) -> list[np.ndarray]:
    results = program_for(call.kernel, call.arrays, call.static, x64)(call.arrays)
    if call.verify is not None:
        call.verify(*results)
    return results


def program_for(
    kernel: Kernel,
    arrays: Sequence[Any],
    static: tuple[Hashable, ...] = (),
    x64: bool = True,
    tuning: Tuning = _UNTUNED,
) -> Program:
    signature = tuple([None if a is None else (a.shape, a.dtype) for a in arrays])
    return program(kernel, static, signature, x64, tuning)


def run_on_cpu(
    kernel: Kernel,
    arrays: Sequence[np.ndarray | None],
    static: tuple[Hashable, ...] = (),
    shape: Sequence[int] | None = None,
    dtype: np.dtype | None = None,
) -> list[np.ndarray]:
    return program_for(kernel, arrays, static)(arrays, shape, dtype)
