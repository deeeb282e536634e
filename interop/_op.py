"""What a caller tells interop about a function, so that every framework can run it."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from interop._weak import WeakRegistry

Tensor = Any
"""A tensor of any supported framework."""

Array = Any
"""What a plan sees in a tensor's place: a NumPy array, a `Buffer`, JAX's own, or a `Spec`."""

Shape = tuple[Any, ...]
"""A size may be symbolic, or None where a graph leaves it open."""

Kernel = Callable[..., tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Spec:
    """A tensor without its data."""

    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """Memory on a device, which `tensor` keeps alive. To read it, a plan must `fetch` it."""

    adapter: Any
    tensor: Tensor
    address: int
    shape: Shape
    dtype: np.dtype
    ndim: int
    strides: tuple[int, ...] | None = None
    """In bytes. None is row-major."""
    step: int = 0
    """For a view that starts inside its tensor: its start moves in steps of these bytes."""
    base: "Buffer | None" = None
    """For a view, the buffer of the whole tensor."""
    reader: Callable[["Buffer"], np.ndarray] | None = None
    """Brings the values to the host, in place of the adapter."""
    was_used: bool = False
    """Whether a plan has read or copied the values, and so is not valid for other calls."""

    def view(self, address: int, shape: Shape, dtype: np.dtype, step: int = 0) -> "Buffer":
        """A row-major array in the same tensor's memory."""
        view = Buffer(self.adapter, self.tensor, address, shape, dtype, len(shape), step=step)
        view.base = self if self.base is None else self.base
        return view

    def read(self) -> np.ndarray:
        """Waits for the device."""
        self.was_used = True
        return self.reader(self) if self.reader else self.adapter.to_host(self.tensor)

    def __bool__(self) -> bool:
        """A flag may come as a tensor."""
        return bool(self.read())


class Tuning(NamedTuple):
    """What a kernel's author knows and XLA does not. It changes the speed alone."""

    reads: int | None = None
    """The bytes that the kernel reads, if that is less than all of its input."""
    library: bool = True
    """Whether sums may go to XLA's library, whose input must first be written to memory."""
    branches: bool = False
    """Whether it has many short steps and a branch, and so on a GPU should be a CUDA graph."""


class Call(NamedTuple):
    """`kernel(*arrays, *static)`, a pure JAX function that returns a tuple of arrays."""

    kernel: Kernel
    arrays: tuple[Array, ...]
    """Any may be None. From `Op.plan`, they begin with the arguments of `Op.wrt`, in that order."""
    static: tuple[Any, ...] = ()
    """Hashable: each value is a program of its own."""
    results: Sequence[tuple[Shape, np.dtype]] | None = None
    """If the kernel returns buckets: each result's true shape and dtype, in the leading bytes."""
    check: Callable[[Any], None] | None = None
    """If given, the kernel's last array is a status and no result. This raises if it is bad."""
    deterministic: Kernel | None = None
    """The kernel for a framework's deterministic mode, if this one adds with atomics."""
    output_sharding: tuple[int | None, ...] | None = None
    """For each axis of the first result, the axis of the first array whose sharding it keeps.

    Other results keep that of their leading axes. Only meshes with explicit axes need this.
    """
    tuning: Tuning = Tuning()


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A function of tensors and plain values.

    Its hooks get `args`, with an `Array` in each tensor's place. A hook that answers None leaves
    the call to the next: `cpu`, then `eager`, then `plan`.
    """

    name: str
    arguments: Any
    """Makes `args`, most often as a NamedTuple. Stored graphs hold the arguments by its names."""
    plan: Callable[[Any], Call]
    """Checks the arguments and names a kernel of exact sizes. Serves every device and trace."""
    abstract_eval: Callable[[Any], Sequence[Spec]]
    """The results' shapes from `Spec`s alone, for graphs."""
    wrt: tuple[str, ...] | Callable[[Any], Sequence[int]] = ()
    """The arguments that receive gradients: their names, or a function for their positions."""
    linear: bool = False
    """Whether gradients need only the shape of the first argument, which then is not saved."""
    indices: tuple[int, ...] = ()
    """The results that are indices, which JAX callers get in their default integer type."""
    x64: bool = True
    """Whether to trace in 64-bit mode. Inside a caller's trace, the caller's mode holds."""
    inline: bool = False
    """Whether a call on JAX arrays stays in the caller's trace: the kernel may close over it."""
    eager: Callable[[Any], Call | None] | None = None
    """A plan for tensors whose memory is at hand, which may use buckets and windows."""
    eager_vjp: Callable[[Any, Sequence[str], Sequence[Array]], Call | None] | None = None
    """The same for gradients: `eager_vjp(args, wanted, cotangents)`."""
    cpu: Callable[[Any], Sequence[np.ndarray] | None] | None = None
    """A shortcut for host memory, which gives the results."""
    cpu_vjp: Callable[..., Sequence[np.ndarray] | None] | None = None
    """The same for gradients, with the arguments of `eager_vjp`."""
    runtime_assert: Callable[[Any, Any], tuple[Any, str] | None] | None = None
    """`runtime_assert(args, results)`: a traced truth and its complaint, for a graph that holds
    the kernel. An op with a `decomposition` checks there instead."""
    decomposition: Callable[[Any, Any], Sequence[Tensor]] | None = None
    """`decomposition(xp, args)`: the op over `StandardOps`, with a `Symbol` for each of a graph's
    tensors. ONNX export and the graphs of Paddle and TensorFlow hold it in the kernel's place."""
    given_results: Callable[[Any, Sequence[Array]], Any] | None = None
    """`args` with what the results' shapes tell of them, for a gradient that cannot read values."""
    on_rows: Callable[[Any, Callable[[Any], Any], int], "LocalCall | None"] | None = None
    """For data that is split over processes on its first axis, the call for one process's rows.

    `on_rows(args, local, first_row)` gets the caller's own values, and `local(value)` gives this
    process's rows of one. The data itself is replaced afterwards. None if that axis is no batch.
    """

    def differentiable(self, values: Sequence[Any]) -> Sequence[int]:
        """The positions of `wrt`."""
        if callable(self.wrt):
            return self.wrt(self.arguments(*values))
        return self._positions

    @functools.cached_property
    def _positions(self) -> Sequence[int]:
        return [self.arguments._fields.index(name) for name in self.wrt]  # type: ignore[union-attr]

    def result_specs(self, values: Sequence[Any]) -> Sequence[Spec]:
        return self.abstract_eval(self.arguments(*values))


LocalCall = tuple[Op, Sequence[Any], bool]
"""An op, its arguments for one process's rows, and whether it may raise in that process alone."""

first_row: contextvars.ContextVar[int] = contextvars.ContextVar("first_row", default=0)
"""During such a call, where its rows begin in the whole batch, for errors to name them by."""

_PUBLISHED: WeakRegistry[Op] = WeakRegistry()


def publish(op: Op) -> Op:
    """Lets a stored graph find `op` by its name, for as long as `op` lives."""
    return _PUBLISHED.add(op.name, op)


def published(name: str) -> Op:
    op = _PUBLISHED.get(name)
    if op is None:
        raise ValueError(
            f"The graph calls {name}, which this process does not have. Import xops before "
            "running it. A function from interop.wrap lasts only as long as its own process."
        )
    return op
