"""A decoding step and the acceptance of drafts, one token at a time, in float64."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xops._results import NextToken
from xops.reference._sampling import (
    categorical,
    filtered,
    for_each_row,
    generators,
    log_softmax,
    result_type,
)
from xops.reference._sampling import logprobs as token_logprobs


def _row_of(value: Any, row: tuple[int, ...]) -> Any:
    """One row of nested lists or of an array, whose axes of length 1 serve every row."""
    for i in row:
        value = value[i if len(value) > 1 else 0]
    return value


def _tokens(value: Any, row: tuple[int, ...]) -> list[int]:
    ids = None if value is None else _row_of(value, row)
    return [] if ids is None else [int(token) for token in ids]


def _generated(value: Any, row: tuple[int, ...], classes: int, check: bool) -> list[int]:
    ids = _tokens(value, row)
    if check and any(token >= classes for token in ids):
        raise ValueError(f"Row {row} of generated has a token id outside the vocabulary.")
    return [token for token in ids if 0 <= token < classes]


def _allowed(bitmask: Any, classes: int) -> np.ndarray:
    if bitmask is None:
        return np.ones(classes, bool)
    if len(bitmask) and (bitmask[0] is None or np.ndim(np.array(bitmask[0], object))):
        return np.array(np.broadcast_arrays(*(_allowed(row, classes) for row in bitmask)))
    i, words = np.arange(classes), np.array([*map(int, bitmask), *[0] * (classes // 32 + 1)])
    return words[i // 32] >> i % 32 & 1


def _require_batch_axes(name: str, value: np.ndarray, x: np.ndarray) -> np.ndarray:
    if value.ndim not in (0, 1, x.ndim):
        raise ValueError(f"{name} has shape {value.shape}; expected no batch axes, or all of them.")
    return value


def _dense_bias(bias: Any, classes: int, check: bool) -> Any:
    if isinstance(bias, list | tuple) and not all(np.isscalar(item) for item in bias):
        return np.array(np.broadcast_arrays(*(_dense_bias(row, classes, check) for row in bias)))
    if bias is not None and not isinstance(bias, Mapping):
        return np.asarray(bias, np.float64)
    dense = np.zeros(classes)
    for token, value in (bias or {}).items():
        if 0 <= int(token) < classes:
            dense[int(token)] = value
        elif check:
            raise ValueError(f"bias has the token id {token}, which is outside the vocabulary.")
    return dense


def _stop_tokens(value: Any, row: tuple[int, ...]) -> list[int]:
    if value is None or np.isscalar(value) or getattr(value, "shape", None) == ():
        return [] if value is None else [int(value)]
    is_shared = all(np.isscalar(item) for item in value)
    return _tokens(value, () if is_shared else row)


def _repeats(history: list[int], size: int) -> list[int]:
    """The last tokens of the n-grams that begin as the history ends."""
    ngrams = [history[i : i + size] for i in range(len(history) - size + 1)] if size else []
    return [ngram[-1] for ngram in ngrams if ngram[:-1] == history[len(history) - size + 1 :]]


def adjust_logits(
    logits: ArrayLike,
    *,
    prompt: Any = None,
    generated: Any = None,
    repetition_penalty: Any = None,
    frequency_penalty: Any = None,
    presence_penalty: Any = None,
    bias: Any = None,
    bitmask: Any = None,
    no_repeat_ngram_size: Any = None,
    min_tokens: Any = None,
    stop_tokens: Any = None,
    check: bool = True,
) -> np.ndarray:
    given = np.asarray(logits)
    x, batch, classes = given.astype(np.float64), given.shape[:-1], given.shape[-1]
    if 0 in batch:
        return x.astype(result_type(given))
    with np.errstate(invalid="ignore"):
        x += _require_batch_axes("bias", _dense_bias(bias, classes, check), x)
    # Whatever its bias, a forbidden class stays forbidden.
    x = np.where(_require_batch_axes("bitmask", _allowed(bitmask, classes), x), x, -np.inf)
    amounts = ((repetition_penalty, 1), (frequency_penalty, 0), (presence_penalty, 0))
    columns = [for_each_row(value, batch, off) for value, off in amounts]
    sizes, fewest = (for_each_row(value, batch, 0) for value in (no_repeat_ngram_size, min_tokens))
    for row in np.ndindex(batch):
        repetition, frequency, presence = (float(column[row]) for column in columns)
        is_valid = bool(repetition > 0 and np.isfinite([repetition, frequency, presence]).all())
        if prompt is None and generated is None:
            is_valid = (repetition, frequency, presence, sizes[row]) == (1, 0, 0, 0)
        is_valid &= bool(fewest[row] == 0 if stop_tokens is None else fewest[row] >= 0)
        if not (is_valid and 0 <= sizes[row] <= 128):
            if check:
                raise ValueError(f"Row {row} has an option that is out of range, or idle.")
            x[row] = np.nan
            continue
        drawn = _generated(generated, row, classes, check)
        history = [token for token in _tokens(prompt, row) if 0 <= token < classes] + drawn
        counts = collections.Counter(drawn)
        for token in set(history):
            value, count = x[row][token], counts[token]
            value = value / repetition if value > 0 else value * repetition
            x[row][token] = value - frequency * count - presence * (count > 0)
        stops = _stop_tokens(stop_tokens, row)
        if check and any(token >= classes for token in stops):
            raise ValueError(f"Row {row} of stop_tokens has a token id outside the vocabulary.")
        early = [token for token in stops if 0 <= token < classes and len(drawn) < fewest[row]]
        x[row][_repeats(history, int(sizes[row])) + early] = -np.inf
    return x.astype(result_type(given))


def next_token(
    logits: ArrayLike,
    *,
    prompt: Any = None,
    generated: Any = None,
    repetition_penalty: Any = None,
    frequency_penalty: Any = None,
    presence_penalty: Any = None,
    bias: Any = None,
    bitmask: Any = None,
    no_repeat_ngram_size: Any = None,
    min_tokens: Any = None,
    stop_tokens: Any = None,
    seed: Any = None,
    key: Any = None,
    step: Any = None,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    top_logprobs: Any = 0,
    logprobs: str | None = "raw",
    check: bool = True,
) -> NextToken:
    adjusted = adjust_logits(
        logits,
        prompt=prompt,
        generated=generated,
        repetition_penalty=repetition_penalty,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
        bias=bias,
        bitmask=bitmask,
        no_repeat_ngram_size=no_repeat_ngram_size,
        min_tokens=min_tokens,
        stop_tokens=stop_tokens,
        check=check,
    )
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    if step is None:
        step = np.zeros(adjusted.shape[:-1], int)
        for row in np.ndindex(step.shape):
            step[row] = len(_generated(generated, row, adjusted.shape[-1], check))
    token = categorical(logits=adjusted, seed=seed, key=key, step=step, check=check, **filters)
    if logprobs is None:
        return NextToken(token)
    if logprobs not in ("raw", "processed"):
        raise ValueError(f"logprobs is {logprobs!r}; expected 'raw', 'processed' or None.")
    x = (
        np.asarray(logits, np.float64)
        if logprobs == "raw"
        else filtered(adjusted, *filters.values())
    )
    counts = for_each_row(top_logprobs, token.shape, 0)
    width = int(counts.max(initial=0) if np.ndim(np.array(top_logprobs, object)) else top_logprobs)
    shapes, dtype = (token.shape, (*token.shape, width)), adjusted.dtype
    logprob, top = (np.full(shape, np.nan, dtype) for shape in shapes)
    rank, top_tokens = (np.full(shape, -1) for shape in shapes)
    for row in np.ndindex(token.shape):
        if not (x[row] < np.inf).all():
            if check:
                raise ValueError(f"Row {row} of logits holds NaN or +inf.")
            token[row] = -1
        if token[row] >= 0:
            logp = log_softmax(x[row])
            logprob[row], rank[row] = logp[token[row]], 1 + (x[row] > x[row][token[row]]).sum()
            top_tokens[row] = np.argsort(-x[row], kind="stable")[:width]
            top[row] = logp[top_tokens[row]]
        top_tokens[row][counts[row] :], top[row][counts[row] :] = -1, -np.inf
    return NextToken(token, logprob, rank, top_tokens, top)


def _accept(
    x: np.ndarray, drafts: list[int], q: np.ndarray | None, stops: list[int], rng: Any
) -> list[int]:
    """`x` has the filtered logits, and `q` the draft's weights, for each position."""
    for i, token in enumerate(drafts):
        if not np.isfinite(x[i].max()):
            return []
        p = np.exp(log_softmax(x[i]))
        # Both on the same classes, and one more for any id past them.
        size = 1 + max(len(p), 0 if q is None else q.shape[1])
        token, p = min(token, size - 1), np.pad(p, (0, size - len(p)))
        weights = np.arange(size) == token if q is None else np.pad(q[i], (0, size - len(q[i])))
        if not ((weights >= 0).all() and np.isfinite(weights).all() and weights[token] > 0):
            return []
        weights = weights / weights.sum()
        if not rng.random() * weights[token] < p[token]:
            residual = np.maximum(p - weights, 0) if (p > weights).any() else p
            return [*drafts[:i], rng.choice(size, p=residual / residual.sum())]
        if token in stops:
            return drafts[: i + 1]
    last = x[len(drafts)]
    if not np.isfinite(last.max()):
        return []
    return [*drafts, rng.choice(len(last), p=np.exp(log_softmax(last)))]


