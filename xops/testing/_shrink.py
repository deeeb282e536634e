"""Makes a failing case smaller and plainer, for as long as it fails in the same way."""

import dataclasses
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from interop._extend import is_float
from xops.testing._case import Case, parameters

# A candidate that compiles for each shape would otherwise take minutes.
_SECONDS = 15
_TOKEN_IDS = ("prompt", "generated", "draft_tokens")
_COUNTS = ("max_len", "top_k", "shape", "token_lengths", "frame_lengths")
"""These stay at 1 or more."""
_BOUNDS = ("starts", "ends", "strides", "offset", "index")

Step = Callable[[Case], Iterator[Case]]


def _without_options(case: Case, always: Collection[str]) -> Iterator[Case]:
    # These two settle what the other arguments mean.
    fixed = {*parameters(case.op)[0], *always, "axis", "replace"}
    for name in [name for name in case.values if name not in fixed]:
        yield dataclasses.replace(case, values={k: v for k, v in case.values.items() if k != name})


def _cut(case: Case, letter: str, start: int, stop: int) -> Case | None:
    """`case` without `start:stop` of each axis called `letter`."""
    values = dict(case.values)
    for name, value in case.values.items():
        if letter in case.axes.get(name, ""):
            rest = np.delete(value, np.s_[start:stop], case.axes[name].index(letter))
            values[name] = rest.tolist() if isinstance(value, list) else rest
        elif letter == "v" and name in _TOKEN_IDS:
            if ((value >= start) & (value < stop)).any():
                return None
            values[name] = np.where(value >= stop, value - (stop - start), value)
        elif (letter, name) in (("t", "token_lengths"), ("l", "frame_lengths")):
            values[name] = np.maximum(1, value - (value.clip(start, stop) - start))
    if letter == "v" and "draft_probs" in values:
        values["draft_probs"] = values["draft_probs"] / values["draft_probs"].sum(-1, keepdims=True)
    return dataclasses.replace(case, values=values)


def _shorter(case: Case) -> Iterator[Case]:
    sizes: dict[str, int] = {}
    for name, value in case.values.items():
        for letter, size in zip(case.axes.get(name, ""), np.shape(value), strict=False):
            sizes[letter] = min(size, sizes.get(letter, size))
    for parts in (2, 4, 8, 16):
        for letter, size in sizes.items():
            if size > parts // 2:
                step = -(-size // parts)
                cuts = (
                    _cut(case, letter, i, min(i + step, size)) for i in range(0, size, step)[::-1]
                )
                yield from filter(None, cuts)


def _smaller_numbers(x: np.ndarray, least: int) -> Iterator[np.ndarray]:
    """Whole numbers, each nearer to 0."""
    sizes = np.abs(x)
    options = [np.minimum(sizes, 1), np.minimum(sizes, 9), (sizes + 1) // 2]
    for i in np.argsort(-sizes, axis=None)[:12]:
        only = (np.arange(x.size) == i).reshape(x.shape)
        options += [
            np.where(only, n, sizes) for n in (0, sizes // 2, sizes - sizes // 8, sizes - 1)
        ]
    for option in options:
        smaller = (np.sign(x) * np.minimum(sizes, np.maximum(option, least))).astype(x.dtype)
        if (smaller != x).any():
            yield smaller


def _smaller(case: Case) -> Iterator[Case]:
    for name, value in case.values.items():
        if name in ("durations", *_COUNTS, *_BOUNDS):
            for x in _smaller_numbers(np.asarray(value), int(name in _COUNTS)):
                yield case.but(**{name: x if isinstance(value, np.ndarray) else x.tolist()})


def _plainer_floats(x: np.ndarray, is_scores: bool) -> Iterator[Any]:
    counting, finite = np.arange(1.0, x.size + 1).reshape(x.shape), np.isfinite(x)
    if x.size < 100 and not is_scores:
        yield counting
        yield np.where(finite, counting, x)
    yield np.where(finite, x, 0)
    yield np.round(x.astype(np.float64)) + 0.0


def _plainer(case: Case) -> Iterator[Case]:
    for name, value in case.values.items():
        if isinstance(value, np.ndarray) and is_float(value.dtype) and name != "draft_probs":
            for x in _plainer_floats(value, name not in ("encodings", "frames", "x")):
                if np.array_equal(x.astype(value.dtype), value, equal_nan=True):
                    continue
                yield case.but(**{name: x.astype(value.dtype)})


def _lacks_frames(case: Case) -> bool:
    if case.op != "pool_by_duration":
        return False
    return bool(case.values["durations"].sum(1).max() > case.data.shape[case.values.get("axis", 1)])


def shrink(case: Case, fails: Callable[[Case], bool], always: Collection[str]) -> Case:
    """`fails` was last true of the case that is returned, if of any."""
    deadline, lacked = time.monotonic() + _SECONDS, _lacks_frames(case)

    def improve(case: Case, step: Step) -> Case:
        for simpler in step(case):
            if time.monotonic() > deadline:
                break
            # Missing frames are a hard case of their own, and would hide the fault at hand.
            if _lacks_frames(simpler) <= lacked and fails(simpler):
                return simpler
        return case

    steps: list[Step] = [lambda case: _without_options(case, always), _shorter, _smaller]
    for _ in range(2):
        before = None
        while case is not before:
            before = case
            for step in steps:
                while (simpler := improve(case, step)) is not case:
                    case = simpler
        case = improve(case, _plainer)
    return case
