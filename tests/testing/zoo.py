"""Candidates as people write them: each right one, and then with one fault each."""

import functools
import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from xops import reference

RNG = np.random.default_rng(0)


class Fault(NamedTuple):
    op: str
    candidate: Any
    says: str
    framework: str


FAULTS = {}


def fault(op, says, framework="numpy"):
    def register(candidate):
        FAULTS[candidate.__name__] = Fault(op, candidate, says, framework)
        return candidate

    return register


def torch():
    return importlib.import_module("torch")


# Length regulators


def repeat_and_pad(x, d):
    frames = np.zeros((len(x), d.sum(1).max(), x.shape[2]), x.dtype)
    for row, tokens, counts in zip(frames, x, d, strict=True):
        row[: counts.sum()] = tokens.repeat(counts, 0)
    return frames


def repeat_interleave(x, d):
    rows = [row.repeat_interleave(counts, 0) for row, counts in zip(x, d, strict=True)]
    return torch().nn.utils.rnn.pad_sequence(rows, batch_first=True)


def take_tokens(x, tokens):
    """A token past the last is padding."""
    return np.take_along_axis(np.pad(x, [(0, 0), (0, 1), (0, 0)]), tokens[..., None], 1)


def by_ends(x, d, dtype):
    ends, frames = d.cumsum(1).astype(dtype), np.arange(d.sum(1).max()).astype(dtype)
    return take_tokens(x, (frames[:, None] >= ends[:, None]).sum(2))


@fault("expand", "Wrong values", "jax")
def pads_with_the_last_token(x, d):
    repeat = functools.partial(
        jnp.repeat, axis=0, total_repeat_length=int(np.asarray(d).sum(1).max())
    )
    return jax.jit(jax.vmap(repeat))(x, d)


@fault("expand", "nan at")
def one_hot_matmul(x, d):
    return reference.alignment(d, dtype=x.dtype) @ x


@fault("expand", "float16+long")
def boundaries_in_the_datas_dtype(x, d):
    return by_ends(x, d, x.dtype)


@fault("expand", "Wrong values")
def boundaries_in_int16(x, d):
    return by_ends(x, d, np.int16)


@fault("expand", "Wrong values")
def marks_lose_empty_tokens(x, d):
    marks = np.zeros((len(x), d.sum(1).max() + 1), int)
    np.put_along_axis(marks, d.cumsum(1), 1, 1)
    frames = take_tokens(x, marks.cumsum(1)[:, :-1])
    frames[np.arange(frames.shape[1]) >= d.sum(1)[:, None]] = 0
    return frames


@fault("expand", "Wrong shape")
def silent_batch_becomes_ones(x, d):
    return repeat_and_pad(x, d + (d.sum() == 0))


@fault("expand", "Wrong")
def caps_a_token_at_1000_frames(x, d):
    return repeat_and_pad(x, d.clip(max=1000))


@fault("expand", "Wrong dtype")
def returns_float32(x, d):
    return repeat_and_pad(x.astype(np.float32), d)


@fault("expand", "Wrong shape")
def squeezes(x, d):
    return repeat_and_pad(x, d).squeeze()


@fault("expand", "Wrong values in the lengths")
def lengths_ignore_max_len(x, d, max_len=None, return_lengths=False):
    frames = reference.expand(x, d, max_len=max_len)
    return (frames, d.sum(1)) if return_lengths else frames


@fault("expand", "the gradient of encodings", "torch")
def detaches(x, d):
    return repeat_interleave(x.detach(), d)


@fault("expand", "the gradient of encodings", "torch")
def averages_the_gradient(x, d):
    if x.requires_grad:
        x.register_hook(lambda g: g / d.clamp(min=1)[..., None].to(g.dtype))
    return repeat_interleave(x, d)


@fault("expand", "== strided", "torch")
def assumes_contiguous_input(x, d):
    return repeat_interleave(x.as_strided(x.shape, x.contiguous().stride()), d)


_FRAMES = {}


@fault("expand", "the next call overwrote")
def reuses_its_buffer(x, d):
    frames = repeat_and_pad(x, d)
    buffer = _FRAMES.setdefault((frames.shape, frames.dtype), frames)
    buffer[...] = frames
    return buffer


# The other duration ops


@fault("scale_durations", "Wrong values")
def rounds_half_up(d, scale):
    return reference.scale_durations(d, scale, rounding="half_up")


@fault("scale_durations", "Wrong values")
def lifts_padding(d, scale, min_duration=0):
    return reference.scale_durations(d, scale).clip(min_duration)


@fault("alignment", "Wrong values")
def includes_each_end(d):
    ends, frames = d.cumsum(1)[:, None], np.arange(d.sum(1).max())[:, None]
    return ((frames >= ends - d[:, None]) & (frames <= ends)).astype(np.float32)


