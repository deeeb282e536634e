"""Awkward shapes, through every op on both paths, in each framework, with gradients."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from harness import machine, native

import xops
from soaks import PATHS, Finding, on_path

# Peak memory may be this many times the largest of a call's input and result, beside what
# the compiler takes.
_MOST_TIMES, _SPARE_BYTES = 24, 400 << 20

Call = Callable[[Any, Any, np.ndarray], Any]
"""`call(module, x, durations)`, for xops or its reference."""


def _shapes(n: int) -> dict[str, tuple[tuple[int, int, int], int]]:
    """`(B, T, C)` and the duration of each token."""
    return {
        "very many tiny rows": ((n, 1, 1), 2),
        "one huge row": ((1, n, 1), 2),
        "one huge token": ((1, 1, 1), n),
        "very wide rows": ((1, 2, n), 2),
    }


_OPS: dict[str, Call] = {
    "expand": lambda m, x, d: m.expand(x, d),
    "pool_by_duration": lambda m, x, d: m.pool_by_duration(m.expand(x, d), d),
    "gaussian_expand": lambda m, x, d: m.gaussian_expand(x, d, max_len=_few_frames(d)),
    "alignment": lambda m, x, d: m.alignment(d, max_len=_few_frames(d)),
    "scale_durations": lambda m, x, d: m.scale_durations(d, 0.75, rounding="cumulative"),
    "strided_slice": lambda m, x, d: m.strided_slice(
        x, [0, 1, 2], [None] * 3, [None] * 3, [-2] * 3
    ),
    "as_strided": lambda m, x, d: m.as_strided(x, (d.size * x.shape[2], 2), (1, 0)),
    "select": lambda m, x, d: m.select(x, 1, -1),
    "filter_logits": lambda m, x, d: m.filter_logits(x, temperature=0.5, top_k=1),
    "categorical": lambda m, x, d: m.categorical(logits=x, temperature=0, seed=0, check=False),
    "monotonic_durations": lambda m, x, d: m.monotonic_durations(x, token_lengths=1),
    "adjust_logits": lambda m, x, d: m.adjust_logits(x, **_history(d)),
    "next_token": lambda m, x, d: m.next_token(x, **_history(d), temperature=0, seed=0).token,
    "verify_draft": lambda m, x, d: m.verify_draft(x, 0 * d[:, 1:], temperature=0, seed=0)[0],
}


def _history(d: np.ndarray) -> dict[str, Any]:
    return {"generated": 0 * d[..., None], "presence_penalty": 1}


def _few_frames(d: np.ndarray) -> int | None:
    """These ops hold a weight for each frame and token, so a huge row is cut short."""
    return 2 if d.shape[1] > 2 else None


def _is_right(call: Call, name: str, x: np.ndarray, d: np.ndarray, got: np.ndarray) -> bool:
    """The reference is slow, so it sees the first rows and tokens, where those stand alone."""
    if name == "monotonic_durations":
        # The one real token gets every frame.
        return bool((got[:, 0] == x.shape[1]).all() and not got[:, 1:].any())
    if name not in ("strided_slice", "as_strided", "select"):
        x, d = x[:2, :99], d[:2, :99]
        d = d if name == "scale_durations" else np.minimum(d, 9999)
    expected = call(xops.reference, x, d)
    return bool(np.allclose(got[tuple(map(slice, expected.shape))], expected, 1e-5))


def _run(call: Call, name: str, framework: str, x: np.ndarray, d: np.ndarray) -> tuple[bool, int]:
    """Whether the result and the gradient were good, and the result's bytes."""
    given = native.tensor(framework, x)
    result = call(xops, given, d)
    got = native.values(result)
    good = _is_right(call, name, x, d, got)
    if framework != "numpy" and got.dtype.kind == "f" and name != "alignment":
        ones = native.tensor(framework, np.ones_like(got))
        (gradient,) = native.pull_back(framework, lambda x: call(xops, x, d), [given], ones)
        # Each result is a weighted mean of the input, or twice one logit.
        expected = np.isfinite(got).sum() * (2 if name == "filter_logits" else 1)
        good &= bool(np.isclose(native.values(gradient).sum(dtype=np.float64), expected, 1e-4))
    return good, got.nbytes


def awkward(n: int, frameworks: Sequence[str], ops: Sequence[str] = ()) -> Iterator[Finding]:
    rng = np.random.default_rng(0)
    for title, (shape, duration) in _shapes(n).items():
        x, d = rng.uniform(2, 3, shape).astype(np.float32), np.full(shape[:2], duration, np.int32)
        failed, worst, start = [], 0, time.perf_counter()
        for name in ops or _OPS:
            for path, framework in ((p, f) for p in PATHS for f in frameworks):
                outcomes: list[tuple[bool, int]] = []
                native.load(framework)
                with on_path(path):
                    peak = machine.peak_growth(
                        lambda: outcomes.append(_run(_OPS[name], name, framework, x, d))  # noqa: B023
                    )
                ((good, nbytes),), worst = outcomes, max(worst, peak)
                if not good or peak > _MOST_TIMES * max(nbytes, 8 * n) + _SPARE_BYTES:
                    failed.append(f"{name} in {framework} on the {path} path ({peak >> 20} MB)")
            xops.clear_cache()
        seconds = time.perf_counter() - start
        measured = "; ".join(failed) or f"all right in {seconds:.0f} s; peak {worst >> 20} MB"
        yield Finding(title, measured, not failed)
