"""Filtering by a full sort, and drawing from a running sum, in float64."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

# Top-p and min-p count as reached within this share.
_SLACK = 5e-7


def _filter_row(x: np.ndarray, temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> np.ndarray:
    if not (0 <= temperature < np.inf and top_k >= -1 and 0 <= top_p <= 1 and 0 <= min_p <= 1):
        raise ValueError("temperature must be 0 or more, top_k -1 or more, and shares 0 to 1.")
    if not x.size or not np.isfinite(x.max()):
        return x
    if temperature == 0:
        return np.where(np.arange(x.size) == x.argmax(), x, -np.inf)
    # Among equal classes the lower id is the likelier. Dividing could make two classes equal.
    order, x = np.argsort(-x, kind="stable"), x / temperature
    if 0 < top_k < x.size:
        x[order[int(top_k) :]] = -np.inf
    if top_p < 1:
        mass = np.exp(x[order] - x.max()).cumsum()
        x[order[np.argmax(mass >= top_p * (1 - _SLACK) * mass[-1]) + 1 :]] = -np.inf
    return np.where(np.exp(x - x.max()) >= min_p * (1 - _SLACK), x, -np.inf)


def for_each_row(value: Any, batch: tuple[int, ...], off: Any = None) -> np.ndarray:
    """An option as an array of the batch's shape, with `off` for each None."""
    given = np.array(value, object)
    if given.size == 0 and 0 in batch:
        return np.zeros(batch)
    if given.ndim not in (0, len(batch)):
        raise ValueError(f"An option has shape {given.shape}; expected no axes, or the batch's.")
    return np.broadcast_to(np.where(np.equal(given, np.array(None)), off, given), batch)


def filtered(x: np.ndarray, *options: Any) -> np.ndarray:
    batch = x.shape[:-1]
    columns = [
        for_each_row(value, batch, off)
        for value, off in zip(options, (1.0, 0, 1.0, 0.0), strict=True)
    ]
    result = np.empty(x.shape)
    for row in np.ndindex(batch):
        result[row] = _filter_row(x[row].astype(np.float64), *(float(c[row]) for c in columns))
    return result


def result_type(x: np.ndarray) -> type:
    return np.float64 if x.dtype.name == "float64" else np.float32


def filter_logits(
    logits: ArrayLike,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
) -> np.ndarray:
    x = np.asarray(logits)
    return filtered(x, temperature, top_k, top_p, min_p).astype(result_type(x))


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    x -= x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def logprobs(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    return_entropy: bool = False,
    check: bool = True,
) -> Any:
    given, ids = np.asarray(logits), np.asarray(tokens)
    x = filtered(given, temperature, top_k, top_p, min_p)
    found, entropy = np.where(ids < 0, 0, np.nan), np.full(x.shape[:-1], np.nan)
    for row in np.ndindex(entropy.shape):
        if np.isfinite(x[row].max(initial=-np.inf)):
            logp = log_softmax(x[row])
            entropy[row] = -sum(np.exp(logp[logp > -np.inf]) * logp[logp > -np.inf])
            # An id below the vocabulary reads the first entry, and one above it the last.
            found[row] = np.r_[0, logp, np.nan][ids[row].astype(int).clip(-1, len(logp)) + 1]
    results: list[np.ndarray] = [
        r.astype(result_type(given)) for r in (found, entropy)[: 1 + return_entropy]
    ]
    if check and any(np.isnan(result).any() for result in results):
        raise ValueError("A row has NaN, +inf or no mass, or a token is outside the vocabulary.")
    return tuple(results) if return_entropy else results[0]


def _draw_row(logp: np.ndarray, count: int, replace: bool, method: str, rng: Any) -> np.ndarray:
    if not replace:
        return np.argsort(-(logp + rng.gumbel(size=logp.size)), kind="stable")[:count]
    uniform = rng.random(1 if method == "systematic" else count)
    positions = uniform if method == "iid" else (np.arange(count) + uniform) / count
    ends = np.exp(logp).cumsum()
    return np.searchsorted(ends, positions * ends[-1], side="right")


def _entropy(seed: Any) -> int:
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(2**63))
    return np.random.randint(2**63) if seed is None else int(seed) % 2**64  # noqa: NPY002


def generators(
    seed: Any, key: Any, step: Any, batch: tuple[int, ...], purpose: int = 0
) -> Iterator[tuple[tuple[int, ...], np.random.Generator]]:
    """Each row's index and generator."""
    if 0 in batch:
        return
    if key is not None:
        if seed is not None:
            raise TypeError("Both seed and key were given; expected one at most.")
        words = np.asarray(jax.random.key_data(key)).astype(object)
        seed = words[..., 0] * 2**32 + words[..., 1]
    seeds, steps = np.array(seed, object), for_each_row(step, batch, 0)
    if seeds.size == 1 and seeds.shape != batch:
        seeds = seeds.reshape(())
    if seeds.ndim and seeds.shape != batch:
        raise ValueError(f"The seeds have shape {seeds.shape}; expected one, or the batch's shape.")
    shared = None if seeds.ndim else _entropy(seeds[()])
    for place, row in enumerate(np.ndindex(batch)):
        # One seed gives each place in the batch a stream. A row's own seed ignores its place.
        entropy = _entropy(seeds[row]) if shared is None else shared
        stream = 0 if shared is None else place
        yield row, np.random.default_rng([entropy, int(steps[row]) % 2**64, stream, purpose])


def categorical(
    *,
    logits: ArrayLike | None = None,
    probs: ArrayLike | None = None,
    seed: Any = None,
    key: Any = None,
    step: Any = 0,
    num_samples: int | None = None,
    replace: bool = True,
    method: str = "iid",
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    return_logprobs: bool = False,
    check: bool = True,
) -> Any:
    if (logits is None) == (probs is None):
        raise TypeError("categorical needs exactly one of logits and probs.")
    if method not in ("iid", "stratified", "systematic") or not (replace or method == "iid"):
        raise ValueError(
            f"method is {method!r}; expected a known one, and 'iid' for replace=False."
        )
    given = np.asarray(probs if logits is None else logits)
    with np.errstate(divide="ignore", invalid="ignore"):
        x = np.log(given.astype(np.float64)) if logits is None else given
    x = filtered(x, temperature, top_k, top_p, min_p)

    batch, count = x.shape[:-1], 1 if num_samples is None else num_samples
    samples, logprobs = np.full((*batch, count), -1), np.full((*batch, count), np.nan)
    for row, rng in generators(seed, key, step, batch):
        enough = (x[row] > -np.inf).sum() >= (1 if replace else count)
        if not (enough and (x[row] < np.inf).all()):
            if check:
                raise ValueError(f"Row {row} has NaN, +inf, a negative weight or too little mass.")
            continue
        logp = log_softmax(x[row])
        samples[row] = _draw_row(logp, count, replace, method, rng)
        logprobs[row] = logp[samples[row]]
    shape = batch if num_samples is None else (*batch, count)
    samples, logprobs = samples.reshape(shape), logprobs.reshape(shape).astype(result_type(given))
    return (samples, logprobs) if return_logprobs else samples
