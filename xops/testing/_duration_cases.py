"""Cases of the duration ops."""

import numpy as np

from xops.testing._case import Case
from xops.testing._choices import Choices

_SIZES = (
    *("plain", "length-1", "long-rows", "square", "long-tokens"),
    *("length-1", "large-batch", "plain", "long-rows", "all-zero"),
)


def _sizes(c: Choices, longest_token: int = 33_000) -> tuple[int, int, int, int]:
    """Rows, tokens, frames and channels."""
    rows, tokens, channels = c.size(2, 4), c.size(3, 8), c.size(2, 5)
    frames, side = c.size(2 * tokens, 4 * tokens), c.setting(4, 16, 17, 33)
    short = [(1, tokens, frames, channels), (rows, 1, c.size(1, 6), channels)]
    return {
        "plain": (rows, tokens, frames, channels),
        "length-1": c.setting(*short, (rows, tokens, frames, 1), (1, 1, 1, 1)),
        # bfloat16 counts exactly to 256 and float16 to 2,048; int16 ends at 32,767.
        "long-rows": (2, c.setting(257, 300, 520, 1030), c.size(2100, 3000), 2),
        "square": (side, side, c.setting(side, 4 * side), side),
        "long-tokens": (2, 4, longest_token + c.size(0, 99), 2),
        "large-batch": (c.setting(33, 65), c.size(9, 20), c.size(60, 90), c.setting(80, 129, 257)),
        "all-zero": (rows, tokens, 0, channels),
    }[c.one_of(*_SIZES)]


def _row(c: Choices, tokens: int, total: int) -> np.ndarray:
    """Durations that add up to `total`."""
    position, edge = np.arange(tokens), c.rng.integers(1, max(2, tokens))
    live = c.pick(position >= edge, position != edge, position < edge, c.rng.random(tokens) < 0.6)
    live |= not c.has("zeros", 0.5)
    live[edge % tokens] |= not live.any()
    shares = c.rng.dirichlet(np.full(live.sum(), c.pick(4, 100) if tokens > 99 else c.pick(1, 100)))
    row = live * int(total >= live.sum())
    row[live] += c.rng.multinomial(total - row.sum(), shares)
    return row


def _durations(c: Choices, rows: int, tokens: int, frames: int) -> np.ndarray:
    """The longest row has exactly `frames`, so that the result's shape belongs to the form."""
    totals = c.rng.integers(min(tokens, frames), frames + 1, rows)
    longest, other, *_ = *c.rng.permutation(rows), 0
    totals[other] = 0 if c.has("empty-rows") else c.pick(frames, totals[other], totals[other])
    totals[longest] = frames
    return np.stack([_row(c, tokens, total) for total in totals])


