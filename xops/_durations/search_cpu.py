"""The search's shortcut for host memory."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from interop._extend import Call, Tuning, aligned_empty, run_on_cpu
from xops._buckets import OCTAVES, bucket
from xops._checks import INT64
from xops._durations.search_bucket_kernels import search_group
from xops._durations.search_kernels import FINE, blocks_for
from xops._spans import Span

RUN, FEWEST_TOKENS = 16, 32
"""The search reads neighbouring scores `RUN` at a time. Narrower rows do not fill its groups."""
_GROUP_ROWS, _GROUP_LANES = 16, 1024
_MOST_THREADS = 8
_SERIAL = Tuning(reads=0)


def _groups(order: list[int], sizes: list[int], room: int) -> Iterator[list[int]]:
    group: list[int] = []
    used = 0
    for row in order:
        if used + sizes[row] > room or len(group) == _GROUP_ROWS:
            yield group
            group, used = [], 0
        group.append(row)
        used += sizes[row]
    yield group


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def search(
    scores: np.ndarray, memory: Span, tokens: np.ndarray, frames: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's durations and status, by groups of rows with about as many frames.

    A group stays in cache and skips its padding: 5 ms against 23 for (32, 800, 160).
    """
    (length, width), (step, *strides) = scores.shape[-2:], memory.strides
    run = RUN if strides[1] == 1 and strides[0] >= RUN else 1
    lanes = bucket(width + run, OCTAVES, _GROUP_LANES)
    static = (scores.dtype, lanes, run, bucket(blocks_for(length), OCTAVES, 32))
    sizes = np.array((length, width, memory.size, *strides), np.int32)
    table = np.stack([memory.origin + np.arange(len(tokens)) * step, tokens, frames])
    runs = (tokens.clip(0, width) // run + 1).tolist()
    durations, status = aligned_empty((len(runs), width), INT64), np.empty(len(runs), np.int8)
    durations[...] = 0

    def search_one(group: list[int]) -> None:
        rows = np.zeros((3, _GROUP_ROWS), np.int32)
        rows[:, : len(group)] = table[:, group]
        arrays = (sizes, memory.first, memory.last, rows)
        counts, starts, found = run_on_cpu(Call(search_group, arrays, static, tuning=_SERIAL))
        status[group] = found[: len(group)]
        for row, start, outcome in zip(group, starts.tolist(), found.tolist()):  # noqa: B905
            if outcome == FINE:
                durations[row, : tokens[row]] = counts[start : start + tokens[row]]

    groups = list(_groups(np.argsort(-frames).tolist(), runs, lanes // run))
    threads = min(len(groups), _cores(), _MOST_THREADS)
    if threads == 1:
        list(map(search_one, groups))
        return durations, status
    search_one([])  # Otherwise each thread would compile the program.
    # XLA keeps a loop of small steps to the thread that calls it, and releases the GIL.
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(search_one, groups))
    return durations, status