def verify_draft(
    logits: ArrayLike,
    draft_tokens: Any,
    *,
    draft_probs: ArrayLike | None = None,
    prompt: Any = None,
    generated: Any = None,
    repetition_penalty: Any = None,
    frequency_penalty: Any = None,
    presence_penalty: Any = None,
    bias: Any = None,
    bitmask: Any = None,
    no_repeat_ngram_size: Any = None,
    min_tokens: Any = None,
    stop_tokens: Any = None,
    seed: Any = None,
    key: Any = None,
    step: Any = None,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    return_logprobs: bool = False,
    check: bool = True,
) -> tuple[np.ndarray, ...]:
    given = np.asarray(logits)
    batch, (positions, classes) = given.shape[:-2], given.shape[-2:]
    tokens, counts = np.full(given.shape[:-1], -1), np.zeros(batch, int)
    histories = {row: _generated(generated, row, classes, check) for row in np.ndindex(batch)}
    step = np.reshape([len(ids) for ids in histories.values()], batch) if step is None else step
    shape = (*batch, positions, classes)
    biases = _dense_bias(bias, classes, check)
    biases = np.broadcast_to(
        biases[..., None, :] if 0 < biases.ndim < given.ndim else biases, shape
    )
    allowed = np.broadcast_to(
        _require_batch_axes("bitmask", _allowed(bitmask, classes), given), shape
    )
    amounts = {
        "repetition_penalty": repetition_penalty,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
        "min_tokens": min_tokens,
    }
    for row, rng in generators(seed, key, step, batch, purpose=1):
        drafts = list(itertools.takewhile(lambda token: token >= 0, _tokens(draft_tokens, row)))
        stops = _stop_tokens(stop_tokens, row)
        own = {name: for_each_row(value, batch)[row] for name, value in amounts.items()}
        own["prompt"] = None if prompt is None else _tokens(prompt, row)
        own["stop_tokens"] = None if stop_tokens is None else stops
        # The options must be valid with no draft.
        so_far = None if generated is None else histories[row]
        bad = np.isnan(adjust_logits(np.zeros(classes), generated=so_far, check=check, **own)).any()
        x = np.where(allowed[row], given[row].astype(np.float64) + biases[row], -np.inf)
        for j in range(positions):
            x[j] = adjust_logits(x[j], generated=histories[row] + drafts[:j], check=False, **own)
        x = filtered(x, *(for_each_row(o, batch)[row] for o in (temperature, top_k, top_p, min_p)))
        q = None if draft_probs is None else np.asarray(draft_probs)[row].astype(np.float64)
        accepted = [] if bad else _accept(x, drafts, q, stops, rng)
        if check and not accepted:
            raise ValueError(f"Row {row} has NaN, +inf, a negative weight or no mass.")
        tokens[row][: len(accepted)], counts[row] = accepted, len(accepted)
    if return_logprobs:
        return tokens, counts, token_logprobs(given, tokens, check=check)
    return tokens, counts
