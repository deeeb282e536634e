"""Every op as a function of one float tensor and its durations, for each framework's graphs."""

import jax.numpy as jnp
import numpy as np

import xops

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")
DURATIONS = [np.array([[2, 0, 1], [1, 1, 0]]), np.array([[1, 3, 2], [0, 0, 4]])]

_wrapped = xops.interop.wrap(lambda x, d: {"y": jnp.tanh(x) * d[..., None].astype(x.dtype)})


def open_length(x, d):
    frames, lengths = xops.expand(x, xops.scale_durations(d, 1.5), return_lengths=True)
    soft, halved = xops.gaussian_expand(x, d), xops.strided_slice(frames, [1], [1], [99], [2])
    return [
        xops.pool_by_duration(frames, d),
        frames,
        soft,
        lengths,
        xops.alignment(d),
        halved,
        xops.expand(x, 2, axis=1),
    ]


def fixed_length(x, d):
    frames, lengths = xops.expand(x, xops.scale_durations(d, 1.5), max_len=5, return_lengths=True)
    soft = xops.gaussian_expand(x, d, max_len=5)
    pooled = xops.pool_by_duration(frames, d, ignore=0)
    return [pooled, frames, soft, lengths, xops.alignment(d, max_len=5)]


def slices(x, d):
    return [
        xops.strided_slice(x, [1, 2], [1, None], [99, None], [1, -2]),
        xops.select(x, -1, -1),
        xops.select(x, -1, -2),
        xops.as_strided(x, (3, 4), (2, 1), 1),
        xops.select(x, 1, 1, copy=None),
        xops.select(x, 2, -1, copy=None),
        xops.as_strided(x, (2, 2, 3), (1, 0, 2), 3, copy=None),
        xops.strided_slice(x, [2], [1], [99], [2], copy=None),
    ]


def sampling(x, d):
    samples, logprobs = xops.categorical(logits=x, seed=d, temperature=0.7, return_logprobs=True)
    return [logprobs, xops.filter_logits(x, temperature=0.5), samples]


def decoding(x, d):
    history = {"generated": d[..., None] - 1, "repetition_penalty": 1.5, "presence_penalty": 0.25}
    step = xops.next_token(x, **history, seed=d, top_k=3, top_logprobs=2)
    verified = xops.verify_draft(
        x, d[:, 1:] - 1, prompt=d, no_repeat_ngram_size=2, seed=1, temperature=0.7
    )
    searched = xops.monotonic_durations(x, token_lengths=[3, 2])
    adjusted = xops.adjust_logits(x, **history, bias={1: 0.5})
    return [
        step.logprob + xops.logprobs(x, d - 1),
        adjusted,
        step.token,
        step.rank,
        step.top_tokens,
        *verified,
        searched,
    ]


def wrapped(x, d):
    return [_wrapped(x, d)["y"]]


CASES = [open_length, fixed_length, slices, sampling, decoding, wrapped]
