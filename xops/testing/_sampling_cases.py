"""Cases of the ops that filter logits, draw from them, or score tokens under them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from xops._sampling.checks import OFF
from xops.testing._case import Case
from xops.testing._choices import Choices
from xops.testing._filtering import adjusted

AXES = dict.fromkeys((*OFF, "seed", "step"), "b") | {"logits": "bv", "tokens": "bn"}

_SIZES = (
    *("many-draws", "plain", "large-vocabulary", "square", "real-vocabulary"),
    *("plain", "large-vocabulary", "length-1", "large-batch", "large-vocabulary"),
)
# Some samplers make noise for every class of every draw, so both are limited together.
_MOST_DRAWS, _MOST_NOISE = 20_000, 1 << 22
_MOST_ROWS, _MOST_ELEMENTS = 1024, 1 << 19
_DEEP_DRAWS, _DEEP_ROWS = 200_000, 32_768


def sizes(c: Choices) -> tuple[int, int]:
    """Rows and classes."""
    side = c.size(3, 5)
    return {
        "plain": (c.size(2, 4), c.size(6, 12)),
        "many-draws": (1, side),
        "large-vocabulary": (c.size(2, 3), c.setting(33, 64, 129, 136, 257, 320, 1025, 4099)),
        "real-vocabulary": (2, c.setting(32003, 50257, 151936, 151936)),
        "square": (side, side),
        "length-1": c.setting((1, 1), (1, 9), (1, 40), (2, 1)),
        "large-batch": (c.setting(33, 70), c.size(6, 40)),
    }[c.one_of("plain" if c.lap % 2 else _SIZES[0], *_SIZES[1:])]


def _row(c: Choices, classes: int) -> np.ndarray:
    if "many-draws" in c.kinds:
        return c.rng.permutation(np.linspace(-1.5, 1.5, classes)) + c.rng.normal(0, 0.3, classes)
    x, position = c.rng.normal(0, c.pick(0.5, 1, 1, 2), classes), np.arange(classes)
    chosen = position == c.pick(0, classes - 1, c.rng.integers(classes))
    dropped = c.pick(c.rng.random(classes) < 0.5, position == 0, position >= classes // 2, ~chosen)
    # A few classes hold much of a model's mass, over a long tail. exp overflows float32 from 89 up.
    peaked = np.where(chosen | (c.rng.random(classes) < 5 / classes), np.log(classes) + x, x)
    real = c.pick(peaked, peaked, 3 * x, x + 25 * chosen) + c.pick(0, 20, 100, -100)
    x = np.round(real * 1024) / 1024 if c.has("real-values", 0.45) else x
    x = c.pick(np.zeros(classes), x.round(), x.round(), x) if c.has("ties", 0.3) else x
    return np.where(dropped & ~chosen & c.has("masked", 0.3), -np.inf, x)


def logits_for(c: Choices, rows: int, classes: int) -> np.ndarray:
    return np.stack([_row(c, classes) for _ in range(rows)]).astype(c.dtype)


def option(c: Choices, name: str, rows: int, *values: Any) -> dict[str, Any]:
    """One of `values` for all rows or for each, or in some the value that turns it off."""
    picked, is_off = [c.pick(*values) for _ in range(rows)], c.rng.random(rows) < 0.5
    off = type(values[0])(c.pick(0, -1) if name == "top_k" else OFF[name])
    if not c.wants(name):
        return {}
    if "many-draws" not in c.kinds and c.has("off"):
        picked = np.where(is_off, off, picked).tolist()
    return {name: c.per_row(picked, "f4" if type(off) is float else int)}


def filters(c: Choices, rows: int, classes: int) -> dict[str, Any]:
    if "many-draws" in c.kinds:
        return c.wanted(temperature=1.3, top_k=classes - 1, top_p=0.95, min_p=0.01)
    temperatures, counts = [0.5, 0.7, 1.3, 2.0], [2, 3, min(50, classes), classes // 2 + 1]
    top_p, min_p = [0.3, 0.62, 0.9, 0.95], [0.01, 0.1, 0.3]
    if c.has("extremes"):
        temperatures, counts = [0.02, 0.1, 1.3, 9.0], [1, max(classes - 1, 1), classes, classes + 9]
        top_p, min_p = [0.0, 0.01, 0.99, 0.999], [1e-6, 1e-3, 1.0]
    temperatures += [0.0] * 4 * c.has("greedy", 0.25)
    return {
        **option(c, "temperature", rows, *temperatures),
        **option(c, "top_k", rows, *counts),
        **option(c, "top_p", rows, *top_p),
        **option(c, "min_p", rows, *min_p),
    }


def seeds(c: Choices, rows: int) -> dict[str, Any]:
    """`key` is held as the integer that makes it."""
    numbers, steps = c.rng.integers(2**30, size=rows), c.rng.choice([0, 1, 77, 4000], rows)
    numbers[0] = c.pick(0, numbers[0])
    found = {"seed": c.per_row(numbers.tolist(), int)} if c.wants("seed") else {}
    found = found or c.wanted(key=int(numbers[0]))
    c.has("two-calls", 0.4 * ("many-draws" not in c.kinds))
    return found | ({"step": c.per_row(steps.tolist(), int)} if c.wants("step") else {})


def with_copies(c: Choices, case: Case) -> Case:
    elements = sum(np.size(value) for value in case.values.values())
    copies = max(2, min(_MOST_ROWS // len(case.data), _MOST_ELEMENTS // elements))
    return Case(case.op, case.values, case.axes, _DEEP_ROWS if "many-draws" in c.kinds else copies)


def untied(c: Choices, case: Case) -> Case:
    """Half precision makes ties of its own. No filter cuts through one unless the case has ties."""
    for _ in range(0 if "ties" in c.kinds else 4):
        flat = adjusted(case)
        is_kept = np.isfinite(flat.reference("filter_logits"))
        least = np.where(is_kept, flat.data, np.inf).min(-1, keepdims=True)
        is_tied = ((flat.data == least) & ~is_kept).reshape(case.data.shape)
        if not is_tied.any():
            break
        x = case.data.astype(np.float64)
        step = np.maximum(np.abs(x) * float(jnp.finfo(c.dtype).eps), 2.0**-10)
        case = case.but(logits=np.where(is_tied, x - step, x).astype(c.dtype))
    return case


def filter_logits(c: Choices) -> Case:
    logits = logits_for(c, *sizes(c))
    return untied(c, Case("filter_logits", {"logits": logits} | filters(c, *logits.shape), AXES))


def categorical(c: Choices) -> Case:
    logits = logits_for(c, *sizes(c))
    draws = min(_MOST_DRAWS, max(64, _MOST_NOISE // logits.size))
    values = {"logits": logits, "num_samples": _DEEP_DRAWS if "many-draws" in c.kinds else draws}
    values |= filters(c, *logits.shape) | seeds(c, len(logits)) | c.wanted(return_logprobs=True)
    values |= c.wanted(method=c.setting("iid", "iid", "stratified", "systematic"))
    values |= c.wanted(replace=c.setting(False, True) or values.get("method", "iid") != "iid")
    case = untied(c, Case("categorical", values, AXES))
    if values.get("replace", True):
        return case
    possible = np.isfinite(case.reference("filter_logits")).sum(1).min()
    return with_copies(c, case).but(num_samples=int(min(c.setting(2, 3, 9), possible)))


def logprobs(c: Choices) -> Case:
    logits = logits_for(c, *sizes(c))
    (rows, classes), width = logits.shape, c.setting(0, 0, 1, 5)
    ranks = c.rng.choice([0, 0, 1, 2, 40, classes // 2, classes], (rows, max(width, 1)))
    tokens = np.take_along_axis(np.argsort(-logits.astype("f8")), ranks.clip(max=classes - 1), 1)
    tokens[c.rng.random(tokens.shape) < 0.2] = c.pick(0, classes - 1)
    tokens[c.rng.random(tokens.shape) < 0.4 * c.has("padding")] = c.pick(-1, -100)
    values = {"logits": logits, "tokens": tokens if width else tokens[:, 0]}
    values |= filters(c, rows, classes) | c.wanted(return_entropy=True)
    return untied(c, Case("logprobs", values, AXES))
