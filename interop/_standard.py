"""The few array operations in which an op is written for a graph that must run without xops."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from interop._op import Op, Shape, Spec, Tensor
from interop._trees import map_leaves, snapshot

Size = Any
"""An int, or what stands for one in a graph. Sizes add, subtract and compare with tensors."""


@dataclasses.dataclass(frozen=True, eq=False)
class Symbol(Spec):
    """A tensor of a graph, which checks read as a `Spec`."""

    tensor: Tensor


class StandardOps(Protocol):
    """What ONNX, TensorRT, TFLite and Paddle Inference all have, in one framework's operators.

    Tensors also take Python's arithmetic, comparisons, `&`, `|` and `~`. Indices are int64, and an
    axis is not negative. The framework differentiates the operations itself.
    """

    def describe(self, value: object) -> Spec | None:
        """None, unless `value` is one of the graph's tensors."""

    def constant(self, value: np.ndarray | Size) -> Tensor: ...

    def shape(self, x: Tensor) -> list[Size]: ...

    def as_size(self, scalar: Tensor) -> Size: ...

    def as_result(self, x: Tensor, shape: Shape) -> Tensor:
        """`x`, for the caller's own operators to follow, with the sizes that the graph lost."""

    def require(self, holds: Callable[[], Tensor], complaint: str, x: Tensor) -> Tensor:
        """`x`, once `holds()` is true throughout. A graph that cannot raise just gives `x`."""

    def insist(
        self, holds: Callable[[], Tensor], complaint: str, x: Tensor, of_sizes: bool = False
    ) -> Tensor:
        """The same, but a graph that cannot raise fails in an operator that is put there for it.

        `of_sizes` says that `holds` depends on sizes alone.
        """

    def measure(self, x: Tensor, axis: int) -> Tensor:
        """The size of an axis as `x` itself has it at run time, whatever an exporter assumes."""

    def open_axes_broadcast(self) -> bool:
        """Whether an open size may be 1 at run time beside another, or is taken to equal it."""

    def arange(self, size: Size) -> Tensor: ...

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor: ...

    def movable(self, x: Tensor) -> Tensor:
        """The same values, in a dtype that `take`, `concat`, `slice`, `flip` and `where` serve."""

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor: ...

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """Some formats read a size of 0 as "keep this axis", so the tensor should not be empty."""

    def unsqueeze(self, x: Tensor, axis: int) -> Tensor: ...

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...

    def slice(self, x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
        """As Python slices, for a positive step."""

    def flip(self, x: Tensor, axis: int) -> Tensor: ...

    def select(self, x: Tensor, axis: int, index: int) -> Tensor:
        """As Python indexes."""

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        """As `numpy.take`, for indices from 0 up. On any axis but the first, they are a vector."""

    def scatter(self, size: Size, index: Tensor, values: Tensor) -> Tensor:
        """Zeros, with `values` at `index`. All are vectors. Only a 0 may be written twice."""

    def where(self, keep: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
        """`keep` and `other` broadcast to the shape of `x`."""

    def cumsum(self, x: Tensor, axis: int) -> Tensor: ...

    def sum(self, x: Tensor, axis: int) -> Tensor: ...

    def max(self, x: Tensor) -> Tensor:
        """Of all elements."""

    def multiply(self, a: Tensor | Size, b: Tensor | Size) -> Tensor | Size:
        """Use this, and not `*`, where a factor may be a Python number."""

    def quotient(self, x: Tensor, divisor: Tensor | int) -> Tensor:
        """`x // divisor`, for `x` from 0 up to 2**31."""

    def floor(self, x: Tensor) -> Tensor: ...

    def ceil(self, x: Tensor) -> Tensor: ...

    def round(self, x: Tensor) -> Tensor:
        """Halves go to the even number."""

    def isnan(self, x: Tensor) -> Tensor: ...

    def softmax(self, x: Tensor) -> Tensor:
        """Over the last axis."""

    def matmul(self, a: Tensor, b: Tensor) -> Tensor: ...


def decompose(xp: StandardOps, op: Op, values: Sequence[Any]) -> list[Tensor]:
    """Adds `op` to the graph as standard operators, after the checks that need no values."""

    def described(value: Any) -> Any:
        spec = xp.describe(value)
        return snapshot(value) if spec is None else Symbol(spec.shape, spec.dtype, value)

    assert op.decomposition is not None
    args = op.arguments(*map_leaves(described, list(values)))
    specs = op.abstract_eval(args)
    results = zip(op.decomposition(xp, args), specs, strict=True)
    return [xp.as_result(xp.cast(result, spec.dtype), spec.shape) for result, spec in results]


def no_standard_form(op: Op, target: str) -> str:
    # A wrapped function's name ends in random digits.
    return (
        f"{op.name.partition('-')[0]} has no form in standard {target} operators. Keep it outside "
        "the exported model, and call it on that model's inputs or outputs."
    )