def _max_len(c: Choices, frames: int) -> int:
    return max(1, c.setting(frames // 2, frames - 1, frames, frames + 1, frames + 5))


def _laid_out(c: Choices, x: np.ndarray, letters: str) -> tuple[np.ndarray, str, dict[str, int]]:
    """`x` as it is, or channels first with the `axis` that says so."""
    option = c.wanted(axis=c.setting(1, -2, -1, -1, 2))
    if option.get("axis", 1) % 3 == 1:
        return x, letters, option
    return x.transpose(0, 2, 1), letters[0] + letters[:0:-1], option


def expand(c: Choices) -> Case:
    rows, tokens, frames, channels = _sizes(c)
    x, letters, axis = _laid_out(c, c.floats(rows, tokens, channels), "btc")
    pad_value = c.pick(-1.5, 7, *[-np.inf] * ("non-finite" in c.kinds))
    options = c.wanted(max_len=_max_len(c, frames), pad_value=pad_value, return_lengths=True)
    values = {"encodings": x, "durations": _durations(c, rows, tokens, frames)}
    return Case("expand", values | axis | options, {"encodings": letters, "durations": "bt"})


def scale_durations(c: Choices) -> Case:
    durations = _durations(c, *_sizes(c)[:3])
    fractions = c.pick(1, 0.5, c.rng.random(durations.shape), c.rng.random(durations.shape) ** 4)
    if c.has("fractions", 0.5, True):
        durations = (durations * fractions).astype(c.dtype)
    scales = c.rng.choice([0.5, 1.5, 1.0, 0.1, 0.7, 1.3, 2.5], durations.shape)
    scale = c.per_row(scales[:, 0].tolist(), "f4")
    values = {"durations": durations, "scale": c.setting(scale, scales.astype("f4"))}
    values["scale"] = values["scale"] if np.ndim(scale) else scale
    rounding = c.setting("half_even", "half_up", "ceil", "cumulative", "cumulative")
    values |= c.wanted(rounding=rounding, min_duration=c.setting(1, 2))
    if c.wants("total", 0.35):
        least = (durations > 0).sum(1) * values.get("min_duration", 0)
        rest = c.rng.integers(c.pick(2, 9, 9) * durations.shape[1], size=len(least)) * (
            durations.any(1)
        )
        totals = least + rest
        total = c.per_row(totals.tolist(), int)
        values["total"] = total if np.ndim(total) else int(totals.max() * durations.any(1).all())
        ends = (durations * np.c_[values["scale"]]).cumsum(1, np.float64)
        shares = ends / ends[:, -1:] * np.c_[values["total"] - least]
        if (np.abs(shares % 1 - 0.5) < 1e-9 + 2e-7 * shares).any():
            raise ValueError("A share is too near a half for floats to settle it.")
    return Case("scale_durations", values, {"durations": "bt", "scale": "bt", "total": "b"})


def alignment(c: Choices) -> Case:
    rows, tokens, frames, _ = _sizes(c)
    options = c.wanted(max_len=_max_len(c, frames), dtype=c.dtype)
    values = {"durations": _durations(c, rows, tokens, frames)}
    return Case("alignment", values | options, {"durations": "bt"})


def pool_by_duration(c: Choices) -> Case:
    rows, tokens, frames, channels = _sizes(c)
    durations = _durations(c, rows, tokens, frames)
    if c.has("surplus-frames", 0.3, True):
        frames += 3
    elif c.has("missing-frames", 0.4, True):
        frames -= c.setting(1, frames // 2)
    # A mean of 1 shows a sum that stalls in half precision.
    x = c.floats(rows, max(1, frames), channels, mean=1)
    options = c.wanted(reduce=c.setting("mean", "sum"), ignore=c.setting(0.0, 0.0, np.nan, -1.0))
    x[c.rng.random(x.shape) < c.pick(0, 0.2)] = 0
    x[c.rng.random(x.shape) < c.pick(0, 0.3, 0.9) * ("ignore" in options)] = options.get(
        "ignore", 0
    )
    x, letters, axis = _laid_out(c, x, "blc")
    values = {"frames": x, "durations": durations}
    return Case("pool_by_duration", values | axis | options, {"frames": letters, "durations": "bt"})


def gaussian_expand(c: Choices) -> Case:
    rows, tokens, frames, channels = _sizes(c, longest_token=300)
    x, letters, axis = _laid_out(c, c.floats(rows, tokens, channels, special=False), "btc")
    # In quarters, whose running sums are exact in float32.
    parts = 4 if c.has("fractions", 0.6) else 1
    total = max(parts * frames - int(c.rng.integers(parts)), min(tokens, parts * frames))
    durations = (_durations(c, rows, tokens, total) / parts).astype(np.float32)
    options = c.wanted(
        delta=c.pick(0.002, 0.02, 0.1, 0.5),
        max_len=_max_len(c, frames),
        mask=(durations > 0) | (c.rng.random(durations.shape) < 0.3),
        return_lengths=True,
    )
    if "mask" in options:
        durations[~options["mask"]] = c.pick(0, 2)
    values = {"encodings": x, "durations": durations} | axis | options
    return Case("gaussian_expand", values, {"encodings": letters, "durations": "bt", "mask": "bt"})


def monotonic_durations(c: Choices) -> Case:
    rows, tokens, frames, _ = _sizes(c, longest_token=2100)
    frames = max(tokens, min(frames, 2200))
    options = c.wanted(token_lengths=c.rng.integers(1, tokens + 1, rows))
    widths = options.get("token_lengths", np.full(rows, tokens))
    lengths = np.array([c.pick(w, frames, (w + frames) // 2) for w in widths])
    options |= c.wanted(frame_lengths=lengths)
    # On a grid, so that every sum is exact in float32.
    mean, spread, grid = c.pick(0, -3), 1, 512
    if c.has("real-values", 0.5):
        mean, spread, grid = c.pick((-120, 20, 32), (-120, 1, 32), (60, 9, 32), (-3000, 300, 1))
    if c.has("ties"):
        spread, grid = c.pick(0, 1, 1), 1
    scores = np.round(c.rng.normal(mean, spread, (rows, frames, tokens)) * grid) / grid
    forbidden, outside = 0.2 * c.has("masked", 0.25), c.pick(abs(mean) + 50, np.nan, 0)
    lengths = options.get("frame_lengths", np.full(rows, frames))
    for row, width, length in zip(scores, widths, lengths, strict=True):
        spans = 1 + c.rng.multinomial(length - width, np.full(width, 1 / width))
        closed = c.rng.random(row.shape) < forbidden
        closed[np.arange(length), np.arange(width).repeat(spans)] = False
        row[closed] = -np.inf
        if c.has("padding", 0.6):
            row[length:] = row[:, width:] = outside
    axes = {"scores": "blt", "token_lengths": "b", "frame_lengths": "b"}
    return Case("monotonic_durations", {"scores": scores.astype(c.dtype)} | options, axes)
