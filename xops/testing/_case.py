"""One call of an op."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from xops import reference


@functools.cache
def parameters(op: str) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of what a candidate gets by position, and each keyword option's default."""
    found = inspect.signature(getattr(reference, op)).parameters.values()
    positional = tuple(p.name for p in found if p.kind is not p.KEYWORD_ONLY)
    if op == "categorical":
        positional = ("logits", "num_samples")
    return positional, {p.name: p.default for p in found if p.name not in (*positional, "probs")}


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    values: Mapping[str, Any]
    """Each argument by name. A `bitmask` is held as one bool for each class."""
    axes: Mapping[str, str]
    """A letter for each axis of an array or list. Axes of one letter shrink together."""
    copies: int = 1
    """How often the batch is repeated, for an op that draws once from each row."""
    kinds: frozenset[str] = frozenset()
    """What makes it hard."""
    layout: str | None = None
    """That of its tensors in memory, unless it is row-major."""

    @property
    def data(self) -> np.ndarray:
        return self.values[parameters(self.op)[0][0]]

    def letters(self, name: str) -> str:
        """An option may have fewer axes than it could."""
        return self.axes.get(name, "")[: np.ndim(self.values.get(name, 0))]

    def but(self, **values: Any) -> "Case":
        return dataclasses.replace(self, values={**self.values, **values})

    def arguments(self) -> dict[str, Any]:
        """The values as the op takes them."""
        values = dict(self.values)
        if "bitmask" in values:
            *rows, classes = values["bitmask"].shape
            spare = np.ones((*rows, -classes % 32), bool)
            allowed = np.concatenate([values["bitmask"], spare], -1)
            values["bitmask"] = np.packbits(allowed, -1, "little").view("<i4")
        return values

    def reference(self, op: str | None = None) -> Any:
        """The reference's answer. Another `op` gets those of the arguments that it takes."""
        positional, options = parameters(op or self.op)
        given = {k: v for k, v in self.arguments().items() if k in (*positional, *options)}
        return getattr(reference, op or self.op)(**given)