@fault("pool_by_duration", "nan at")
def divides_by_zero(x, d):
    sums, ones = (reference.pool_by_duration(a.astype("f4"), d, reduce="sum") for a in (x, x**0))
    return (sums / ones).astype(x.dtype)


@fault("pool_by_duration", "float16")
def sums_in_half_precision(x, d):
    sums = np.zeros((*d.shape, x.shape[2]), x.dtype)
    for row, frames, counts in zip(sums, x, d, strict=True):
        tokens = np.arange(len(counts)).repeat(counts)[: len(frames)]
        np.add.at(row, tokens, frames[: len(tokens)])
    counts = reference.pool_by_duration(np.ones(x.shape), d, reduce="sum")
    return (sums / counts.clip(1)).astype(x.dtype)


@fault("gaussian_expand", "Wrong values")
def attends_to_padding(x, d):
    return reference.gaussian_expand(x, d, mask=np.ones(d.shape, bool))


def gaussian(x, d, through=lambda d: d):
    frames = torch().arange(int(d.detach().sum(1).max().ceil()))[:, None]
    centres = (through(d).cumsum(1) - through(d) / 2)[:, None]
    weights = (-0.1 * (frames - centres) ** 2).masked_fill(d[:, None] == 0, -1e30).softmax(2)
    return (weights * (frames < d.sum(1)[:, None, None])).to(x.dtype) @ x


@fault("gaussian_expand", "the gradient of durations", "torch")
def durations_learn_nothing(x, d):
    return gaussian(x, d, lambda d: d.detach())


@fault("monotonic_durations", "Wrong values")
def breaks_ties_the_other_way(scores):
    return reference.monotonic_durations(scores[:, ::-1, ::-1])[:, ::-1]


@fault("monotonic_durations", "Wrong values")
def ignores_frame_lengths(scores, frame_lengths=None):
    return reference.monotonic_durations(np.nan_to_num(scores, neginf=-np.inf))


@fault("monotonic_durations", "real-values")
def marks_unreachable_cells_with_minus_1e4(scores):
    x, (rows, frames, tokens) = scores.astype(np.float32), scores.shape
    best = np.full((frames + 1, rows, tokens + 1), -np.inf, np.float32)
    best[0] = np.r_[0, [-1e4] * tokens]
    for f in range(frames):
        best[f + 1, :, 1:] = np.maximum(best[f, :, 1:], best[f, :, :-1]) + x[:, f]
        best[f + 1, :, f + 2 :] = -1e4
    durations, at = np.zeros((rows, tokens), int), np.full(rows, tokens - 1)
    for f in reversed(range(frames)):
        durations[range(rows), at] += 1
        at -= (at > 0) & ((at == f) | (best[f, range(rows), at] > best[f, range(rows), at + 1]))
    return durations


# Slices


def flipping_slice(x, axes, starts, ends, strides):
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        taken = range(x.shape[axis])[slice(*bounds)]
        first, step = min(taken, default=0), abs(taken.step)
        x = x.movedim(axis, 0)[first::step][: len(taken)].movedim(0, axis)
        x = x.flip(axis) if taken.step < 0 else x
    return x


@fault("strided_slice", "Wrong shape")
def clamps_a_start_to_zero(x, axes, starts, ends, strides):
    starts = [
        start and max(start, -x.shape[axis]) for axis, start in zip(axes, starts, strict=True)
    ]
    return reference.strided_slice(x, axes, starts, ends, strides)


