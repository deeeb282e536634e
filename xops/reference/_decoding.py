"""A decoding step and the acceptance of drafts, one token at a time, in float64."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xops._results import NextToken
from xops.reference._sampling import categorical, filtered, generators, log_softmax, result_type


def _row_of(value: Any, row: tuple[int, ...]) -> Any:
    """One row of nested lists or of an array, whose axes of length 1 serve every row."""
    for i in row:
        value = value[i if len(value) > 1 else 0]
    return value


def _tokens(name: str, value: Any, row: tuple[int, ...], classes: int, check: bool) -> list[int]:
    """One row's ids, with -1 for padding and for any id outside the vocabulary."""
    ids = None if value is None else _row_of(value, row)
    ids = [] if ids is None else [int(token) for token in ids]
    if check and not all(-1 <= token < classes for token in ids):
        raise ValueError(f"Row {row} of {name} has a token id outside the vocabulary.")
    return [token if 0 <= token < classes else -1 for token in ids]


def _dense_bias(bias: Any, classes: int, check: bool) -> Any:
    if isinstance(bias, list | tuple) and not all(np.isscalar(item) for item in bias):
        return np.array([_dense_bias(row, classes, check) for row in bias])
    if bias is not None and not isinstance(bias, Mapping):
        return np.asarray(bias, np.float64)
    dense = np.zeros(classes)
    for token, value in (bias or {}).items():
        if 0 <= int(token) < classes:
            dense[int(token)] = value
        elif check:
            raise ValueError(f"bias has the token id {token}, which is outside the vocabulary.")
    return dense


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
    check: bool = True,
) -> np.ndarray:
    given = np.asarray(logits)
    x, batch, classes = given.astype(np.float64), given.shape[:-1], given.shape[-1]
    with np.errstate(invalid="ignore"):
        x += _dense_bias(bias, classes, check)
    # Whatever its bias, a forbidden class stays forbidden.
    if bitmask is not None:
        words = np.asarray(bitmask)
        for i in range(classes):
            allowed = i // 32 < words.shape[-1] and (words[..., i // 32] >> i % 32) & 1
            x[..., i] = np.where(allowed, x[..., i], -np.inf)
    amounts = ((repetition_penalty, 1), (frequency_penalty, 0), (presence_penalty, 0))
    columns = [np.broadcast_to(off if value is None else value, batch) for value, off in amounts]
    for row in np.ndindex(batch):
        repetition, frequency, presence = (float(column[row]) for column in columns)
        if not (repetition > 0 and np.isfinite([repetition, frequency, presence]).all()):
            if check:
                raise ValueError(f"Row {row} has a penalty that is out of range.")
            x[row] = np.nan
            continue
        drawn = _tokens("generated", generated, row, classes, check)
        for token in {*_tokens("prompt", prompt, row, classes, check), *drawn} - {-1}:
            value, count = x[row][token], drawn.count(token)
            value = value / repetition if value > 0 else value * repetition
            x[row][token] = value - frequency * count - presence * (count > 0)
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
    seed: Any = None,
    key: Any = None,
    step: Any = 0,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    top_logprobs: int = 0,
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
        check=check,
    )
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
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
    shapes, dtype = (token.shape, (*token.shape, top_logprobs)), adjusted.dtype
    logprob, top = (np.full(shape, np.nan, dtype) for shape in shapes)
    rank, top_tokens = (np.full(shape, -1) for shape in shapes)
    for row in np.ndindex(token.shape):
        if token[row] >= 0:
            logp = log_softmax(x[row])
            logprob[row], rank[row] = logp[token[row]], 1 + (x[row] > x[row][token[row]]).sum()
            top_tokens[row] = np.argsort(-x[row], kind="stable")[:top_logprobs]
            top[row] = logp[top_tokens[row]]
    return NextToken(token, logprob, rank, top_tokens, top)


def _accept(x: np.ndarray, drafts: list[int], q: np.ndarray, rng: Any) -> list[int]:
    """`x` has the filtered logits, and `q` the draft's weights, for each position."""
    if not (
        np.isfinite(x.max(1)).all() and (q >= 0).all() and np.isfinite(q).all() and q.any(1).all()
    ):
        return []
    p, q = np.exp(log_softmax(x)), q / q.sum(1, keepdims=True)
    for i, token in enumerate(drafts):
        if not rng.random() * q[i, token] < p[i, token]:
            residual = np.maximum(p[i] - q[i], 0) if (p[i] > q[i]).any() else p[i]
            return [*drafts[:i], rng.choice(len(residual), p=residual / residual.sum())]
    return [*drafts, rng.choice(p.shape[1], p=p[-1])]


def verify_draft(
    logits: ArrayLike,
    draft_tokens: Any,
    *,
    draft_probs: ArrayLike | None = None,
    seed: Any = None,
    key: Any = None,
    step: Any = 0,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    check: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    options = [
        o if o is None else np.asarray(o)[..., None] for o in (temperature, top_k, top_p, min_p)
    ]
    x = filtered(np.asarray(logits), *options)
    batch, classes = x.shape[:-2], x.shape[-1]
    tokens, counts = np.full(x.shape[:-1], -1), np.zeros(batch, int)
    for row, rng in generators(seed, key, step, batch, purpose=1):
        drafts = [*_tokens("draft_tokens", draft_tokens, row, classes, check), -1]
        drafts = drafts[: drafts.index(-1)]
        if draft_probs is None:
            q = np.equal.outer(drafts, np.arange(classes)).astype(np.float64)
        else:
            q = np.asarray(draft_probs)[row][: len(drafts)].astype(np.float64)
        accepted = _accept(x[row][: len(drafts) + 1], drafts, q, rng)
        if check and not accepted:
            raise ValueError(f"Row {row} has NaN, +inf, a negative weight or no mass.")
        tokens[row][: len(accepted)], counts[row] = accepted, len(accepted)
    return tokens, counts
