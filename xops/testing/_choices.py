"""The kinds of hard case, and the random choices that give a trial some of them.

A case with no kind is tame throughout. So the kinds that a failure needs are its cause.
"""

import zlib
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Kinds = frozenset[str]

KINDS = {
    "plain": "nothing out of the ordinary",
    "length-1": "an axis of length 1",
    "square": "axes of equal length",
    "large-batch": "dozens of rows",
    "long-rows": "thousands of frames or elements",
    "strided": "tensors that are views of other memory",
    "non-finite": "inf or NaN among the data",
    "per-row": "an option with a value for each row",
    "two-calls": "one call compared with another",
    "zeros": "tokens with no frames",
    "empty-rows": "a row with no frames",
    "all-zero": "a batch with no frames",
    "long-tokens": "a token of many frames",
    "fractions": "durations that are not whole",
    "surplus-frames": "more frames than the durations add up to",
    "missing-frames": "fewer frames than the durations add up to",
    "negative": "negative axes, bounds or indices",
    "negative-strides": "negative strides",
    "out-of-range": "bounds past an axis's end",
    "open-bounds": "None as a bound",
    "empty": "an empty result or history",
    "many-draws": "enough draws to show a slight bias",
    "large-vocabulary": "hundreds of classes",
    "real-vocabulary": "a language model's vocabulary",
    "real-values": "values as large and as far apart as a model's",
    "ties": "equal scores",
    "masked": "scores of -inf",
    "greedy": "a temperature of 0",
    "extremes": "an option near the end of its range",
    "off": "an option at the value that turns it off",
    "padding": "padding among token ids, or around scores",
    "placeholders": "ids past the vocabulary in a prompt",
    "long-history": "hundreds of tokens of history",
    "other-vocabulary": "a mask or a drafter for more or fewer classes",
}
"""Each option that a candidate names is a kind too, and so is each dtype but the first."""

SEED_STEP = 10_000
"""From one trial's seed to the next, so that runs at nearby seeds have no case in common."""
SIZES = 10
"""How many sizes each op has. Trials take them in turn."""
# A compile takes longer than a hundred calls, so trials share their shapes and options.
_FORMS, _ROUNDS = 4 * SIZES, 3


class Choices:
    """A trial's random choices. `form` settles what a compiler sees, and `rng` the values.

    The trial has no set of kinds that is `avoided`. Another `attempt` has other values.
    """

    def __init__(
        self,
        seed: int,
        attempt: int,
        dtypes: Sequence[np.dtype],
        named: Collection[str],
        always: Collection[str],
        avoided: Collection[Kinds],
    ) -> None:
        index, first = divmod(seed, SEED_STEP)
        self.lap, self._slot = divmod(index % _FORMS, SIZES)
        self._seeds = [seed], [first, index % _FORMS, index // (_FORMS * _ROUNDS), 1]
        self.form = np.random.default_rng(self._seeds[1])
        self.rng = np.random.default_rng([seed, attempt, 2])
        self._named, self._always, self._avoided = named, always, avoided
        self.kinds: Kinds = frozenset()
        dtype = dtypes[(self._slot + self.lap) % len(dtypes)]
        self.dtype = dtype if dtype != dtypes[0] and self._takes(dtype.name) else dtypes[0]

    def _takes(self, kind: str) -> bool:
        kinds = self.kinds | {kind}
        if not any(avoided <= kinds for avoided in self._avoided if avoided):
            self.kinds = kinds
        return kind in self.kinds

    def has(self, kind: str, chance: float = 0.35, sets_form: bool = False) -> bool:
        """Each kind has a stream of its own, so that to leave one out changes no other."""
        rng = np.random.default_rng([*self._seeds[sets_form], zlib.crc32(kind.encode())])
        return bool(rng.random() < chance) and self._takes(kind)

    def one_of(self, *kinds: str) -> str:
        """This trial's kind of size, out of `SIZES`."""
        kind = kinds[self._slot]
        return kind if kind != "plain" and self._takes(kind) else "plain"

    def wants(self, option: str, chance: float = 0.6) -> bool:
        """Whether this case gives the candidate `option`."""
        return option in self._always or (option in self._named and self.has(option, chance, True))

    def wanted(self, **options: Any) -> dict[str, Any]:
        return {name: value for name, value in options.items() if self.wants(name)}

    def per_row(self, values: Sequence[Any], dtype: Any) -> Any:
        """All of `values`, or the first as a number."""
        is_by_row = self.form.random() < 0.8
        array = np.array(values, dtype)
        return array if self.has("per-row", 0.4, True) and is_by_row else values[0]

    def size(self, least: int, most: int) -> int:
        return int(self.form.integers(least, most + 1))

    def setting(self, *options: T) -> T:
        return options[self.form.integers(len(options))]

    def pick(self, *options: T) -> T:
        return options[self.rng.integers(len(options))]

    def floats(self, *shape: int, mean: float = 0, special: bool = True) -> np.ndarray:
        x = self.rng.normal(mean, 1, shape)
        scale, places = self.pick(1e-3, 300), self.rng.integers(x.size, size=2)
        specials = self.rng.choice([np.inf, -np.inf, np.nan], 2)
        x *= scale if self.has("real-values", 0.25) else 1
        if special and self.has("non-finite", 0.25):
            x.flat[places] = specials
        return x.astype(self.dtype)
