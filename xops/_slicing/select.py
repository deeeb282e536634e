"""`select`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int

from interop._extend import (
    Array,
    Call,
    LocalCall,
    Op,
    Route,
    Spec,
    Tensor,
    apply,
    entry_point,
    publish,
)
from xops import _checks
from xops._kernels import exactly, fill_value, index_dtype, is_narrow_float
from xops._slicing import bounds, patterns, standard, views

_ALL = slice(None)


class SelectArgs(NamedTuple):
    x: Array
    dim: Any
    index: Any


@entry_point
def select(x: Tensor, dim: int, index: int, *, copy: bool | None = True) -> Tensor:
    """Entry `index` of axis `dim`, which is dropped: `torch.select`.

    >>> xops.select(np.arange(6).reshape(2, 3), 1, -1)
    array([2, 5])

    An index out of range is an `IndexError`; a traced one is filled as by JAX's `mode="fill"`,
    with NaN, the lowest signed or highest unsigned integer, or True.
    `copy` is as in `strided_slice`.
    """
    adapter = None if copy is True else views.viewer(x, copy)
    if adapter is not None:
        entry: tuple[Any, ...] = ()
        if adapter.HAS_VIEWS:
            shape = x.shape
            axis = _checks.axis_of("dim", dim, len(shape))
            # Counted from the front, a negative index would fix a compiler's size.
            entry = (_ALL,) * axis + (bounds.checked_index(shape[axis], axis, index),)
        view = adapter.slice_view(x, entry)
        if views.granted(view, copy):
            return view
    return apply(SELECT, SelectArgs(x, dim, index))[0]


def _kernel(x: jax.Array, index: Int[jax.Array, ""], axis: int, checked: bool) -> tuple[jax.Array]:
    """Entry `index` of `axis`. Unless it has been `checked`, one out of range gives a fill."""
    narrow = is_narrow_float(x.dtype)

    def entry(x: jax.Array, index: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, index, axis, keepdims=False)

    def entry_or_fill(
        x: jax.Array, fill: jax.Array, index: jax.Array, inside: jax.Array
    ) -> jax.Array:
        found = entry(x, index)
        if narrow:
            # LLVM turns a select on one condition back into bfloat16, which changes NaNs.
            return lax.cond(inside, lambda: found, lambda: jnp.full_like(found, fill))
        return jnp.where(inside, found, fill)

    if checked:
        return (exactly(entry, (x,), index),)
    fill = jnp.asarray(np.array(fill_value(x.dtype), x.dtype))
    return (exactly(entry_or_fill, (x, fill), *_in_range(index, x.shape[axis])),)


def _in_range(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """A traced index counted from the front, and whether it is one."""
    if index.dtype.kind == "u" and index.dtype.itemsize >= index_dtype().itemsize:
        index = jnp.minimum(index, jnp.iinfo(index_dtype()).max)
    index = index.astype(index_dtype()).reshape(())
    index = jnp.where(index < 0, index + size, index)
    return index, (index >= 0) & (index < size)


def _read(x: Any, dim: Any, index: Any) -> tuple[Array, int, Any]:
    x = _checks.as_array("x", x)
    axis = _checks.axis_of("dim", dim, x.ndim)
    if _checks.is_concrete(index):
        return x, axis, bounds.position(x.shape[axis], axis, index)
    if index.shape not in ((), (1,)) or index.dtype.kind not in "iu":
        raise TypeError(f"index is {index.dtype} of shape {index.shape}; expected one integer.")
    bounds.position(x.shape[axis], axis, 0)
    return x, axis, index


def _plan(args: SelectArgs, route: Route) -> Call:
    x = _checks.as_array("x", args.x)
    if call := patterns.copy_part(route, _entry_of, x, args.dim, args.index):
        return call
    x, axis, index = _read(x, args.dim, args.index)
    checked = type(index) is type(x.shape[axis]) is int
    if type(index) is int:
        index = bounds.offsets(index, x.shape[axis])
    sharding = (*range(axis), *range(axis + 1, x.ndim))
    return Call(_kernel, (x, index), (axis, checked), output_sharding=sharding)


def _entry_of(x: Spec, strides: Sequence[int], dim: Any, index: Any) -> patterns.Part:
    x, axis, index = _read(x, dim, index)
    shape, steps = ((*sizes[:axis], *sizes[axis + 1 :]) for sizes in (x.shape, strides))
    return index * strides[axis], shape, steps


def _abstract_eval(args: SelectArgs) -> list[Spec]:
    x, axis, _ = _read(*args)
    return [Spec((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)]


def _on_rows(args: SelectArgs, local: Any, first_row: int) -> LocalCall | None:
    return (SELECT, args, False) if _checks.axis_of("dim", args.dim, args.x.ndim) else None


SELECT: Op = publish(
    Op(
        "select",
        SelectArgs,
        _plan,
        _abstract_eval,
        wrt=("x",),
        linear=True,
        on_rows=_on_rows,
        decomposition=standard.select,
    )
)
