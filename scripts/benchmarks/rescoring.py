"""Cases of `logprobs`, forward and backward, as a trainer calls it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import native
from scipy import special

import xops
from benchmarks.cases import Case, Entry, Settings, Target, equals, label, ours

_USUAL = "float32 cross_entropy"
_ROWS_A_CHUNK = 16


def _cross_entropy(x: Any, ids: Any) -> Any:
    return -native.load("torch").nn.functional.cross_entropy(x.float(), ids, reduction="none")


def _in_chunks(x: Any, ids: Any) -> Any:
    parts = zip(x.split(_ROWS_A_CHUNK), ids[:, None].split(_ROWS_A_CHUNK), strict=True)
    found = [part.gather(1, i)[:, 0].float() - part.float().logsumexp(1) for part, i in parts]
    return native.load("torch").cat(found)


def cases(settings: Settings) -> Iterator[Case]:
    logits = settings.normal(settings.shape or (512, 50257), 3, native.BFLOAT16)
    tokens = logits.argmax(1)
    expected = -special.softmax(logits.astype("f4"), 1)
    expected[np.arange(len(logits)), tokens] += 1

    def entries(name: str) -> Iterator[Entry]:
        if name != "torch":
            return
        arrays = (logits, tokens, np.ones(len(logits), np.promote_types(logits.dtype, "f4")))
        x, ids, ones = (native.tensor(name, array, settings.device) for array in arrays)

        def gradient(op: Callable[..., Any]) -> Any:
            return native.pull_back(name, lambda x: op(x, ids), [x], ones)[0]

        yield ours(xops.logprobs, gradient)
        yield Entry(_USUAL, functools.partial(gradient, _cross_entropy))
        yield Entry("logsumexp and gather, in chunks", functools.partial(gradient, _in_chunks))

    title = f"logprobs {label(logits.shape, logits.dtype)}, forward and backward"
    targets = [Target("torch's loss", 2, "torch", (_USUAL,)), Target("the fastest peer", 1)]
    yield Case(title, entries, equals(expected, 1e-2), logits.nbytes, targets, measures_memory=True)
