"""The duration ops, one row and one token at a time."""

import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def _spans(durations: ArrayLike, check: bool, whole: bool = True) -> np.ndarray:
    values = np.asarray(durations).astype(np.float64)
    if not values.ndim:
        raise ValueError("durations is a scalar; expected shape (*batch, T).")
    if check and not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError("durations must be finite and not negative.")
    if check and whole and (values % 1).any():
        raise ValueError("durations must be whole. Round them with scale_durations.")
    values = np.where(values > 0, np.minimum(values, 2.0**31), 0)
    return values.astype(np.int64) if whole else values


def _sequence_first(
    data: ArrayLike, durations: np.ndarray, axis: int | None, tokens: bool = True
) -> tuple[np.ndarray, int, int]:
    """`data` with its token or frame axis just after the batch axes; where that is, and was."""
    batch = durations.ndim - 1
    array = np.asarray(data)
    source = batch if axis is None else axis
    array = np.moveaxis(array.astype(array.dtype.newbyteorder("=")), source, batch)
    if array.shape[: batch + tokens] != durations.shape[: batch + tokens]:
        raise ValueError(f"Shape {np.shape(data)} does not match durations, {durations.shape}.")
    return array, batch, source


def _length(totals: np.ndarray, max_len: int | None) -> int:
    length = int(totals.max(initial=0)) if max_len is None else max_len
    if not 0 <= length < 2**31:
        raise ValueError(f"The length is {length}; expected 0 or more, and under 2**31.")
    return length


def expand(
    encodings: ArrayLike,
    durations: ArrayLike,
    *,
    max_len: int | None = None,
    axis: int | None = None,
    pad_value: Any = 0,
    return_lengths: bool = False,
    check: bool = True,
) -> Any:
    if not np.ndim(durations):
        if axis is None and np.ndim(encodings) != 1:
            raise ValueError("durations is a scalar; expected axis, to say which are the tokens.")
        durations = np.full(np.shape(encodings)[axis or 0], durations)
    counts = _spans(durations, check)
    x, batch, axis = _sequence_first(encodings, counts, axis)
    length = _length(counts.sum(-1), max_len)
    frames = np.full((*x.shape[:batch], length, *x.shape[batch + 1 :]), pad_value, x.dtype)
    for row in np.ndindex(x.shape[:batch]):
        start = 0
        for token, count in enumerate(counts[row]):
            frames[row][start : start + count] = x[row][token : token + 1]
            start += count
    frames = np.moveaxis(frames, batch, axis).copy()
    return (frames, np.asarray(np.minimum(counts.sum(-1), length))) if return_lengths else frames


