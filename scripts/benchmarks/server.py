"""A language-model server: requests with options of their own, which join and leave."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from harness import native

import xops
from benchmarks.cases import Case, Entry, Settings

_LONGEST_PROMPT, _MOST_GENERATED = 900, 400


def _request(rng: np.random.Generator, classes: int, prompt: int, generated: int) -> dict[str, Any]:
    return {
        "prompt": rng.integers(0, classes, prompt),
        "generated": rng.integers(0, classes, generated),
        "repetition_penalty": rng.choice([1, 1.1, 1.3]),
        "bias": {int(token): -5.0 for token in rng.integers(0, classes, rng.integers(4))},
        "seed": int(rng.integers(1 << 60)),
        "temperature": rng.choice([0, 0.7, 1]),
        "top_k": int(rng.choice([0, 20, 50])),
        "top_p": rng.choice([0.9, 0.95, 1]),
    }


def _options(requests: list[dict[str, Any]]) -> dict[str, Any]:
    options = {name: [request[name] for request in requests] for name in requests[0]}
    return options | {"top_logprobs": 5}


def cases(settings: Settings) -> Iterator[Case]:
    rows, classes = settings.shape or (32, 50257)
    logits, rng = settings.normal((rows, classes), 3), np.random.default_rng(0)
    largest = _options([_request(rng, classes, _LONGEST_PROMPT, _MOST_GENERATED)] * rows)
    steps = []
    for _ in range(700 * rows // 32):
        lengths = rng.integers(1, (_LONGEST_PROMPT, _MOST_GENERATED), (rng.integers(rows) + 1, 2))
        steps.append(_options([_request(rng, classes, *pair) for pair in lengths]))
    greedy: dict[str, Any] = largest | {"temperature": [0] * rows}
    expected = xops.reference.next_token(logits, **greedy).token

    def entries(name: str) -> Iterator[Entry]:
        if name != "torch":
            return
        x = native.tensor(name, logits, settings.device)

        def warm_up() -> Any:
            xops.warm_up(xops.next_token, x, **largest)
            return xops.next_token(x, **greedy).token

        def serve() -> Any:
            for options in steps:
                xops.next_token(x[: len(options["seed"])], **options)
            return xops.next_token(x, **greedy).token

        xops.clear_cache()
        yield Entry("xops.warm_up", warm_up, "context")
        yield Entry("xops", serve, "xops")

    title = f"a server: {len(steps)} steps of up to {rows} requests, {classes} classes"
    is_right = functools.partial(np.array_equal, expected)
    yield Case(title, entries, is_right, most_compiles=0, calls=len(steps))
