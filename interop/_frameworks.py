"""Finds a tensor's adapter, and imports no framework that the caller has not imported."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from interop._adapters.marks import runs_while_compiling
from interop._op import Buffer, Op, Shape, Spec, Tensor
from interop._streams import Stream

NAMES = ("numpy", "jax", "torch", "paddle", "tensorflow")
"""Each is the name of a framework's package, and of its module in `_adapters`."""

NOT_CONTIGUOUS = "the tensor's memory is not in row-major order"


class Adapter(Protocol):
    """What each module in `_adapters` provides. Devices are spelt "cpu" and "cuda:0"."""

    NAME: str
    MUTABLE: bool
    HAS_VIEWS: bool

    def owns(self, cls: type) -> bool:
        """Whether instances of `cls` are this framework's tensors."""

    def spec(self, x: Tensor) -> Spec: ...

    def device(self, x: Tensor) -> str: ...

    def is_symbolic(self, x: Tensor) -> bool:
        """Whether `x` stands for a value in a graph or a trace, and holds none."""

    def is_recorded(self, x: Tensor) -> bool:
        """Whether an op on `x` would go into a graph, or be kept for its gradient."""

    def is_deterministic(self) -> bool:
        """Whether the caller has asked that results repeat bit for bit."""

    def apply(self, op: Op, values: Sequence[Any]) -> Sequence[Tensor]:
        """Runs `op` in the caller's mode: plainly, recorded for gradients, or into a graph."""

    def buffer(self, x: Tensor) -> Buffer:
        """The memory of `x`, or of a copy if it does not hold the values as they read."""

    def compact(self, x: Tensor) -> Tensor:
        """A row-major copy in this framework's own memory, made on its current stream."""

    def in_cuda_graph(self, device: str) -> bool:
        """Whether the current stream is being captured."""

    # JAX's own arrays are XLA's already, and its adapter has none of the next four.

    def stream(self, device: str) -> Stream: ...

    def empty(self, shape: Shape, dtype: np.dtype, device: str) -> tuple[Tensor, int]:
        """Aligned memory from this framework's allocator, and its address."""

    def leading(self, x: Tensor, shape: Shape) -> Tensor:
        """The first elements of a vector from `empty`. `x` is not used again.

        Only for a framework whose streams have handles.
        """

    def gpu_memory(self, device: str) -> int | None:
        """The bytes that a GPU has, if this framework can tell."""

    def to_host(self, x: Tensor) -> np.ndarray:
        """The values of `x` for the length of a call: a view, if they lie in host memory."""

    def share(self, x: Tensor) -> np.ndarray:
        """The same, for as long as the view lives."""

    def host_refusal(self, array: np.ndarray) -> str | None:
        """Why this framework cannot share `array`, if it cannot."""

    def from_host(self, array: np.ndarray) -> Tensor:
        """A tensor that shares an array for which there is no refusal."""

    def export(self, x: Tensor) -> Any:
        """A DLPack producer that any consumer can take: `x`, or else a compact copy.

        A consumer that has no stream to name calls its `block_until_ready` first.
        """

    def adopt(self, producer: Any) -> Tensor:
        """A tensor that shares a capsule's memory, or a producer's, ordered after its stream."""

    def layout(self, x: Tensor) -> tuple[int, Sequence[int]]:
        """The address of the first element, and the strides in bytes."""

    def convert(self, x: Tensor, device: str, dtype: np.dtype, copy: bool) -> Tensor:
        """`x` on `device` as `dtype`, cut off from gradients; unless `copy`, shared if it can."""

    def describe(self, value: object) -> str | None:
        """The text of one of this framework's device or dtype objects."""

    def gpu_count(self) -> int: ...

    def current_gpu(self) -> int: ...

    def keeping_current_gpu(self) -> AbstractContextManager[Any]:
        """For work in JAX, which leaves the last GPU that it has used as the thread's current."""

    def synchronize(self, x: Tensor) -> None: ...

    def draw_key(self, like: Tensor) -> Any:
        """Two random uint32 from the framework's global generator. None if it has none."""

    def key_from(self, generator: object) -> Any:
        """The same from one of the framework's generators. None for any other object."""

    def slice_view(self, x: Tensor, index: tuple[int | slice, ...]) -> Tensor | str:
        """`x[index]` as a view, or why there is none."""

    def strided_view(
        self, x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Tensor | str:
        """A view from steps in memory, in elements from the first of `x`, or why there is none."""

    def call_opaque(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`, which this framework's compiler runs as it is instead of reading it."""

    def vjp(self, fn: Callable[..., Any], inputs: Sequence[Any], cotangent: Any) -> Sequence[Any]:
        """This framework's own gradients of `fn`, or None for each that it lacks. Not in NumPy."""


_MOST_TYPES = 512
SCALARS = frozenset((type(None), bool, int, float, str))
PLAIN = SCALARS | {list, tuple}
"""Most arguments are of these types, which a hot loop can pass over without a call."""
_LOADED: dict[str, Any] = {}


@runs_while_compiling
def _load(module: str) -> bool:
    return importlib.import_module(module) is not None


def adapter_named(name: str) -> Adapter:
    if name not in NAMES:
        raise ValueError(f"framework is {name!r}; expected one of {', '.join(NAMES)}.")
    if name not in _LOADED:
        _load("interop._adapters." + name)
        _LOADED[name] = sys.modules["interop._adapters." + name]
    return _LOADED[name]


def packages_of(cls: type) -> list[str]:
    """The frameworks that define `cls` or one of its bases."""
    roots = [str(base.__module__).split(".")[0].removesuffix("lib") for base in cls.__mro__]
    return [name for name in NAMES if name in roots]


def _find_adapter(cls: type) -> Adapter | None:
    found = None
    for name in packages_of(cls):
        if adapter_named(name).owns(cls):
            found = adapter_named(name)
    return found


adapter_of_type: Callable[[type], Adapter | None] = functools.lru_cache(_MOST_TYPES)(_find_adapter)
"""For code that torch.compile never reads. It warns of such a cache."""


@runs_while_compiling
def _framework_of(cls: type) -> str | None:
    adapter = adapter_of_type(cls)
    return None if adapter is None else adapter.NAME


def adapter_of(x: object) -> Adapter | None:
    """The adapter for `x`, or None if it is no tensor."""
    name = None if type(x) in PLAIN else _framework_of(type(x))
    return None if name is None else adapter_named(name)


def two_accelerators(first: str, second: str) -> ValueError:
    return ValueError(
        f"The tensors lie on two accelerators, {first} and {second}; expected one. "
        f"Move them together with xops.interop.to(tensors, device='{first}')."
    )


def adapter_for(name: str, x: object) -> Adapter:
    """The adapter for the argument `name`, which must be a tensor."""
    adapter = adapter_of(x)
    if adapter is None:
        raise TypeError(
            f"{name} is a {type(x).__name__}; expected a tensor of {', '.join(NAMES)}. "
            "Convert it first, for example with numpy.asarray."
        )
    return adapter


def is_recorded(values: Sequence[Any]) -> bool:
    """Whether a call on these values would go into a graph, or be kept for its gradient."""
    for value in values:
        adapter = None if type(value) in PLAIN else adapter_of(value)
        if adapter is not None and adapter.is_recorded(value):
            return True
    return False


def fresh_key(like: Any) -> Any:
    """A random key from the global generator of the framework of `like`, if it has one."""
    return (adapter_of(like) or adapter_named("numpy")).draw_key(like)


def key_from(generator: Any) -> Any:
    """A random key from a framework's generator, which advances. None for anything else."""
    packages = packages_of(type(generator)) if adapter_of(generator) is None else []
    return adapter_named(packages[0]).key_from(generator) if packages else None


def is_symbolic(x: Any) -> bool:
    adapter = adapter_of(x)
    return adapter is not None and adapter.is_symbolic(x)


def in_cuda_graph(x: Any) -> bool:
    """Whether `x` is a tensor on a GPU whose current stream is being captured."""
    adapter = adapter_of(x)
    if adapter is None or adapter.is_symbolic(x):
        return False
    return adapter.in_cuda_graph(adapter.device(x))
