"""One model with every op that has a standard form, and its inputs at several sizes.

It uses nothing but `m`, which is xops or its reference, so it serves every framework.
"""

import functools
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from support import assert_close, assert_same, run

import xops

INPUTS = {
    "x": ("float32", ("batch", "tokens", 4)),
    "channels_first": ("float32", ("batch", 4, "tokens")),
    "durations": ("int64", ("batch", "tokens")),
    "predicted": ("float32", ("batch", "tokens")),
    "pitch": ("float32", ("batch", 2, "frames")),
    "mask": ("bool", ("batch", "tokens")),
    "pace": ("float32", ("batch",)),
}


def moved(m, x, channels_first, durations, predicted, pitch, mask, pace):
    """Results that must be right to the bit."""
    scaled = m.scale_durations(predicted, 1.5, min_duration=2)
    frames, lengths = m.expand(x, durations, pad_value=-1, return_lengths=True)
    return [
        frames,
        lengths,
        *m.expand(channels_first, scaled, axis=-1, max_len=9, return_lengths=True),
        m.expand(channels_first, durations, axis=-1),
        m.expand(x, 2, axis=1),
        m.alignment(durations),
        scaled,
        m.scale_durations(predicted, pace, rounding="half_up"),
        m.scale_durations(predicted, predicted, rounding="ceil"),
        m.scale_durations(predicted, 0.1, rounding="cumulative"),
        m.scale_durations(predicted + 0.25, total=37, min_duration=1),
        m.select(x, 1, -1),
        m.select(pitch, 1, 1),
        m.strided_slice(frames, [1, 2], [99999, 1], [-99999, None], [-2, 2]),
        m.strided_slice(x, [0, 1], [1, -2], [2**63, 0], [2, -1]),
        m.strided_slice(x, [1], [-6], [-7], [-1]),
        m.as_strided(x, (2, 2), (1, -1), 1),
    ]


def summed(m, x, channels_first, durations, predicted, pitch, mask, pace):
    """Results that may differ in their rounding."""
    soft, lengths = m.gaussian_expand(x, predicted, return_lengths=True)
    return [
        m.pool_by_duration(pitch, durations, axis=-1, ignore=np.nan),
        m.pool_by_duration(soft, durations, reduce="sum"),
        soft,
        lengths,
        m.gaussian_expand(channels_first, durations, delta=0.5, max_len=7, axis=-1, mask=mask),
    ]


def model(m, *inputs):
    return moved(m, *inputs) + summed(m, *inputs)


def example(batch, tokens, frames):
    """With durations of 0, and in a batch of several, a last row of nothing else."""
    rng = np.random.default_rng(tokens)
    sizes = {"batch": batch, "tokens": tokens, "frames": frames}
    made = {
        name: rng.normal(size=[sizes.get(n, n) for n in shape]).astype(dtype)
        for name, (dtype, shape) in INPUTS.items()
    }
    sounds = (np.arange(batch) < max(batch - 1, 1))[:, None]
    made["durations"] = rng.choice([0, 0, 1, 2, 5, 23], (batch, tokens)) * sounds
    made["predicted"] = (rng.integers(0, 9, (batch, tokens)) / 2 * sounds).astype("f4")
    made["pitch"][rng.random(made["pitch"].shape) < 0.3] = np.nan
    made["mask"] = rng.random((batch, tokens)) < 0.8
    made["pace"] = rng.choice([0.5, 1, 1.3], batch).astype("f4")
    return made


def silence():
    """A batch of no frames at all."""
    made = example(2, 3, 0)
    return {**made, "durations": made["durations"] * 0, "predicted": made["predicted"] * 0}


def long_tokens():
    """Tokens that reach every level of pooling, and an infinity that must stay in its own."""
    made = example(1, 6, 14000)
    made["durations"][0] = [3, 9000, 0, 77, 600, 9999]
    made["pitch"] += 200
    made["pitch"][0, 0, 1] = np.inf
    return made


def bad_durations():
    made = example(2, 4, 9)
    made["durations"][0, :2] = -2, 3
    return made


def bad_predictions():
    made = example(2, 4, 9)
    made["predicted"][0, :2] = np.nan, -1
    return made


SAVED_AT = example(2, 5, 30)
GOOD = {
    "larger": example(3, 11, 70),
    "smaller": example(7, 2, 9),
    "single": example(1, 1, 1),
    "silence": silence(),
    "long": long_tokens(),
}
BAD = {"bad_durations": bad_durations(), "bad_predictions": bad_predictions()}

_CHECKING = ["expand", "scale_durations", "alignment", "pool_by_duration", "gaussian_expand"]
_UNCHECKED = SimpleNamespace(
    **vars(xops.reference)
    | {name: functools.partial(getattr(xops.reference, name), check=False) for name in _CHECKING}
)


def open_shape(name):
    return [n if type(n) is int else None for n in INPUTS[name][1]]


def run_without_xops(folder, *targets, uses_tensorflows_xla=True):
    """Each target's results for each case, and all that the process printed."""
    (folder / "inputs.pickle").write_bytes(pickle.dumps(GOOD | BAD))
    said = run(
        Path(__file__).with_name("run_saved.py"), folder, *targets, uses_tensorflows_xla=True
    )
    return pickle.loads((folder / "results.pickle").read_bytes()), said


@functools.cache
def _expected(case):
    inputs = (GOOD | BAD)[case].values()
    with np.errstate(invalid="ignore"):
        return moved(_UNCHECKED, *inputs), summed(_UNCHECKED, *inputs)


def assert_right(results, case):
    """Bad values must act as they do under `check=False`."""
    assert not isinstance(results, str), results
    exact, rounded = _expected(case)
    for got, expected in zip(results[: len(exact)], exact, strict=True):
        assert_same(got, expected)
    for got, expected in zip(results[len(exact) :], rounded, strict=True):
        assert got.dtype == expected.dtype
        assert_close(got, expected)
