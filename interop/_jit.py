"""Runs an op as an ordinary jitted function: inside a caller's trace, or on a mesh."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from interop import _programs, _runtime
from interop._compile import apart_from_caller, raise_if_out_of_memory, usual_promotion
from interop._frameworks import SCALARS, Adapter, adapter_of, two_accelerators
from interop._jax_devices import device_name
from interop._op import Call, Kernel, Op
from interop._trees import fetch, first_jax_array, is_traced, snapshot

# A call that takes longer may have compiled.
_COMPILE_SECONDS = 0.02


def _on_mesh(
    fn: Kernel,
    arrays: Sequence[Any],
    output_sharding: tuple[int | None, ...] | None,
    has_status: bool,
) -> tuple[Any, ...]:
    """`fn(*arrays)`. Explicit mesh axes are left to the compiler, but for those of the results."""
    shardings = [jax.typeof(array).sharding for array in arrays if array is not None]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if output_sharding is None or mesh is None:
        return fn(*arrays)
    spec = shardings[0].spec
    kept = [None if axis is None or axis >= len(spec) else spec[axis] for axis in output_sharding]
    with jax.sharding.use_abstract_mesh(mesh):
        plain = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tuple(arrays))
        ranks = [result.ndim for result in jax.eval_shape(fn, *plain)]
        if has_status:
            ranks[-1] = 0
        placed = tuple(NamedSharding(mesh, PartitionSpec(*kept[:rank])) for rank in ranks)
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=placed)(*arrays)


@_programs.cached
def _jitted(
    kernel: Kernel,
    static: tuple[Hashable, ...],
    output_sharding: tuple[int | None, ...] | None,
    has_status: bool,
    shapes: Hashable,
) -> Callable[..., Any]:
    """One jitted function for each of `shapes`, so that dropping it frees its program."""

    def xops_kernel(*arrays: Any) -> Any:
        with usual_promotion():
            return _on_mesh(
                lambda *inputs: kernel(*inputs, *static), arrays, output_sharding, has_status
            )

    return jax.jit(xops_kernel)


def _refuse_narrowing(array: Any) -> None:
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize == 8:
        if (array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) == array).all():
            return
        raise ValueError(
            "A NumPy array in a JAX trace holds integers beyond 32 bits, which the trace would "
            "wrap around. Turn on jax_enable_x64, or pass floats."
        )


def _invoke(backend: Adapter, call: Call) -> tuple[Any, ...]:
    if not jax.enable_x64.value:
        for array in call.arrays:
            _refuse_narrowing(array)
    kernel = call.deterministic if call.deterministic and backend.is_deterministic() else None
    shapes = tuple([None if a is None else a.shape for a in call.arrays])
    fn = _jitted(kernel or call.kernel, call.static, call.output_sharding, bool(call.check), shapes)
    start = time.perf_counter()
    outputs = fn(*call.arrays)
    # Under an eager vmap or grad, JAX compiles for sizes that the cache's key does not show.
    if time.perf_counter() - start > _COMPILE_SECONDS:
        _programs.make_room()
    return outputs


def trace(backend: Adapter, call: Call) -> tuple[Any, ...]:
    """Runs `call` in whatever trace and 64-bit mode are current. A trace cannot raise."""
    outputs = _invoke(backend, call)
    return outputs if call.check is None else outputs[:-1]


def _traced_value(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        return snapshot(value)
    # Plans read host values as NumPy's. JAX's own cannot change, so they need no copy.
    is_host = not isinstance(value, jax.core.Tracer) and device_name(value) == "cpu"
    return fetch(value) if is_host else value


def _beside(value: Any, backend: Adapter, data: jax.Array) -> Any:
    """An auxiliary argument for a kernel that runs where `data` lies."""
    adapter = adapter_of(value)
    if adapter is backend:
        theirs, ours = value.sharding.device_set, data.sharding.device_set
        if theirs == ours or not value.is_fully_addressable:
            return value
        if device_name(value) != "cpu" and (theirs & ours or not value.committed):
            return value
    if adapter is not None:
        here, there = backend.device(data), adapter.device(value)
        if "cpu" not in (here, there) and there not in here.split(","):
            raise two_accelerators(here, there)
    return snapshot(value)


def device_outside_jit(op: Op, values: Sequence[Any]) -> str | None:
    """The one CPU or GPU of a call on JAX arrays, or None if the call must take this path."""
    for value in values:
        if type(value) in SCALARS:
            continue
        if is_traced(value) if type(value) in (list, tuple) else isinstance(value, jax.core.Tracer):
            return None
    device = None if op.inline else device_name(first_jax_array(values))
    return device if device and device.startswith(("cpu", "cuda")) else None


def run(backend: Adapter, device: None, op: Op, values: Sequence[Any]) -> Sequence[jax.Array]:
    traced = is_traced(values)
    if op.inline:
        values = [v if isinstance(v, jax.Array) else snapshot(v) for v in values]
    elif traced:
        values = list(map(_traced_value, values))
    else:
        data = first_jax_array(values)
        values = [_beside(value, backend, data) for value in values]
    call = op.traced(op.arguments(*values))
    # Like any jitted function, an inline op keeps to the caller's mode, unless that would narrow.
    if op.inline and (traced or not op.x64):
        return trace(backend, call)
    if traced:
        with jax.disable_jit(False):
            return trace(backend, call)

    _runtime.refuse_if_forked()
    narrowed = () if jax.enable_x64.value else op.indices
    try:
        with apart_from_caller(op.x64):
            outputs = list(_invoke(backend, call))
            if call.check is not None:
                call.check(fetch(outputs.pop()))
            return [r.astype(np.int32) if i in narrowed else r for i, r in enumerate(outputs)]
    except (RuntimeError, ValueError) as error:
        raise_if_out_of_memory(error)
        raise
