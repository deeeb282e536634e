"""One call of an op, and the random choices that make it."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from xops import reference

T = TypeVar("T")

KINDS = 8
"""How many kinds of shape each op has. Trials take them in turn."""
SEED_STEP = 10_000
"""From one trial's seed to the next, so that runs at nearby seeds have no case in common."""
# A compile takes longer than a hundred calls, so trials share 24 forms, five times each.
_FORMS, _ROUNDS = 3 * KINDS, 5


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

    @property
    def data(self) -> np.ndarray:
        return self.values[parameters(self.op)[0][0]]

    def but(self, **values: Any) -> "Case":
        return dataclasses.replace(self, values={**self.values, **values})

    def arguments(self) -> dict[str, Any]:
        """The values as the op takes them."""
        values = dict(self.values)
        if "bitmask" in values:
            allowed = np.pad(values["bitmask"], [(0, 0), (0, -self.data.shape[-1] % 32)])
            values["bitmask"] = np.packbits(allowed, -1, "little").view("<i4")
        return values

    def reference(self, op: str | None = None) -> Any:
        """The reference's answer. Another `op` gets those of the arguments that it takes."""
        positional, options = parameters(op or self.op)
        given = {k: v for k, v in self.arguments().items() if k in (*positional, *options)}
        return getattr(reference, op or self.op)(**given)


class Choices:
    """A trial's random choices. `form` settles what a compiler sees, and `rng` the values."""

    def __init__(
        self, seed: int, dtypes: Sequence[np.dtype], named: Collection[str], always: Collection[str]
    ) -> None:
        index, first = divmod(seed, SEED_STEP)
        lap, self.kind = divmod(index % _FORMS, KINDS)
        self.is_first_form = index % _FORMS == 0
        self.dtype = dtypes[(self.kind + lap) % len(dtypes)]
        self.form = np.random.default_rng([first, index % _FORMS, index // (_FORMS * _ROUNDS), 1])
        self.rng = np.random.default_rng(seed)
        self._named, self._always = named, always

    def wants(self, option: str) -> bool:
        """Whether this case gives the candidate `option`."""
        return (self.form.random() < 0.6 or option in self._always) and option in self._named

    def wanted(self, **options: Any) -> dict[str, Any]:
        return {name: value for name, value in options.items() if self.wants(name)}

    def size(self, least: int, most: int) -> int:
        return int(self.form.integers(least, most + 1))

    def setting(self, *options: T) -> T:
        return options[self.form.integers(len(options))]

    def pick(self, *options: T) -> T:
        return options[self.rng.integers(len(options))]

    def floats(self, *shape: int, mean: float = 0, special: bool = True) -> np.ndarray:
        """Normal values; if `special`, in a third of the cases with an infinity or NaN or two."""
        x = self.rng.normal(mean, 1, shape).astype(self.dtype)
        if special and x.size and self.rng.random() < 1 / 3:
            x.flat[self.rng.integers(x.size, size=2)] = self.rng.choice(
                [np.inf, -np.inf, np.nan], 2
            )
        return x
