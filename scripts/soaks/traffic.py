"""Mixed calls from several threads, with every result checked."""

import concurrent.futures
import contextlib
import itertools
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from harness import machine, native
from numpy.random import Generator
from rich.progress import track

import xops
from interop import _programs
from soaks import PATHS, Finding, on_path

_STAGES = 10
_new_sizes = itertools.count(1)

Job = tuple[np.ndarray, Callable[[Any, Any], Any]]
"""The data, and `call(module, data)` for xops or its reference."""


def _random_job(rng: Generator) -> Job:
    d = rng.integers(0, 8, (rng.integers(1, 5), rng.integers(8, 33)))
    d[0, 0] = 32
    x = rng.integers(-9, 9, (*d.shape, 1024 if rng.random() < 0.03 else 16)).astype("f4")
    grid, i, kind = rng.random((16, 16), "f4"), int(rng.integers(12)), rng.random()
    if kind < 0.02:
        size = next(_new_sizes)
        return grid, lambda m, x: m.as_strided(x, (size, 2), (0, 3), i)
    logits, ids = -grid[: len(d) ** 2], rng.integers(-1, 16, (len(d) ** 2, d.shape[1]))
    seen = {"generated": ids, "presence_penalty": 0.5}
    target, drafts = -grid.reshape(4, 4, 16)[: len(d)], d[:, :3]
    jobs: list[Job] = [
        (x, lambda m, x: m.expand(x, d)),
        (x, lambda m, x: m.expand(x, d)),
        (x[..., 0], lambda m, x: m.pool_by_duration(x, d, reduce="sum")),
        (d, lambda m, d: m.scale_durations(d, 0.1 + i / 4)),
        (d, lambda m, d: m.alignment(d)),
        (grid, lambda m, x: m.select(x, i % 2, i)),
        (grid, lambda m, x: m.strided_slice(x, [1], [i], [i + 4], [2])),
        (grid, lambda m, x: m.filter_logits(x, top_k=i + 1)),
        (-grid, lambda m, x: m.categorical(logits=x, temperature=0, seed=i)),
        (x[..., :8], lambda m, x: m.monotonic_durations(x)),
        (logits, lambda m, x: m.adjust_logits(x, **seen)),
        (logits, lambda m, x: m.next_token(x, **seen, temperature=0, seed=i).rank),
        (target, lambda m, x: m.verify_draft(x, drafts % 16, temperature=0, seed=i)[0]),
    ]
    return jobs[rng.integers(len(jobs))]


def _gradient(name: str, fn: Callable[[Any], Any], x: Any, cotangent: Any) -> Any:
    if name != "paddle":
        return native.pull_back(name, fn, [x], cotangent)[0]
    # `paddle.grad` crashes when two threads call it, even on Paddle's own operators.
    x.stop_gradient = False
    fn(x).backward(cotangent)
    return x.grad


def _is_right(rng: Generator, frameworks: Sequence[str]) -> bool:
    data, call = _random_job(rng)
    name = str(rng.choice(frameworks))
    given = native.tensor(name, data)
    got = native.values(call(xops, given))
    # An eager gradient in JAX is a trace, which would compile for each of these shapes.
    if name not in ("numpy", "jax") and data.ndim == got.ndim == 3 and rng.random() < 0.2:
        ones = native.tensor(name, np.ones_like(got))
        gradient = _gradient(name, lambda x: call(xops, x), given, ones)
        if native.values(gradient).sum() != call(xops.reference, np.ones_like(data)).sum():
            return False
    return bool(np.array_equal(got, call(xops.reference, data)))


def mixed_calls(calls: int, threads: int, frameworks: Sequence[str]) -> Iterator[Finding]:
    each = max(1, calls // (_STAGES * threads))

    def work(seed: int) -> int:
        rng = np.random.default_rng(seed)
        return sum(not _is_right(rng, frameworks) for _ in range(each))

    wrong, memory, programs = 0, [], []
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for stage in track(range(_STAGES), "calling", transient=True):
            with on_path(PATHS[stage % 2]):
                wrong += sum(pool.map(work, range(stage * threads, (stage + 1) * threads)))
            machine.release_free_memory()
            memory.append(machine.resident() >> 20)
            programs.append(len(_programs.held()))
    yield Finding(
        f"{each * _STAGES * threads:,} calls from {threads} threads, on both paths",
        f"{wrong} wrong",
        not wrong,
    )
    yield Finding(
        "programs held, by tenths",
        str(programs),
        max(programs) <= _programs.MOST_PROGRAMS + threads,
    )
    # Memory may rise until the cache is full. A short run is allowed 3 MB for each new program.
    allowed = 0.03 * memory[-1] + 3 * (programs[-1] - programs[_STAGES // 2])
    yield Finding(
        "resident MB, by tenths", str(memory), memory[-1] - memory[_STAGES // 2] <= allowed
    )


def interruptions(count: int) -> Iterator[Finding]:
    """Ctrl-C at random moments, and bad calls, each followed by a call that must be right."""
    rng, wrong = np.random.default_rng(0), 0
    x, d = rng.random((64, 4096), "f4"), np.full(64, 2)
    expected = xops.expand(x, d).copy()
    armed = False

    def interrupt(*_: object) -> None:
        if armed:
            raise KeyboardInterrupt

    previous, hook, lost = signal.signal(signal.SIGALRM, interrupt), sys.unraisablehook, []
    # An interrupt inside a finalizer comes here, and never reaches the program.
    sys.unraisablehook = lambda unraisable: lost.append(unraisable.object)
    for delay in rng.uniform(1e-5, 1e-3, count):
        with contextlib.suppress(KeyboardInterrupt):
            armed = True
            signal.setitimer(signal.ITIMER_REAL, delay)
            for _ in range(20):
                xops.expand(-x, d)
            armed = False
        armed = False
        with contextlib.suppress(ValueError):
            xops.expand(x, -d)
        wrong += not np.array_equal(xops.expand(x, d), expected)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)
    sys.unraisablehook = hook
    yield Finding(f"calls after {count} interrupts and bad calls", f"{wrong} wrong", not wrong)
    # JAX's own hook into the garbage collector can lose one too.
    ours = [source for source in lost if "jax" not in str(getattr(source, "__module__", ""))]
    yield Finding("interrupts that were swallowed", f"{len(ours)} lost", not ours)
