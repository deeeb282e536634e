"""Cases of the sampling ops: odd vocabularies, and flat, peaked, tied and masked logits."""

from typing import Any

import numpy as np

from xops.testing._case import Case, Choices

_AXES = {
    "logits": "bv",
    "prompt": "bp",
    "generated": "bg",
    "bias": "bv",
    "bitmask": "bv",
    "draft_tokens": "bk",
    "draft_probs": "bkv",
}
# Some samplers make noise for every class of every draw, so both are limited together.
_MOST_DRAWS, _MOST_NOISE = 20_000, 1 << 22
_MOST_ROWS, _MOST_LOGITS = 512, 1 << 19
# The first form is there to show a slight bias: it has one plain row, mild filters and many draws.
_DEEP_DRAWS, _DEEP_ROWS = 200_000, 32_768


def _sizes(c: Choices, largest: int) -> tuple[int, int]:
    """Rows and classes."""
    return [
        (1, c.size(3, 5)),
        (2, c.size(6, 9)),
        (2, c.setting(129, 136, 257)),
        (3, c.size(2, 4)),
        (1, c.setting(1000, 1025)),
        (2, c.setting(33, 63, 65)),
        (1, largest),
        (c.size(1, 2), c.size(1, 2)),
    ][c.kind]


def _row(c: Choices, classes: int) -> np.ndarray:
    if c.is_first_form:
        return c.rng.permutation(np.linspace(-1.5, 1.5, classes)) + c.rng.normal(0, 0.3, classes)
    x, position = c.rng.normal(0, c.pick(0.5, 1, 1, 3), classes), np.arange(classes)
    chosen = position == c.pick(0, classes - 1, c.rng.integers(classes))
    dropped = c.pick(c.rng.random(classes) < 0.5, position == 0, position >= classes // 2, ~chosen)
    masked = np.where(dropped & ~chosen, -np.inf, x)
    # exp overflows float32 from 89 up.
    far = np.round(x * 64) / 64 + c.pick(100, -100)
    return c.pick(x, x, x, np.zeros(classes), 10.0 * chosen, x.round(), masked, masked, far)


def _logits(c: Choices, rows: int, classes: int) -> np.ndarray:
    return np.stack([_row(c, classes) for _ in range(rows)]).astype(c.dtype)


def _filters(c: Choices, classes: int) -> dict[str, Any]:
    if c.is_first_form:
        return c.wanted(temperature=1.3, top_k=classes - 1, top_p=0.95, min_p=0.01)
    return c.wanted(
        temperature=c.setting(0.0, 0.5, 0.7, 0.7, 1.0, 1.3, 2.0),
        top_k=c.setting(1, 2, 3, 3, min(50, classes), classes + 1),
        top_p=c.pick(0.01, 0.3, 0.62, 0.9, 0.95),
        min_p=c.pick(0.01, 0.1, 0.3),
    )


def _seeds(c: Choices) -> dict[str, Any]:
    """`key` is held as the integer that makes it."""
    seed = int(c.rng.integers(2**31))
    return (c.wanted(seed=seed) or c.wanted(key=seed)) | c.wanted(step=c.pick(0, 1, 77))


def _history(c: Choices, logits: np.ndarray, length: int) -> np.ndarray:
    """With repeats and padding, and with the likeliest, the first and the last class."""
    rows = []
    for row in logits:
        pool = [row.argmax(), 0, len(row) - 1, *c.rng.integers(len(row), size=3)]
        ids = c.rng.choice(c.rng.choice(pool, c.pick(1, 2, 6)), length)
        rows.append(np.where(np.arange(length) < c.pick(0, length // 2, length, length), ids, -1))
    return np.stack(rows)


def _adjustments(c: Choices, logits: np.ndarray) -> dict[str, Any]:
    allowed = c.rng.random(logits.shape) < c.pick(0.1, 0.5, 0.9)
    allowed[np.arange(len(logits)), np.isfinite(logits).argmax(1)] = True
    bias = c.rng.normal(0, 2, logits.shape) * (c.rng.random(logits.shape) < 0.3)
    # No round amounts: they could make two classes tie in one precision and not in another.
    options = c.wanted(
        prompt=_history(c, logits, 5),
        generated=_history(c, logits, 7),
        repetition_penalty=c.pick(1.313, 1.871, 0.709),
        frequency_penalty=c.pick(0.373, -0.211),
        presence_penalty=c.pick(0.531, -0.113),
        bias=bias.astype(np.float32),
        bitmask=allowed,
    )
    has_history = "prompt" in options or "generated" in options
    return {k: v for k, v in options.items() if has_history or not k.endswith("penalty")}


def _copies(c: Choices, logits: np.ndarray) -> int:
    if c.is_first_form:
        return _DEEP_ROWS
    return max(1, min(_MOST_ROWS // len(logits), _MOST_LOGITS // logits.size))


def filter_logits(c: Choices) -> Case:
    logits = _logits(c, *_sizes(c, c.setting(50257, 151936)))
    return Case("filter_logits", {"logits": logits} | _filters(c, logits.shape[1]), _AXES)


def categorical(c: Choices) -> Case:
    logits = _logits(c, *_sizes(c, c.setting(50257, 151936)))
    draws = min(_MOST_DRAWS, max(64, _MOST_NOISE // logits.size))
    values = {"logits": logits, "num_samples": _DEEP_DRAWS if c.is_first_form else draws}
    values |= _filters(c, logits.shape[1]) | _seeds(c) | c.wanted(return_logprobs=True)
    values |= c.wanted(method=c.setting("iid", "iid", "stratified", "systematic"))
    values |= c.wanted(replace=c.setting(False, True) or values.get("method", "iid") != "iid")
    if values.get("replace", True):
        return Case("categorical", values, _AXES)
    case = Case("categorical", values, _AXES, _copies(c, logits))
    possible = np.isfinite(case.reference("filter_logits")).sum(1).min()
    return case.but(num_samples=int(min(3, possible)))


def adjust_logits(c: Choices) -> Case:
    logits = _logits(c, *_sizes(c, 32003))
    return Case("adjust_logits", {"logits": logits} | _adjustments(c, logits), _AXES)


def next_token(c: Choices) -> Case:
    logits = _logits(c, *_sizes(c, 32003))
    values = {"logits": logits} | _adjustments(c, logits) | _filters(c, logits.shape[1]) | _seeds(c)
    values |= c.wanted(top_logprobs=min(3, logits.shape[1]), logprobs=c.setting("raw", "processed"))
    return Case("next_token", values, _AXES, _copies(c, logits))


def verify_draft(c: Choices) -> Case:
    (rows, classes), drafts = _sizes(c, 32003), c.size(1, 3)
    logits = _logits(c, rows * (drafts + 1), classes).reshape(rows, drafts + 1, classes)
    # A draft model is near its target.
    near = logits[:, :-1].astype(np.float64) + c.rng.normal(0, c.pick(0.3, 1, 2), classes)
    near = np.maximum(near - near.max(-1, keepdims=True), c.pick(-np.inf, -5))
    probs = np.exp(near) / np.exp(near).sum(-1, keepdims=True)
    lengths = np.array([[c.pick(drafts, drafts, c.rng.integers(drafts))] for _ in range(rows)])
    tokens = np.where(np.arange(drafts) < lengths, near.argmax(-1), -1)
    values = {"logits": logits, "draft_tokens": tokens} | _filters(c, classes) | _seeds(c)
    values |= c.wanted(draft_probs=probs.astype(np.float32))
    return Case("verify_draft", values, _AXES | {"logits": "bkv"}, _copies(c, logits))
