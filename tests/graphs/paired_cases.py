"""A model in which each op has inputs of its own, so that one pair at a time can disagree."""

import numpy as np
from support import assert_close, assert_same

import xops

# name: (dtype, axes)
INPUTS = {
    "x": ("float32", ("batch", "tokens")),
    "counts": ("int64", ("batch", "tokens")),
    "frames": ("float32", ("batch", "length")),
    "spans": ("int64", ("batch", "tokens")),
    "soft": ("float32", ("batch", "tokens")),
    "times": ("float32", ("batch", "tokens")),
    "mask": ("bool", ("batch", "tokens")),
    "predicted": ("float32", ("batch", "tokens")),
    "pace": ("float32", ("batch", "tokens")),
    "signal": ("float32", ("samples",)),
}


def model(m, x, counts, frames, spans, soft, times, mask, predicted, pace, signal):
    return [
        m.expand(x, counts),
        m.alignment(times - times % 1, max_len=9),
        m.pool_by_duration(frames, spans),
        *m.gaussian_expand(soft, times, mask=mask, return_lengths=True),
        *(m.scale_durations(predicted, pace, rounding=r) for r in ("half_even", "half_up", "ceil")),
        m.scale_durations(predicted, rounding="cumulative"),
        m.scale_durations(predicted, rounding="cumulative", min_duration=2),
        m.as_strided(
            signal, (3,), (-1,), signal.shape[0] - 2 if m is xops.reference else _less_2(signal)
        ),
    ]


def _less_2(signal):
    size = signal.shape[0]
    if size is None:
        import tensorflow as tf

        size = tf.shape(signal)[0]
    return size - 2


def inputs(batch=2, tokens=3, longest=5, **shapes):
    """Their values are exact in float16."""
    rng, sizes = np.random.default_rng(tokens), {"batch": batch, "tokens": tokens}
    sizes |= {"length": 3 * tokens, "samples": 6}
    made = {}
    for name, (dtype, axes) in INPUTS.items():
        values = rng.integers(1, 4 * longest, shapes.get(name, [sizes[axis] for axis in axes])) / 4
        made[name] = (values > 1 if dtype == "bool" else values).astype(dtype)
    return made | {"pace": np.full_like(made["pace"], 0.5)}


GOOD = [inputs(), inputs(1, 1), inputs(3, 5), inputs(2, 300, 20), inputs(1, 4, 500)]
GOOD.append(inputs(1, 4) | {"predicted": np.full((1, 4), 1.5, "f4")})

_SHAPES = [(2, 2), (3, 2), (1, 3), (2, 1), (4, 3), (1, 6)]
MISMATCHED = [
    *({name: shape} for name in ("x", "counts", "soft", "mask") for shape in _SHAPES),
    *({"times": shape, "mask": shape} for shape in _SHAPES),
    *({"frames": (rows, 9)} for rows in (1, 3)),
    *({"spans": (rows, 3)} for rows in (1, 3)),
    *({"predicted": shape} for shape in _SHAPES),
    {"signal": (3,)},
]


def assert_refuses_every_mismatch(run):
    accepted = []
    for shapes in MISMATCHED:
        try:
            run(inputs(**shapes))
        except Exception:
            continue
        accepted.append(shapes)
    assert not accepted, accepted


def assert_right(run, tolerance):
    """Integers must be exact, whatever the tolerance."""
    for given in GOOD:
        for got, expected in zip(run(given), model(xops.reference, *given.values()), strict=True):
            if expected.dtype.kind == "i":
                assert_same(got, expected)
            else:
                assert_close(got, expected, tolerance)
