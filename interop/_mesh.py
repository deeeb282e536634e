"""Lets a kernel that knows nothing of sharding run on a mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def on_mesh(
    fn: Callable[..., tuple[Any, ...]],
    arrays: Sequence[Any],
    output_sharding: tuple[int | None, ...] | None,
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
        placed = tuple(
            NamedSharding(mesh, PartitionSpec(*kept[: result.ndim]))
            for result in jax.eval_shape(fn, *plain)
        )
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=placed)(*arrays)