@fault("as_strided", "Wrong values")
def counts_the_offset_in_bytes(x, shape, strides, offset):
    index = sum(i * stride for i, stride in zip(np.indices(shape), strides, strict=True))
    return x.take(index + offset // x.itemsize, mode="wrap")


@fault("select", "The call raised ValueError")
def slices_from_minus_one_to_zero(x, dim, index):
    return np.moveaxis(x, dim, 0)[index : index + 1].squeeze(0)


@fault("select", "Wrong shape")
def drops_every_short_axis(x, dim, index):
    return x.take([index], dim).squeeze()


# Samplers


def draw(logits, n, change=lambda p: p):
    p = change(special.softmax(logits.astype(np.float64), 1))
    return np.stack([RNG.choice(len(row), n, p=row / row.sum()) for row in p])


@fault("categorical", "Wrong distribution")
def two_percent_too_hot(logits, n):
    return draw(logits.astype(np.float64) / 1.02, n)


@fault("categorical", "Wrong distribution")
def favours_class_zero_by_three_percent(logits, n):
    return draw(logits, n, lambda p: p * np.r_[1.03, np.ones(p.shape[1] - 1)])


@fault("categorical", "Wrong distribution")
def loses_the_last_two_percent(logits, n):
    ends = special.softmax(logits.astype(np.float64), 1).cumsum(1)
    return np.stack([row.searchsorted(0.98 * RNG.random(n), "right") for row in ends])


@fault("categorical", "Wrong distribution")
def takes_probabilities_for_logits(logits, n):
    return draw(logits, n, lambda p: np.exp(p) * (p > 0))


@fault("categorical", "Wrong distribution")
def gives_masked_classes_a_little(logits, n):
    return draw(logits, n, lambda p: p + 1e-6)


@fault("categorical", "rows 0 and 1 were equal")
def shares_noise_between_rows(logits, n):
    ends, noise = special.softmax(logits.astype(np.float64), 1).cumsum(1), RNG.random(n)
    return np.stack([row.searchsorted(noise, "right") for row in ends])


@fault("categorical", "Impossible draw")
def overflows_without_the_row_max(logits, n):
    ends = np.exp(logits.astype(np.float32)).cumsum(1, np.float64)
    return np.stack([row.searchsorted(RNG.random(n) * row[-1], "right") for row in ends])


@fault("categorical", "float16", "jax")
def noise_in_half_precision(logits, n, key):
    return jax.random.categorical(key, logits[:, None], shape=(len(logits), n))


@fault("filter_logits", "Wrong values")
def top_k_keeps_ties(logits, top_k=None):
    kept = reference.filter_logits(logits, top_k=top_k)
    least = np.where(kept > -np.inf, kept, np.inf).min(1, keepdims=True)
    return np.where(logits >= least, logits, -np.inf).astype(np.float32)


@fault("filter_logits", "off+per-row+top_k")
def top_k_of_minus_1_keeps_one(logits, top_k=None):
    return reference.filter_logits(logits, top_k=None if top_k is None else abs(top_k))


@fault("filter_logits", "vocabulary")
def caps_top_k_at_64(logits, top_k=None):
    top_k = np.where((top_k or 0) if np.ndim(top_k) == 0 else top_k, top_k, 0).astype(int)
    return reference.filter_logits(logits, top_k=np.minimum(top_k, 64))


@fault("filter_logits", "off")
def top_p_of_1_cuts_the_tail(logits, top_p=None):
    return reference.filter_logits(
        logits, top_p=None if top_p is None else np.minimum(top_p, 1 - 1e-7)
    )


@fault("filter_logits", "Wrong values")
def top_p_before_temperature(logits, temperature=1.0, top_p=None):
    kept = reference.filter_logits(logits, top_p=top_p)
    return reference.filter_logits(kept, temperature=temperature)


# Decoding


@fault("adjust_logits", "Wrong values")
def divides_negative_logits_too(logits, generated=None, repetition_penalty=None):
    sizes = reference.adjust_logits(
        abs(logits), generated=generated, repetition_penalty=repetition_penalty
    )
    return np.copysign(sizes, logits)


@fault("adjust_logits", "Wrong values")
def penalises_padding(logits, generated=None, presence_penalty=None):
    ids = None if generated is None else generated % logits.shape[1]
    return reference.adjust_logits(logits, generated=ids, presence_penalty=presence_penalty)


@fault("adjust_logits", "Wrong values")
def reads_the_bitmask_backwards(logits, bitmask):
    allowed = np.unpackbits(bitmask.view(np.uint8), 1)[:, : logits.shape[1]]
    return np.where(allowed, logits, -np.inf).astype(np.float32)


@fault("adjust_logits", "per-row")
def penalises_all_rows_as_the_first(logits, generated=None, presence_penalty=None):
    first = None if presence_penalty is None else np.ravel(presence_penalty)[0]
    return reference.adjust_logits(logits, generated=generated, presence_penalty=first)


@fault("adjust_logits", "Wrong values")
def penalises_the_last_64_tokens(logits, generated=None, repetition_penalty=None):
    ids = None if generated is None else generated[:, -64:]
    return reference.adjust_logits(logits, generated=ids, repetition_penalty=repetition_penalty)


@fault("logprobs", "Wrong values in the entropy")
def entropy_before_the_filter(logits, tokens, top_k=None, return_entropy=False):
    found = reference.logprobs(logits, tokens, top_k=top_k)
    entropy = reference.logprobs(logits, tokens, return_entropy=True)[1]
    return (found, entropy) if return_entropy else found


def scored(logits, tokens, return_entropy=False, through=lambda p: p):
    logp, ids = logits.float().log_softmax(1), tokens.reshape(len(tokens), -1)
    found = logp.gather(1, ids.clamp(min=0)).where(ids >= 0, 0).reshape(tokens.shape)
    entropy = -(through(logp.exp()) * logp.where(logp.isfinite(), 0)).sum(1)
    return (found, entropy) if return_entropy else found


@fault("logprobs", "the gradient of logits", "torch")
def entropy_of_detached_weights(logits, tokens, return_entropy=False):
    return scored(logits, tokens, return_entropy, lambda p: p.detach())


def seeded_step(logits, seed, step=0):
    """A counter-based generator: each row's noise is a hash of its seed and step."""
    own = np.arange(len(logits)) * (np.ndim(seed) == 0)
    bits = np.zeros(len(logits), np.uint64)
    for word in (seed, step, own, 0):
        bits = (bits ^ bits >> 29 ^ np.asarray(word, np.uint64)) * np.uint64(0x9E3779B97F4A7C15) + 1
        bits = (bits ^ bits >> 32) * np.uint64(0xBF58476D1CE4E5B9)
    ends = special.softmax(logits.astype(np.float64), 1).cumsum(1)
    return (ends <= np.c_[bits >> 11] * 2.0**-53 * ends[:, -1:]).sum(1)


@fault("next_token", "with the next step, drew alike")
def ignores_its_step(logits, seed, step=0):
    return seeded_step(logits, seed)


@fault("next_token", "the same seed and step, drew others")
def ignores_its_seed(logits, seed):
    return step(logits)


@fault("next_token", "the next seed and the step before")
def adds_the_step_to_the_seed(logits, seed, step=0):
    return seeded_step(
        logits,
        seed + step if np.ndim(step) <= np.ndim(seed) else seed,
        step * (np.ndim(step) > np.ndim(seed)),
    )


@fault("next_token", "the rows in reverse order")
def seeds_all_rows_by_the_first(logits, seed):
    return seeded_step(logits, np.ravel(seed)[0])


def one_draw(p):
    ends = p.cumsum(-1)
    return (ends <= RNG.random((*p.shape[:-1], 1)) * ends[..., -1:]).sum(-1)


def step(logits, temperature=1.0, raw=True):
    x = logits.astype(np.float64)
    temperature = np.c_[np.broadcast_to(temperature, len(x))]
    greedy = np.where(np.arange(x.shape[1]) == x.argmax(1)[:, None], x, -np.inf)
    scaled = np.where(temperature > 0, x / temperature, greedy)
    token = one_draw(special.softmax(scaled, 1))
    logprob = special.log_softmax(x if raw else scaled, 1)[np.arange(len(x)), token]
    return token, logprob.astype(np.float32)


@fault("next_token", "Wrong values in logprob")
def logprobs_after_temperature(logits, temperature=1.0):
    return step(logits, temperature, raw=False)


@fault("next_token", "Wrong distribution")
def three_percent_too_cold(logits):
    return step(logits, 0.97)


def verify(logits, drafts, draft_probs, residual=lambda p, q: (p - q).clip(0), lenience=1):
    p, (rows, most) = special.softmax(logits.astype(np.float64), 2), drafts.shape
    lack = draft_probs.shape[2] - p.shape[2]
    p = np.pad(p, [(0, 0), (0, 0), (0, max(lack, 0))])
    q = np.pad(draft_probs * (drafts >= 0)[..., None], [(0, 0), (0, 1), (0, max(-lack, 0))])
    at = np.arange(rows)[:, None], np.arange(most), drafts
    accepted = (
        ((RNG.random(drafts.shape) * q[at] < lenience * p[at]) & (drafts >= 0)).cumprod(1).sum(1)
    )
    last, place = (np.arange(rows), accepted), np.arange(most + 1)
    tokens = np.where(place < accepted[:, None], np.pad(drafts, [(0, 0), (0, 1)]), -1)
    tokens[last] = one_draw(residual(p[last], q[last]) + 1e-30 * p[last])
    return tokens, accepted + 1


@fault("verify_draft", "Wrong layout of tokens")
def redraws_from_the_target(logits, drafts, draft_probs):
    return verify(logits, drafts, draft_probs, residual=lambda p, q: p)


@fault("verify_draft", "Wrong distribution")
def accepts_five_percent_too_readily(logits, drafts, draft_probs):
    return verify(logits, drafts, draft_probs, lenience=1.05)


RIGHT = [
    ("expand", repeat_and_pad, "numpy"),
    ("expand", repeat_interleave, "torch"),
    ("gaussian_expand", gaussian, "torch"),
    ("strided_slice", flipping_slice, "torch"),
    ("categorical", draw, "numpy"),
    ("next_token", step, "numpy"),
    ("next_token", seeded_step, "numpy"),
    ("logprobs", scored, "torch"),
    ("verify_draft", verify, "numpy"),
]
