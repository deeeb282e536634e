"""Makes a failing case smaller and plainer, for as long as it fails in the same way."""

import dataclasses
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from interop._extend import is_float
from xops.testing._case import Case

_TOKEN_IDS = ("prompt", "generated", "draft_tokens", "stop_tokens", "tokens")
_COUNTS = ("max_len", "top_k", "shape", "token_lengths", "frame_lengths")
"""These stay at 1 or more."""
_DATA = ("encodings", "frames", "x", "durations", "scores", "logits", "bias")
_BOUNDS = ("starts", "ends", "strides", "offset", "index")

Step = Callable[[Case], Iterator[Case]]


def _cut(case: Case, letter: str, start: int, stop: int) -> Case | None:
    """`case` without `start:stop` of each axis called `letter`."""
    values = dict(case.values)
    for name, value in case.values.items():
        if letter in case.letters(name):
            rest = np.delete(value, np.s_[start:stop], case.letters(name).index(letter))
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
        for letter, size in zip(case.letters(name), np.shape(value), strict=False):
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
        if name in ("durations", *_COUNTS, *_BOUNDS) and np.asarray(value).dtype != object:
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
        if isinstance(value, np.ndarray) and is_float(value.dtype) and name in _DATA:
            for x in _plainer_floats(value, name not in _DATA[:3]):
                if np.array_equal(x.astype(value.dtype), value, equal_nan=True):
                    continue
                yield case.but(**{name: x.astype(value.dtype)})


def _kinds_of(case: Case) -> set[str]:
    """Those that a case can gain as it shrinks."""
    x, d = case.data, case.values.get("durations", np.ones((1, 1)))
    length = x.shape[case.values.get("axis", 1)] if case.op == "pool_by_duration" else None
    scores = (
        np.sort(x.astype(np.float64)) if {"logits", "scores"} & set(case.values) else np.zeros(1)
    )
    found = {
        "length-1": 1 in x.shape,
        "square": len(set(x.shape)) < x.ndim,
        "zeros": not d.all(),
        "empty-rows": not d.any(1).all(),
        "all-zero": not d.any(),
        "missing-frames": length is not None and d.sum(1).max() > length,
        "surplus-frames": length is not None and d.sum(1).max() < length,
        "ties": (np.diff(scores) == 0).any(),
    }
    return {kind for kind, holds in found.items() if holds}


def shrink(
    case: Case, fails: Callable[[Case], bool], others: Collection[str], seconds: float
) -> Case:
    """`fails` was last true of the case that is returned, if of any.

    It gains none of the `others`, which are kinds that would hide the fault at hand.
    """
    deadline = time.monotonic() + seconds
    avoided = {*others, "missing-frames"} - _kinds_of(case)

    def improve(case: Case, step: Step) -> Case:
        for simpler in step(case):
            if time.monotonic() > deadline:
                break
            if not avoided & _kinds_of(simpler) and fails(simpler):
                return simpler
        return case

    for _ in range(2):
        before = None
        while case is not before:
            before = case
            for step in (_shorter, _smaller):
                while (simpler := improve(case, step)) is not case:
                    case = simpler
        case = improve(case, _plainer)
    return case