def _with_room(ends: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Moves each token's end as little as gives it and all the later tokens their least."""
    ends = ends.copy()
    for row in np.ndindex(ends.shape[:-1]):
        start, total = 0, max(ends[row].max(initial=0), least[row].sum())
        for token, end in enumerate(ends[row]):
            latest = total - least[row][token + 1 :].sum()
            start = ends[row][token] = min(max(end, start + least[row][token]), latest)
    return ends


def _shared(weights: np.ndarray, least: np.ndarray, total: Any, check: bool) -> np.ndarray:
    # Weights count in units of 2**-32.
    sums = [0, *itertools.accumulate(int(float(weight) * 2**32) for weight in weights)]
    rest = int(total) - int(least.sum())
    if check and (rest < 0 or (rest and not sums[-1]) or total != int(total)):
        raise ValueError("total must be whole, hold min_duration, and have tokens to go to.")
    if rest < 0 or not sums[-1]:
        return least
    return least + np.diff([round(Fraction(rest * part, sums[-1])) for part in sums])


def scale_durations(
    durations: ArrayLike,
    scale: Any = 1.0,
    *,
    rounding: str = "half_even",
    min_duration: int = 0,
    total: Any = None,
    check: bool = True,
) -> np.ndarray:
    values = _spans(durations, check, whole=False).astype(np.float32)
    factor = np.asarray(scale).astype(np.float32)
    if check and not (np.isfinite(factor) & (factor >= 0)).all():
        raise ValueError("scale must be finite and not negative.")
    if factor.ndim not in (0, values.ndim - 1, values.ndim):
        raise ValueError("scale must be a number, or one for each row or token.")
    if 0 < factor.ndim < values.ndim:
        factor = factor[..., None]
    scaled = values * np.where(factor > 0, factor, np.float32(0))
    if total is not None:
        counts, totals = np.zeros(values.shape), np.broadcast_to(total, values.shape[:-1])
        for row in np.ndindex(totals.shape):
            counts[row] = _shared(scaled[row], (values[row] > 0) * min_duration, totals[row], check)
    elif rounding == "half_even":
        counts = np.rint(scaled)
    elif rounding == "half_up":
        counts = np.floor(scaled + np.float32(0.5))
    elif rounding == "ceil":
        counts = np.ceil(scaled)
    elif rounding == "cumulative":
        ends = np.rint(scaled.cumsum(-1, np.float64).astype(np.float32))
        counts = np.diff(_with_room(ends.astype(np.int64), (values > 0) * min_duration), prepend=0)
    else:
        raise ValueError(f"rounding is {rounding!r}; expected one of the four that xops has.")
    return np.where(values > 0, np.maximum(counts, min_duration), counts).astype(np.int64)


def alignment(
    durations: ArrayLike, *, max_len: int | None = None, dtype: Any = None, check: bool = True
) -> np.ndarray:
    shape = np.shape(durations)
    tokens = np.arange(shape[-1])
    numbered = np.broadcast_to(tokens, shape)
    frames = expand(numbered, durations, max_len=max_len, pad_value=-1, check=check)
    return (frames[..., None] == tokens).astype(np.float32 if dtype is None else dtype)


def pool_by_duration(
    frames: ArrayLike,
    durations: ArrayLike,
    *,
    axis: int | None = None,
    reduce: str = "mean",
    ignore: Any = None,
    check: bool = True,
) -> np.ndarray:
    if reduce not in ("mean", "sum"):
        raise ValueError(f"reduce is {reduce!r}; expected 'mean' or 'sum'.")
    counts = _spans(durations, check)
    x, batch, axis = _sequence_first(frames, counts, axis, tokens=False)
    if x.dtype.kind in "biu" and x.itemsize < 4:
        x = x.astype(np.int64)
    exact = x.dtype if x.dtype.kind in "iu" else complex if x.dtype.kind == "c" else float
    pooled = np.zeros((*counts.shape, *x.shape[batch + 1 :]), exact)
    for row in np.ndindex(x.shape[:batch]):
        start = 0
        for token, count in enumerate(counts[row]):
            part = x[row][start : start + count].astype(exact)
            start += count
            kept = np.ones(part.shape, bool)
            if ignore is not None:
                unwanted = np.asarray(ignore).astype(x.dtype).astype(exact)
                kept = ~np.isnan(part) if np.isnan(unwanted) else part != unwanted
            total = part.sum(0, exact, where=kept)
            pooled[row][token] = total / np.maximum(kept.sum(0), 1) if reduce == "mean" else total
    return np.moveaxis(pooled, batch, axis).astype(x.dtype, order="C")


def gaussian_expand(
    encodings: ArrayLike,
    durations: ArrayLike,
    *,
    delta: Any = 0.1,
    max_len: int | None = None,
    axis: int | None = None,
    mask: ArrayLike | None = None,
    return_lengths: bool = False,
    check: bool = True,
) -> Any:
    given = np.asarray(durations)
    if mask is not None:
        given = np.where(mask, given, np.zeros((), given.dtype))
    spans = _spans(given, check, whole=False)
    real = spans > 0 if mask is None else np.asarray(mask, bool)
    x, batch, axis = _sequence_first(encodings, spans, axis)
    totals = spans.sum(-1).astype(np.float32)
    length = _length(np.ceil(totals), max_len)
    frames = np.zeros((*x.shape[:batch], length, *x.shape[batch + 1 :]))
    for row in np.ndindex(x.shape[:batch]):
        centres = (spans[row].cumsum() - spans[row] / 2)[real[row]]
        tokens = x[row][real[row]].astype(np.float64)
        for frame in range(min(math.ceil(totals[row]), length)):
            energy = -delta * (frame - centres) ** 2
            weights = np.exp(energy - energy.max())
            frames[row][frame] = np.tensordot(weights / weights.sum(), tokens, 1)
    frames = np.moveaxis(frames, batch, axis).astype(x.dtype, order="C")
    lengths = np.asarray(np.minimum(np.ceil(totals.astype(np.float64)), length), np.int64)
    return (frames, lengths) if return_lengths else frames


def _best_path(scores: np.ndarray) -> np.ndarray:
    """The durations for one row's real frames and tokens."""
    frames, tokens = scores.shape
    if not (scores < np.inf).all():
        raise ValueError("holds NaN or +inf")
    # best[f, t + 1] is the highest sum of a path that has token t at frame f - 1.
    best = np.full((frames + 1, tokens + 1), -np.inf, scores.dtype)
    best[0, 0] = 0
    with np.errstate(over="ignore", invalid="ignore"):
        for frame in range(frames):
            best[frame + 1, 1:] = np.maximum(best[frame, 1:], best[frame, :-1]) + scores[frame]
    if not (best < np.inf).all():
        raise ValueError("has sums that overflow")
    if best[-1, -1] == -np.inf:
        raise ValueError("allows no path")
    durations, token = np.zeros(tokens, np.int64), tokens - 1
    for frame in reversed(range(frames)):
        durations[token] += 1
        if best[frame, token] > best[frame, token + 1]:
            token -= 1
    return durations


def monotonic_durations(
    scores: ArrayLike,
    *,
    token_lengths: ArrayLike | None = None,
    frame_lengths: ArrayLike | None = None,
    check: bool = True,
) -> np.ndarray:
    x = np.asarray(scores)
    x = x.astype(np.float64 if x.dtype.name == "float64" else np.float32)
    *batch, length, width = x.shape
    lengths = [n for n in (token_lengths, frame_lengths) if n is not None]
    if any(np.shape(n) not in ((), tuple(batch)) for n in lengths):
        raise ValueError("The lengths must be numbers, or one for each row.")
    all_tokens = np.broadcast_to(width if token_lengths is None else token_lengths, batch)
    all_frames = np.broadcast_to(length if frame_lengths is None else frame_lengths, batch)
    durations = np.zeros((*batch, width), np.int64)
    for row in np.ndindex(*batch):
        tokens, frames = float(all_tokens[row]), float(all_frames[row])
        try:
            if not (0 <= tokens <= width and 0 <= frames <= length) or tokens % 1 or frames % 1:
                raise ValueError("has a length that is not a whole number within its shape")
            if frames < tokens:
                raise ValueError("has fewer frames than tokens")
            if width:
                durations[row][: int(tokens)] = _best_path(x[row][: int(frames), : int(tokens)])
        except ValueError as problem:
            if check:
                raise ValueError(f"Row {', '.join(map(str, row))} of scores {problem}.") from None
    return durations
