"""What a benchmark case is."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from harness import native

Role = Literal["xops", "peer", "floor", "context", "candidate"]


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str
    frameworks: Sequence[str]
    shape: tuple[int, ...] | None = None
    dtype: np.dtype | None = None

    def normal(self, shape: Sequence[int], spread: float = 1.0, dtype: Any = None) -> np.ndarray:
        values = np.random.default_rng(0).standard_normal(shape, np.float32) * spread
        return values.astype(self.dtype or dtype or np.float32, copy=False)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contestant. A context row is checked like a peer, but is nobody's rival."""

    name: str
    run: Callable[[], Any]
    role: Role = "peer"
    waits: bool = True
    device: str | None = None
    """Where it runs, if its name says so and that is not the case's device."""
    call: Callable[[Callable[..., Any]], Any] | None = None
    """Makes the same call of any function in the op's place."""


def ours(op: Callable[..., Any], call: Callable[[Callable[..., Any]], Any]) -> Entry:
    """The row of xops, for which a candidate can stand in. It comes first among the entries."""
    return Entry("xops", functools.partial(call, op), "xops", call=call)


def replayed(name: str, call: Callable[[], Any]) -> Entry:
    """A call on torch's CUDA tensors, captured at its first run and then replayed."""
    torch = native.load("torch")

    @functools.cache
    def captured() -> tuple[Any, Any]:
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, call()

    def run() -> Any:
        graph, result = captured()
        graph.replay()
        return result

    return Entry(f"{name}, in a CUDA graph", run, "context")


@dataclasses.dataclass(frozen=True)
class Target:
    """xops on torch tensors must be `factor` times as fast as the fastest row that matches."""

    text: str
    factor: float
    framework: str | None = None
    names: tuple[str, ...] = ()
    role: Role = "peer"


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    entries: Callable[[str], Iterable[Entry]]
    """The contestants in one framework."""
    is_right: Callable[[np.ndarray], bool]
    nbytes: int = 0
    """What a call must write, or for a sampler read."""
    targets: Sequence[Target] = ()
    most_compiles: int | None = None
    measures_memory: bool = False
    series: str | None = None
    """Cases that differ only in size share one, and show from what size xops wins."""
    is_brief: bool = False
    """It serves its series alone, so it gets less time and no table."""
    calls: int = 1
    """How many calls of the op one run makes."""
    tokens: int = 0
    """How many one run generates, if its rate is given in tokens and not in bytes."""


def first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def label(shape: Sequence[int], dtype: np.dtype) -> str:
    return f"{tuple(shape)}" + ("" if dtype == np.float32 else f" {dtype}")


def equals(expected: np.ndarray, tolerance: float = 0) -> Callable[[np.ndarray], bool]:
    if tolerance and expected.itemsize < 4:
        tolerance = 0.1

    def is_right(got: np.ndarray) -> bool:
        if got.shape != expected.shape:
            return False
        if not tolerance:
            return bool(np.array_equal(got, expected))
        return np.allclose(got.astype("f4"), expected.astype("f4"), tolerance, tolerance)

    return is_right


def write_floor(name: str, device: str, nbytes: int) -> Iterable[Entry]:
    """Filling a reused buffer of the result's size; on a GPU, copying one."""
    if name not in ("numpy", "torch"):
        return
    buffer = native.tensor(name, np.zeros(nbytes // 4 + 1, "f4"), device)
    if device == "gpu":
        source = buffer.clone()
        yield Entry("floor: copy", lambda: buffer.copy_(source), "floor")
    else:
        fill = buffer.fill if name == "numpy" else buffer.fill_
        yield Entry("floor: fill", lambda: fill(1), "floor")
