"""What a caller tells interop about a function, so that every framework can run it."""

import contextvars
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from interop._weak import WeakRegistry

Tensor = Any
"""A tensor of any supported framework."""

Array = Any
"""What a plan gets instead of a tensor: a NumPy array, a `Buffer`, JAX's own, or a `Spec`."""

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
    """For a view whose offset in its tensor changes with the tensor's size: by multiples of this
    many bytes. If that can misalign it, it is always treated as misaligned, to need one program."""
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

    def row_major_copy(self) -> "Buffer":
        """Made by the tensor's own framework."""
        self.was_used = True
        return self.adapter.buffer(self.adapter.compact(self.tensor))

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
    """If given, the kernel's last array is a status rather than a result, and this raises
    if the status shows bad input."""
    deterministic: Kernel | None = None
    """The kernel for a framework's deterministic mode, if this one adds with atomics."""
    output_sharding: tuple[int | None, ...] | None = None
    """For each axis of the first result, the axis of the first array whose sharding it keeps.

    Other results keep that of their leading axes. Only meshes with explicit axes need this.
    """
    tuning: Tuning = Tuning()


@dataclasses.dataclass(frozen=True, eq=False)
class Output(Spec):
    """In an eager call's arrays, a result of another call, which is then made first."""

    call: Call
    index: int


def stages(call: Call) -> list[Call]:
    """The calls that `call` needs, each once and after those that it needs, and then itself."""
    found: dict[int, Call] = {}
    for array in call.arrays:
        if type(array) is Output:
            found |= {id(stage): stage for stage in stages(array.call)}
    return [*found.values(), call]


class Retry(Exception):
    """Raised by `Call.check` if a quick kernel could not finish: `plan()` gives one that will."""

    def __init__(self, plan: Callable[[], Call]) -> None:
        self.plan = plan


class Route(enum.Enum):
    """Where a call is going to run, and so what its plan sees in place of the data."""

    HOST = enum.auto()
    """Now, on NumPy arrays. The plan may use buckets, or run its kernel itself, part by part."""
    DEVICE = enum.auto()
    """Now, on `Buffer`s. The plan may use buckets."""
    TRACE = enum.auto()
    """Inside a JAX trace or on a mesh. The kernel must take the exact sizes, and differentiate."""


Planned = Call | list[np.ndarray]
"""A call to make, or on the host the results themselves."""


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A function of tensors and plain values.

    Its six hooks get `args`, with an `Array` in place of each tensor. Two are required.
    """

    name: str
    arguments: Any
    """Makes `args`, most often as a NamedTuple. Stored graphs hold the arguments by its names."""
    plan: Callable[[Any, Route], Planned]
    """Checks the arguments and names a kernel."""
    abstract_eval: Callable[[Any], Sequence[Spec]]
    """The results' shapes from `Spec`s alone, for graphs."""
    vjp: Callable[[Any, Sequence[str], Sequence[Array], Route], Planned | None] | None = None
    """`vjp(args, wanted, cotangents, route)` plans the gradients of the arguments named `wanted`.
    If there is none, or it gives None, JAX differentiates the kernel of exact sizes."""
    decomposition: Callable[[Any, Any], Sequence[Tensor]] | None = None
    """`decomposition(xp, args)`: the op over `StandardOps`, with a `Symbol` for each of a graph's
    tensors. ONNX export and the graphs of Paddle and TensorFlow hold it instead of the kernel."""
    runtime_assert: Callable[[Any, Any], tuple[jax.Array, str] | None] | None = None
    """`runtime_assert(args, results)`: a traced condition and its error message, for a graph that
    holds the kernel. An op with a `decomposition` checks there instead."""
    on_rows: Callable[[Any, Callable[[Any], Any], int], "LocalCall | None"] | None = None
    """For data that is split over processes on its first axis, the call for one process's rows.

    `on_rows(args, local, first_row)` gets the caller's own values, and `local(value)` gives this
    process's rows of one. The data itself is replaced afterwards. None if that axis is no batch.
    """
    wrt: tuple[str, ...] | None = ()
    """The names of the arguments that receive gradients. None means all of them."""
    linear: bool = False
    """Whether gradients need only the shape of the first argument, which then is not saved."""
    indices: tuple[int, ...] = ()
    """The results that are indices, which JAX callers get in their default integer type."""
    x64: bool = True
    """Whether to trace in 64-bit mode. Inside a caller's trace, the caller's mode holds."""
    inline: bool = False
    """Whether a call on JAX arrays stays in the caller's trace: the kernel may close over it."""

    def traced(self, args: Any) -> Call:
        """The plan for a trace."""
        call = self.plan(args, Route.TRACE)
        assert isinstance(call, Call)
        return call

    def differentiable(self, values: Sequence[Any]) -> Sequence[int]:
        """The positions of `wrt`."""
        return range(len(values)) if self.wrt is None else self._positions

    @functools.cached_property
    def _positions(self) -> Sequence[int]:
        return [self.arguments._fields.index(name) for name in self.wrt or ()]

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
