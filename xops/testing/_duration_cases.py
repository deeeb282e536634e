"""Cases of the duration ops: zeros anywhere, empty rows, long rows and long tokens."""

import numpy as np

from xops.testing._case import Case, Choices


def _sizes(c: Choices, longest_token: int = 33_000) -> tuple[int, int, int, int]:
    """Rows, tokens, frames and channels."""
    rows, tokens, channels = c.size(2, 4), c.size(3, 8), c.size(2, 5)
    frames, square = c.size(2 * tokens, 4 * tokens), c.setting(16, 17, 33, 64, 65)
    return [
        (rows, tokens, frames, channels),
        (1, tokens, frames, channels),
        # bfloat16 counts exactly to 256 and float16 to 2,048; int16 ends at 32,767.
        (2, c.size(260, 300), c.size(2100, 3000), 2),
        (rows, 1, c.size(2, 6), channels),
        (c.size(5, 9), square, 4 * square, square),
        (rows, tokens, frames, 1),
        (2, 4, longest_token + c.size(0, 99), 2),
        (c.size(1, 2), c.size(1, 3), c.pick(0, 1, 2), c.size(1, 2)),
    ][c.kind]


def _row(c: Choices, tokens: int, total: int) -> np.ndarray:
    """Durations that add up to `total`."""
    position, edge = np.arange(tokens), c.rng.integers(1, max(2, tokens))
    live = c.pick(
        position >= 0,
        position >= 0,
        position >= edge,
        position != edge,
        position < edge,
        c.rng.random(tokens) < 0.6,
    )
    live[edge % tokens] |= not live.any()
    shares = c.rng.dirichlet(np.full(live.sum(), c.pick(0.1, 1, 100)))
    row = live * int(total >= live.sum())
    row[live] += c.rng.multinomial(total - row.sum(), shares)
    return row


def _durations(c: Choices, rows: int, tokens: int, frames: int) -> np.ndarray:
    """The longest row has exactly `frames`, so that the result's shape belongs to the form."""
    totals = [c.pick(0, frames, *c.rng.integers(frames + 1, size=3)) for _ in range(rows)]
    totals[c.rng.integers(rows)] = frames
    return np.stack([_row(c, tokens, total) for total in totals])


def _max_len(c: Choices, frames: int) -> int:
    return max(1, c.setting(frames // 2, frames - 1, frames, frames + 1, frames + 5))


def _laid_out(c: Choices, x: np.ndarray, letters: str) -> tuple[np.ndarray, str, dict[str, int]]:
    """`x` as it is, or channels first with the `axis` that says so."""
    option = c.wanted(axis=c.setting(1, -1, -1, 2))
    if option.get("axis", 1) == 1:
        return x, letters, option
    return x.transpose(0, 2, 1), letters[0] + letters[:0:-1], option


def expand(c: Choices) -> Case:
    rows, tokens, frames, channels = _sizes(c)
    x, letters, axis = _laid_out(c, c.floats(rows, tokens, channels), "btc")
    options = c.wanted(max_len=_max_len(c, frames), pad_value=-1.5, return_lengths=True)
    values = {"encodings": x, "durations": _durations(c, rows, tokens, frames)}
    return Case("expand", values | axis | options, {"encodings": letters, "durations": "bt"})


def scale_durations(c: Choices) -> Case:
    durations = _durations(c, *_sizes(c)[:3])
    if c.setting(False, True):
        # As a duration predictor gives them.
        durations = (durations * c.pick(1, 0.5, c.rng.random(durations.shape))).astype(c.dtype)
    values = {"durations": durations, "scale": c.pick(0.5, 1.5, 1.0, 0.1, 0.7, 1.3, 2.5)}
    rounding = c.setting("half_even", "half_up", "ceil", "cumulative")
    options = c.wanted(rounding=rounding, min_duration=c.setting(1, 2))
    return Case("scale_durations", values | options, {"durations": "bt"})


def alignment(c: Choices) -> Case:
    rows, tokens, frames, _ = _sizes(c)
    options = c.wanted(max_len=_max_len(c, frames), dtype=c.dtype)
    values = {"durations": _durations(c, rows, tokens, frames)}
    return Case("alignment", values | options, {"durations": "bt"})


def pool_by_duration(c: Choices) -> Case:
    rows, tokens, frames, channels = _sizes(c)
    # Surplus frames, or missing ones. A mean of 1 shows a sum that stalls in half precision.
    x = c.floats(rows, max(1, frames + c.setting(0, 0, 3, -1)), channels, mean=1)
    options = c.wanted(reduce=c.setting("mean", "sum"), ignore=c.setting(0.0, np.nan))
    x[c.rng.random(x.shape) < c.pick(0, 0.3, 0.9)] = options.get("ignore", 0)
    x, letters, axis = _laid_out(c, x, "blc")
    values = {"frames": x, "durations": _durations(c, rows, tokens, frames)}
    return Case("pool_by_duration", values | axis | options, {"frames": letters, "durations": "bt"})


def gaussian_expand(c: Choices) -> Case:
    rows, tokens, frames, channels = _sizes(c, longest_token=300)
    x, letters, axis = _laid_out(c, c.floats(rows, tokens, channels, special=False), "btc")
    # In quarters, whose running sums are exact in float32.
    durations = (_durations(c, rows, tokens, 4 * frames) / 4).astype(np.float32)
    options = c.wanted(
        delta=c.pick(0.02, 0.1, 0.5),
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
    frames = tokens if c.kind == 7 else min(frames, 2200)
    shortest = c.rng.integers(1, tokens + 1, rows)
    options = c.wanted(token_lengths=shortest)
    widths = options.get("token_lengths", np.full(rows, tokens))
    options |= c.wanted(
        frame_lengths=np.array([c.pick(w, frames, (w + frames) // 2) for w in widths])
    )
    # On a grid, so that every sum is exact in float32 and paths tie.
    grid = c.pick(1, 1, 8, 32)
    scores = np.round(
        c.rng.normal(c.pick(0, -3), c.pick(0, 1, 1, 1), (rows, frames, tokens)) * grid
    )
    scores, forbidden, outside = scores / grid, c.pick(0, 0, 0.2), c.pick(0, 50, np.nan)
    lengths = options.get("frame_lengths", np.full(rows, frames))
    for row, width, length in zip(scores, widths, lengths, strict=True):
        spans = 1 + c.rng.multinomial(length - width, np.full(width, 1 / width))
        closed = c.rng.random(row.shape) < forbidden
        closed[np.arange(length), np.arange(width).repeat(spans)] = False
        row[closed] = -np.inf
        row[length:] = row[:, width:] = outside
    axes = {"scores": "blt", "token_lengths": "b", "frame_lengths": "b"}
    return Case("monotonic_durations", {"scores": scores.astype(c.dtype)} | options, axes)
