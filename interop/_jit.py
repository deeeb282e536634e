"""Runs a kernel through `jax.jit`: on an accelerator, on a mesh, or inside a caller's trace."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from interop import _runtime
from interop._cache import bounded
from interop._mesh import on_mesh
from interop._op import Call

MOST_PROGRAMS = 256


def raise_if_out_of_memory(error: Exception) -> None:
    """Turns XLA's failure to allocate into a `MemoryError`."""
    if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
        raise MemoryError(
            f"xops ran out of memory ({error}). Use a smaller batch, or call xops.clear_cache()."
        ) from error


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """A caller's strict modes are meant for the caller's own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def apart_from_caller(x64: bool) -> Iterator[None]:
    """Outside any trace, and compiled even while a caller debugs with `jax.disable_jit`."""
    with jax.core.eval_context(), jax.enable_x64(x64), jax.disable_jit(False):
        yield


@bounded(MOST_PROGRAMS)
def jitted(
    kernel: Callable[..., Any],
    static: tuple[Hashable, ...],
    output_sharding: tuple[int | None, ...] | None,
    shapes: Hashable,
) -> Callable[..., Any]:
    """One jitted function for each of `shapes`, so that dropping it frees its program."""

    def xops_kernel(*arrays: Any) -> Any:
        with usual_promotion():
            return on_mesh(lambda *given: kernel(*given, *static), arrays, output_sharding)

    return jax.jit(xops_kernel)


def _refuse_narrowing(array: Any) -> None:
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize == 8:
        if (array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) == array).all():
            return
        raise ValueError(
            "A NumPy array in a JAX trace holds integers beyond 32 bits, which the trace would "
            "wrap around. Turn on jax_enable_x64, or pass floats."
        )


def run_traced(call: Call) -> tuple[Any, ...]:
    """Runs `call` in whatever trace and 64-bit mode are current."""
    if not jax.enable_x64.value:
        for array in call.arrays:
            _refuse_narrowing(array)
    shapes = tuple([None if a is None else a.shape for a in call.arrays])
    return jitted(call.kernel, call.static, call.output_sharding, shapes)(*call.arrays)


def run_on_device(call: Call, x64: bool = True) -> tuple[Any, ...]:
    """Starts `call` on concrete arrays now, also inside a caller's trace, and does not wait."""
    _runtime.refuse_if_forked()
    try:
        with apart_from_caller(x64):
            results = run_traced(call)
    except (RuntimeError, ValueError) as error:
        raise_if_out_of_memory(error)
        raise
    if call.verify is not None:
        call.verify(*results)
    return results
