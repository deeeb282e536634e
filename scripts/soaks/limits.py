"""Large jobs, and jobs that are too large."""

import resource
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
from harness import machine

import xops
from interop._memory import aligned_copy
from soaks import Finding

# A job that fits a cache is cheaper for each byte than one that does not.
_TIME_SLACK, _MEMORY_SLACK, _NOISE_BYTES = 2, 1.5, 32 << 20


def _jobs(rows: int) -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(0)

    def data(*shape: int) -> np.ndarray:
        return aligned_copy(rng.standard_normal(shape, np.float32))

    x, d = data(rows, 128, 384), rng.integers(1, 20, (rows, 128))
    # Like with like: a power of two of rows is spared a copy, which ten times as many never are.
    logits = data(3 * rows, 128256)
    frames, scores = xops.expand(x, d), data(rows, 800, 160)
    seen: dict[str, Any] = {
        "generated": rng.integers(0, 128256, (3 * rows, 512)),
        "repetition_penalty": 1.2,
    }
    target, drafts = logits.reshape(rows, 3, -1), np.zeros((rows, 2), int)
    return {
        "expand": lambda: xops.expand(x, d),
        "scale_durations": lambda: xops.scale_durations(d, 1.3),
        "alignment": lambda: xops.alignment(d),
        "pool_by_duration": lambda: xops.pool_by_duration(frames, d),
        "gaussian_expand": lambda: xops.gaussian_expand(x, d),
        "monotonic_durations": lambda: xops.monotonic_durations(scores),
        "strided_slice": lambda: xops.strided_slice(frames, [1, 2], [0, 0], [None, None], [2, 2]),
        "as_strided": lambda: xops.as_strided(x, (x.size // 2 - 4, 8), (2, 1)),
        "select": lambda: xops.select(frames, 2, 7),
        "categorical": lambda: xops.categorical(logits=logits, seed=0),
        "filter_logits": lambda: xops.filter_logits(logits, top_k=50),
        "adjust_logits": lambda: xops.adjust_logits(logits, **seen),
        "next_token": lambda: xops.next_token(logits, **seen, seed=0, top_k=50, top_logprobs=5),
        "verify_draft": lambda: xops.verify_draft(target, drafts, seed=0),
    }


def _cost(job: Callable[[], object]) -> tuple[float, int]:
    """The best time, and the peak of a first call, which can reuse no memory."""
    xops.clear_cache()
    machine.release_free_memory()
    peak = machine.peak_growth(job)
    return min(timeit.repeat(job, number=1, repeat=4)), peak


def scaling(rows: int, timed: bool) -> Iterator[Finding]:
    usual, tenfold = ({op: _cost(job) for op, job in _jobs(n).items()} for n in (rows, 10 * rows))
    for op, (seconds, peak) in usual.items():
        slower, large_peak = tenfold[op][0] / seconds, tenfold[op][1]
        fits = large_peak <= 10 * _MEMORY_SLACK * peak + _NOISE_BYTES
        measured = f"{slower:.1f} times the time; peak {peak >> 20} MB, then {large_peak >> 20} MB"
        yield Finding(
            f"{op}, tenfold", measured, fits and (slower <= 10 * _TIME_SLACK or not timed)
        )
    xops.clear_cache()


def refusals() -> Iterator[Finding]:
    x = np.ones((2, 64), np.float32)
    requests: dict[str, Callable[[], object]] = {
        "durations of 2**62": lambda: xops.expand(x, [2**62, 1]),
        "durations of 2**28": lambda: xops.expand(x, [2**28, 1]),
        "max_len of 2**30": lambda: xops.expand(x, [1, 1], max_len=2**30),
        "an alignment of 2**31 frames": lambda: xops.alignment([2**31 - 2, 1]),
        "Gaussian durations of 1e9": lambda: xops.gaussian_expand(x, [1e9, 1]),
        "num_samples of 2**30": lambda: xops.categorical(probs=x, seed=0, num_samples=2**30),
        "an as_strided shape of 2**36": lambda: xops.as_strided(x, (2**36,), (0,)),
    }
    original = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + (1 << 30)
    for what, request in requests.items():
        resource.setrlimit(resource.RLIMIT_DATA, (cap, original[1]))
        start, answer = time.perf_counter(), "accepted"
        try:
            request()
        except (MemoryError, ValueError) as error:
            # NumPy's own subclass would mean that the allocation was tried.
            answer = type(error).__name__ if type(error).__module__ == "builtins" else answer
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, original)
        seconds = time.perf_counter() - start
        passed = answer != "accepted" and seconds < 1
        yield Finding(f"{what}, under a cap", f"{answer} in {seconds * 1e3:.1f} ms", passed)
