"""Linear functions with a transpose of their author's choosing, for every JAX transformation.

`jax.custom_vjp` would rule out forward mode, and `jax.custom_derivatives.linear_call` `vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Sequence[Array]]


class _Map(NamedTuple):
    """Both functions take their vectors, and then the same constants."""

    forward: Function
    transpose: Function
    vectors: int
    result_types: tuple[Any, ...]


_linear = Primitive("xops_linear")
_linear.multiple_results = True


def linear_map(
    forward: Function,
    transpose: Function,
    vectors: Sequence[Array],
    constants: Sequence[Array],
    like: Sequence[Array],
) -> Sequence[Array]:
    """`forward(*vectors, *constants)`, whose results have the types of `like`.

    Neither function is traced before it is needed, so an eager gradient calls `transpose` on
    concrete arrays.
    """
    types = tuple(jax.typeof(x).to_tangent_aval() for x in like)
    return _linear.bind(*vectors, *constants, map=_Map(forward, transpose, len(vectors), types))


def with_transpose(
    forward: Callable[..., Array], transpose: Callable[..., Array], x: Array, *indices: Array
) -> Array:
    """`forward(x, *indices)`, which is linear in `x`, and whose gradient is `transpose`."""

    @jax.custom_jvp
    def apply(x: Array, *indices: Array) -> Array:
        return forward(x, *indices)

    @apply.defjvp
    def apply_to_tangent(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        result, indices = apply(*primals), primals[1:]
        # Under shard_map, this marks the tangent as varying over the same axes as the indices.
        tangent = jnp.where(jnp.ones_like(indices[0], bool, shape=()), tangents[0], 0)
        return result, *linear_map(
            lambda *arrays: [with_transpose(forward, transpose, *arrays)],
            lambda *arrays: [with_transpose(transpose, forward, *arrays)],
            [tangent],
            indices,
            [result],
        )

    return apply(x, *indices)


def _evaluate(*arrays: Array, map: _Map) -> list[Array]:
    return list(map.forward(*arrays))


def _push_forward(primals: Sequence[Array], tangents: Sequence[Any], map: _Map) -> Any:
    tangents = tuple(ad.instantiate_zeros(tangent) for tangent in tangents)
    return jax.jvp(functools.partial(_evaluate, map=map), tuple(primals), tangents)


def _pull_back(cotangents: Sequence[Any], *arrays: Any, map: _Map) -> list[Array | None]:
    vectors, constants = arrays[: map.vectors], arrays[map.vectors :]
    found = map.transpose(*(ad.instantiate_zeros(c) for c in cotangents), *constants)
    pairs = zip(vectors, found, strict=True)
    return [*(g if ad.is_undefined_primal(x) else None for x, g in pairs), *[None] * len(constants)]


def _batch(axis_data: Any, arrays: Sequence[Array], axes: Sequence[int | None], map: _Map) -> Any:
    if all(axis is None for axis in axes):
        return _linear.bind(*arrays, map=map), [None] * len(map.result_types)
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    vectors = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs[: map.vectors]
    ]
    constants, their_axes = arrays[map.vectors :], axes[map.vectors :]
    forward = jax.vmap(map.forward, (*[0] * map.vectors, *their_axes))
    transpose = jax.vmap(map.transpose, (*[0] * len(map.result_types), *their_axes))
    types = tuple(jax.make_jaxpr(forward)(*vectors, *constants).out_avals)
    results = _linear.bind(*vectors, *constants, map=_Map(forward, transpose, map.vectors, types))
    return results, [0] * len(results)


_linear.def_impl(_evaluate)
_linear.def_abstract_eval(lambda *types, map: map.result_types)
mlir.register_lowering(_linear, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_linear] = _push_forward
ad.primitive_transposes[_linear] = _pull_back
batching.fancy_primitive_batchers[_linear] = _batch
