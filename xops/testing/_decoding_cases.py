"""Cases of the ops that take a request: its history, bias, grammar's mask and bans."""

from typing import Any

import numpy as np

from xops._sampling.penalties import PENALTIES
from xops.testing import _sampling_cases as sampling
from xops.testing._case import Case
from xops.testing._choices import Choices

_AXES = sampling.AXES | {"prompt": "bp", "generated": "bg", "bitmask": "bv"}


def _history(c: Choices, pool: np.ndarray, length: int) -> np.ndarray:
    """A long one has tokens that only its start holds, and one that it holds hundreds of times."""
    ids = c.rng.choice(pool[: c.pick(1, 2, 3, 9)], length)
    if length > 99:
        rare = c.rng.choice(pool[len(pool) // 2 :], length)
        ids[4:] = np.where(c.rng.random(length) < c.pick(0, 0.9), pool[-1], rare)[4:]
        ids[-2:] = c.pick(ids[:2], ids[-2:])
    is_padding = np.arange(length) >= c.pick(0, length // 2, length - 1, length)
    is_padding = c.pick(is_padding, is_padding, is_padding[::-1]) & c.has("padding", 0.5)
    return np.where(is_padding, c.pick(-1, -1, -100), ids)


def _histories(c: Choices, order: np.ndarray) -> dict[str, Any]:
    """Of the likeliest, the first and the last class, and others. `order` ranks the classes."""
    pools, classes = [], order.shape[1]
    for row in order:
        likely = c.rng.permutation([*row[:3], row[0], 0, classes - 1])
        pools.append(np.r_[likely, c.rng.choice(row, min(classes // 4, 600))])
    lengths = c.setting(2, 5, 9), c.setting(1, 3, 7, 12)
    long = c.setting(130, 600, 2100), c.setting(70, 300, 1100)
    if "many-draws" not in c.kinds and c.has("long-history", 0.35, True):
        lengths = long
    elif c.has("empty", 0.1, True):
        lengths = lengths[0], 0
    prompt, generated = (np.stack([_history(c, pool, n) for pool in pools]) for n in lengths)
    if c.has("placeholders", 0.2):
        prompt[:, 0] = classes + c.pick(0, order[:, 0])
    return c.wanted(prompt=prompt, generated=generated)


def _bitmask(c: Choices, shape: tuple[int, ...]) -> np.ndarray:
    *rows, classes = shape
    other = c.setting(classes + 40, (classes - 1) // 32 * 32 or classes + 64)
    width = other if c.wants("bitmask") and c.has("other-vocabulary", 0.3, True) else classes
    return c.rng.random((*rows, width)) < c.pick(0.3, 0.7, 0.9)


def _request(c: Choices, logits: np.ndarray) -> tuple[dict[str, Any], dict[str, str]]:
    """The options of `adjust_logits`, and their axes. `logits` may have an axis of positions."""
    rows, classes = len(logits), logits.shape[-1]
    order = np.argsort(-logits.astype("f8").reshape(rows, -1, classes).max(1), kind="stable")
    options = _histories(c, order)
    # No round amounts: they could make two classes tie in one precision and not in another.
    amounts = (1.313, 1.871, 0.709), (0.373, 0.0913, -0.211), (0.531, 1.93, -0.613)
    if options:
        for name, values in zip(PENALTIES, amounts, strict=True):
            options |= sampling.option(c, name, rows, *values)
        options |= sampling.option(c, "no_repeat_ngram_size", rows, 1, 2, 2, 3, 3, 4)
    bias = c.rng.normal(0, 2, (rows, classes)) * (c.rng.random((rows, classes)) < 0.3)
    bias[:, order[0, 0]] = c.pick(0, -3.1, -np.inf if "masked" in c.kinds else -100)
    stops = c.rng.permuted(np.c_[order[:, :3], [classes - 1] * rows], axis=1)[:, : c.setting(1, 2)]
    if c.wants("stop_tokens") and stops.shape[1] > 1 and c.has("padding", 0.5):
        stops[-1, -1] = -1
    for name, value, dtype in (("bias", bias, "f4"), ("stop_tokens", stops, int)):
        if c.wants(name):
            options[name] = np.array(c.per_row(list(value), dtype), dtype)
    if "stop_tokens" in options:
        so_far = int((options.get("generated", np.zeros((1, 0)))[0] >= 0).sum())
        fewest = (max(so_far + change, 1) for change in (-1, 0, 1, 1, 2))
        options |= sampling.option(c, "min_tokens", rows, *fewest)
    options |= c.wanted(bitmask=_bitmask(c, logits.shape))
    shared = {"bias": "bv", "stop_tokens": "bs"}
    return options, _AXES | {k: v[-np.ndim(options.get(k, 0)) :] for k, v in shared.items()}


def adjust_logits(c: Choices) -> Case:
    logits = sampling.logits_for(c, *sampling.sizes(c))
    options, axes = _request(c, logits)
    return Case("adjust_logits", {"logits": logits} | options, axes)


def next_token(c: Choices) -> Case:
    logits = sampling.logits_for(c, *sampling.sizes(c))
    (rows, classes), (options, axes) = logits.shape, _request(c, logits)
    options |= sampling.filters(c, rows, classes) | sampling.seeds(c, rows)
    options |= sampling.option(c, "top_logprobs", rows, *(min(n, classes) for n in (1, 3, 20)))
    options |= c.wanted(logprobs=c.setting("raw", "processed", "processed"))
    case = Case("next_token", {"logits": logits} | options, axes)
    return sampling.with_copies(c, sampling.untied(c, case))


def verify_draft(c: Choices) -> Case:
    (rows, classes), drafts = sampling.sizes(c), c.setting(1, 2, 3, 5)
    rows, classes = min(rows, 9), min(classes, 50257)
    logits = sampling.logits_for(c, rows * (drafts + 1), classes).reshape(rows, -1, classes)
    # If the positions are alike, drafts repeat, and penalties and bans act on them.
    logits[:, 1:] = c.pick(logits[:, 1:], logits[:, :1])
    options, axes = _request(c, logits)
    # A draft model is near its target.
    near = logits[:, :-1].astype(np.float64) + c.rng.normal(0, c.pick(0.3, 1, 2), classes)
    near = np.maximum(near - near.max(-1, keepdims=True), c.pick(-np.inf, -5))
    if c.wants("draft_probs") and c.has("other-vocabulary", 0.3, True):
        near = c.setting(np.concatenate([near, near[..., :2]], -1), near[..., : classes // 2 + 1])
    probs = np.exp(near) / np.exp(near).sum(-1, keepdims=True)
    lengths = np.array([[c.pick(drafts, c.rng.integers(drafts))] for _ in range(rows)])
    is_padding = (np.arange(drafts) >= lengths) & c.has("padding", 0.5)
    options |= c.wanted(draft_probs=probs.astype(np.float32), return_logprobs=True)
    options |= sampling.filters(c, rows, classes) | sampling.seeds(c, rows)
    values = {"logits": logits, "draft_tokens": np.where(is_padding, -1, near.argmax(-1))}
    axes |= dict.fromkeys(("logits", "draft_probs", "bitmask"), "bkv") | {"draft_tokens": "bk"}
    return sampling.with_copies(c, sampling.untied(c, Case("verify_draft", values | options, axes)))
