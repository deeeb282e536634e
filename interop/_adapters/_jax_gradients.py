"""Eager `jax.grad`. Its tracers hold concrete arrays, so both passes can share eager programs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from interop._derivatives import JVP, VJP, jvp_arguments, vjp_arguments
from interop._jax_devices import device_name
from interop._linear import linear_map
from interop._memory import is_inexact
from interop._op import Op
from interop._trees import is_traced, snapshot

Apply = Callable[[Op, Sequence[Any]], Sequence[Array]]


def _is_concrete_on_one_device(x: Array) -> bool:
    """Also for a tracer of an eager `grad` or `jvp`, but not for one of `jit` or `vmap`."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    return isinstance(value, jax.Array) and device_name(value) is not None


def is_eager_gradient(op: Op, values: Sequence[Any]) -> bool:
    """Whether the only tracers are those of an eager `grad` or `jvp`, on one device."""
    wanted = _traced_positions(values)
    if not wanted or not set(wanted) <= set(op.differentiable(values)):
        return False
    arrays = [value for value in values if isinstance(value, jax.Array)]
    if not isinstance(values[0], jax.Array) or not all(map(_is_concrete_on_one_device, arrays)):
        return False
    return not is_traced([value for value in values if not isinstance(value, jax.Array)])


def _traced_positions(values: Sequence[Any]) -> list[int]:
    return [i for i, value in enumerate(values) if isinstance(value, jax.core.Tracer)]


def _conjugates(arrays: Sequence[Array]) -> list[Array]:
    return [x.conj() if x.dtype.kind == "c" else x for x in arrays]


def with_derivatives(apply: Apply, op: Op, values: Sequence[Any]) -> Sequence[Array]:
    wanted = _traced_positions(values)
    # The caller may overwrite a NumPy argument before the backward pass.
    kept = [value if isinstance(value, jax.Array) else snapshot(value) for value in values]
    for position in wanted:
        kept[position] = None

    def arguments(primals: Sequence[Array]) -> list[Any]:
        varied = dict(zip(wanted, primals, strict=True))
        return [varied.get(i, value) for i, value in enumerate(kept)]

    def push_forward(*arrays: Array) -> Sequence[Array]:
        tangents, primals = arrays[: -len(wanted)], arrays[-len(wanted) :]
        return apply(JVP, jvp_arguments(op, arguments(primals), wanted, tangents))

    def pull_back(*arrays: Array) -> Sequence[Array]:
        # VJP follows the other frameworks, whose complex gradients are the conjugates of JAX's.
        cotangents, primals = _conjugates(arrays[: -len(wanted)]), arrays[-len(wanted) :]
        return _conjugates(apply(VJP, vjp_arguments(op, arguments(primals), wanted, cotangents)))

    @jax.custom_jvp
    def call(*primals: Array) -> list[Array]:
        return list(apply(op, arguments(primals)))

    @call.defjvp
    def call_with_tangents(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
        results = call(*primals)
        inexact = [result for result in results if is_inexact(result.dtype)]
        found = iter(linear_map(push_forward, pull_back, tangents, primals, inexact))
        return results, [
            next(found) if is_inexact(result.dtype) else np.zeros(result.shape, jax.dtypes.float0)
            for result in results
        ]

    return call(*(values[position] for position in wanted))
