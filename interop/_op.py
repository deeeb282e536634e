"""What a caller tells interop about a function, so that every framework can run it."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

Tensor = Any
"""A tensor of any supported framework."""

Array = Any
"""What a plan sees in a tensor's place: a NumPy array, a JAX array or tracer, or a `Spec`."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """A tensor without its data. A size may be symbolic, or None where it is unknown."""

    shape: tuple[Any, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Call(NamedTuple):
    """`kernel(*arrays, *static)`, a pure JAX function that returns a tuple of arrays.

    An argument that receives a gradient must stand in `arrays` as the very object that the plan
    was given: that is how its derivative is found.
    """

    kernel: Callable[..., tuple[Any, ...]]
    arrays: tuple[Array | None, ...]
    static: tuple[Hashable, ...] = ()
    verify: Callable[..., None] | None = None
    """Sees concrete results, and raises if they show that the input was bad."""
    output_sharding: tuple[int | None, ...] | None = None
    """For each axis of the first result, the axis of the first array whose sharding it keeps.

    Other results keep that of their leading axes. Only meshes with explicit axes need this.
    """


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A function of positional arguments, of which any may be a tensor.

    Each hook gets those arguments with every tensor replaced by an `Array`.
    """

    name: str
    plan: Callable[..., Call]
    """Checks the arguments and names the kernel. Serves every device and every JAX trace."""
    abstract_eval: Callable[..., Sequence[Spec]]
    """The results' shapes from `Spec`s alone, for graphs."""
    wrt: Callable[..., Sequence[int]] = lambda *args: (0,)
    """The positions of the arguments that receive gradients."""
    linear: bool = False
    """Whether gradients need only the shape of the first argument, which then is not saved."""
    indices: tuple[int, ...] = ()
    """The results that are indices, which JAX callers get in their default integer type."""
    x64: bool = True
    """Whether to trace in 64-bit mode. Inside a caller's trace, the caller's mode holds."""
    cpu: Callable[..., Sequence[np.ndarray] | None] | None = None
    """A shortcut for host memory. None as its answer sends the call to `plan`."""
    cpu_vjp: Callable[..., Sequence[np.ndarray] | None] | None = None
    """The same for gradients: `cpu_vjp(wanted, cotangents, *args)`."""
    runtime_assert: Callable[..., tuple[Any, str] | None] | None = None
    """`runtime_assert(results, *args)`: a traced truth and its complaint, for graphs that can assert."""
    decomposition: Callable[..., tuple[Tensor, ...]] | None = None
    """The op in the caller's own standard operators, for ONNX export. Gets the raw tensors."""


_PUBLISHED: weakref.WeakValueDictionary[str, Op] = weakref.WeakValueDictionary()


def publish(op: Op) -> Op:
    """Lets a stored graph find `op` by its name, for as long as `op` lives."""
    _PUBLISHED[op.name] = op
    return op


def published(name: str) -> Op:
    op = _PUBLISHED.get(name)
    if op is None:
        raise ValueError(
            f"The graph calls {name}, which this process does not have. Import xops before "
            "running it. A function from interop.wrap lasts only as long as its own process."
        )
    return op
