"""Each op's gradient, worked out from the reference's answers in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xops import reference
from xops.testing._case import Case
from xops.testing._filtering import distributions

Gradients = dict[str, tuple[np.ndarray, Any]]
"""For each input, its gradient and the scale that errors are measured against."""

# So few terms, each -1 or 1, have a sum that is exact in bfloat16 in whatever order it is taken.
_MOST_TERMS = 1500


def cotangent_for(result: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    values = rng.choice([1, 2, 3, -1, -2] if result.size < 200 else [1, -1], result.shape)
    used = rng.random(result.shape) < _MOST_TERMS / result.size
    return np.where(used & np.isfinite(result), values, 0).astype(result.dtype)


def _moved(case: Case, cotangent: np.ndarray) -> Gradients:
    """Moving each element's number shows where its cotangents come from. Padding has number 0."""
    name, x = "encodings" if case.op == "expand" else "x", case.data
    numbers = np.arange(1, x.size + 1).reshape(x.shape)
    sources = case.but(**{name: numbers}, pad_value=0, return_lengths=False).reference()
    sums = np.bincount(np.ravel(sources), cotangent.ravel(), x.size + 1)
    return {name: (sums[1:].reshape(x.shape), 1)}


def _elementwise(case: Case, cotangent: np.ndarray) -> Gradients:
    """Moving all logits alike leaves the same classes kept."""
    x, step = case.data.astype(np.float64), 2.0**-30
    slope = (case.but(logits=x).reference() - case.but(logits=x - step).reference()) / step
    # The repetition penalty has a kink at 0.
    smooth = np.isfinite(slope) & (np.abs(x + case.values.get("bias", 0)) > step)
    dropped = (cotangent == 0) & np.isfinite(x)
    gradient = np.where(smooth, slope * cotangent, 0)
    return {"logits": (gradient, np.where(smooth | dropped, 10, np.inf))}


def _pooled(case: Case, cotangent: np.ndarray) -> Gradients:
    x, axis, ignore = case.data, case.values.get("axis", 1), case.values.get("ignore")
    kept = np.ones(x.shape) if ignore is None else (x != ignore) & ~np.isnan(x)
    if case.values.get("reduce", "mean") == "mean":
        counts = case.but(frames=kept * 1.0, reduce="sum", ignore=None).reference()
        cotangent = cotangent / np.maximum(counts, 1)
    spread = reference.expand(cotangent, case.values["durations"], max_len=x.shape[axis], axis=axis)
    return {"frames": (spread * kept, 1)}


def _gaussian(case: Case, cotangent: np.ndarray) -> Gradients:
    axis, durations = case.values.get("axis", 1), case.values["durations"].astype(np.float64)
    real = case.values.get("mask", durations > 0)
    x, g = (np.moveaxis(a.astype(np.float64), axis, 1) for a in (case.data, cotangent))
    identity = np.tile(np.eye(x.shape[1]), (len(x), 1, 1))
    weights = case.but(encodings=identity, axis=1, return_lengths=False).reference()  # (B, L, T)
    to_x = (np.moveaxis(weights.mT @ terms, 1, axis) for terms in (g, np.abs(g)))

    centres = (durations * real).cumsum(1) - durations / 2
    offsets = np.arange(weights.shape[1])[:, None] - centres[:, None]
    pull, to_weights = 2 * case.values.get("delta", 0.1) * offsets * weights, g @ x.mT
    to_centres = (pull * (to_weights - (weights * to_weights).sum(2, keepdims=True))).sum(1)
    # A duration moves its own centre by half, and every later one in full.
    to_durations = to_centres[:, ::-1].cumsum(1)[:, ::-1] - to_centres / 2
    terms = np.abs(pull * to_weights).sum((1, 2))[:, None]
    return {
        "encodings": (next(to_x), 1 + next(to_x)),
        # At 0 a token appears or vanishes, so there is no derivative.
        "durations": (to_durations, np.where(real & (durations > 0), 1 + terms, np.inf)),
    }


def _of_distribution(case: Case, pull: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Gradients:
    """`pull(p, logp)` gives the gradient of the scaled logits. A greedy row has none."""
    rows = distributions(case)
    logp, slack = np.array([of.logp for of in rows]), np.c_[[of.slack for of in rows]]
    temperature = np.c_[np.broadcast_to(case.values.get("temperature", 1), len(rows))]
    factor = np.where(temperature > 0, 1 / temperature, 1)
    gradient = pull(np.exp(logp), np.where(logp > -np.inf, logp, 0)) * factor
    return {"logits": (gradient, np.where(slack > 0, np.inf, 3 * factor))}


def _scored(case: Case, cotangent: np.ndarray) -> Gradients:
    tokens = case.values["tokens"].reshape(len(case.data), -1)
    weights, own = cotangent.reshape(tokens.shape) * (tokens >= 0), np.zeros(case.data.shape)
    np.add.at(own, (np.c_[: len(own)], tokens.clip(0)), weights)
    return _of_distribution(case, lambda p, logp: own - p * own.sum(1, keepdims=True))


def _entropy(case: Case, cotangent: np.ndarray) -> Gradients:
    def pull(p: np.ndarray, logp: np.ndarray) -> np.ndarray:
        return np.c_[cotangent] * p * ((p * logp).sum(1, keepdims=True) - logp)

    return _of_distribution(case, pull)


GRADIENTS: dict[str, Callable[[Case, np.ndarray], Gradients]] = {
    "expand": _moved,
    "pool_by_duration": _pooled,
    "gaussian_expand": _gaussian,
    "strided_slice": _moved,
    "as_strided": _moved,
    "select": _moved,
    "filter_logits": _elementwise,
    "adjust_logits": _elementwise,
    "logprobs": _scored,
    "entropy": _entropy,
}
