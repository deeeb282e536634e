"""The kernel of `adjust_logits`: a grammar's mask, a bias, penalties and bans."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from xops._kernels import over_batch, put, take
from xops._sampling.bans import LONGEST_NGRAM, repeats
from xops._sampling.blocks import NO_CLASS, real

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
BANS = ("no_repeat_ngram_size", "min_tokens")


class Adjustments(NamedTuple):
    """None is off. Those that receive gradients come first."""

    bias: Array | None
    repetition_penalty: Array | None
    frequency_penalty: Array | None
    presence_penalty: Array | None
    bitmask: Array | None
    bias_ids: Array | None
    bias_values: Array | None
    no_repeat_ngram_size: Array | None
    min_tokens: Array | None
    stop_tokens: Array | None
    prompt: Array | None
    generated: Array | None
    prompt_length: Array | None
    """Where the host has joined the two as `generated`, the columns that are the prompt's."""

    @property
    def are_given(self) -> bool:
        return any(value is not None for value in self)

    @property
    def penalties(self) -> list[Array]:
        return [penalty for name in PENALTIES if (penalty := getattr(self, name)) is not None]

    @property
    def histories(self) -> list[Array]:
        return [ids for ids in (self.prompt, self.generated) if ids is not None]

    def are_valid(self) -> Array:
        """An option that lacks what it acts on is valid only where it is off."""
        valid = jnp.array(True)
        for name, off in zip(PENALTIES, (1, 0, 0), strict=True):
            if (penalty := getattr(self, name)) is not None:
                valid &= jnp.isfinite(penalty) if self.histories else penalty == off
        if self.no_repeat_ngram_size is not None:
            size = real(self.no_repeat_ngram_size)
            valid &= (size >= 0) & (size <= (LONGEST_NGRAM if self.histories else 0))
        if self.min_tokens is not None:
            fewest = real(self.min_tokens)
            valid &= fewest == 0 if self.stop_tokens is None else fewest >= 0
        return valid if self.repetition_penalty is None else valid & (self.repetition_penalty > 0)


RANKS = (1, 0, 0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0)
"""How many axes each of `Adjustments` has for one row."""


def token_ids(ids: Int[Array, "*shape"], classes: int) -> Int[Array, "*shape"]:
    """As int32, with -1 for padding, which is any negative id, and -2 for one past the classes."""
    wide = real(ids)
    inside = (wide >= 0) & (wide < 2.0**31) & (ids.astype(jnp.int32) < classes)
    return jnp.where(inside, ids.astype(jnp.int32), jnp.where(wide < 0, -1, -2).astype(jnp.int32))


def as_token_ids(ids: Int[Array, "*shape"]) -> tuple[Int[Array, "*shape"]]:
    """As int32, with -1 for padding. An id that is too large for that is past any vocabulary."""
    narrow = token_ids(ids, NO_CLASS)
    return (jnp.where(narrow < -1, NO_CLASS, narrow),)


def _allowed(bitmask: Int[Array, " words"], classes: int) -> Bool[Array, " classes"]:
    needed = -(-classes // 32)
    words = jnp.pad(bitmask[:needed], (0, max(needed - len(bitmask), 0)))
    return ((words[:, None] >> lax.iota(jnp.int32, 32)) & 1).ravel()[:classes] > 0


def _penalise(x: Float[Array, " classes"], adjustments: Adjustments) -> Float[Array, " classes"]:
    """Reads and writes only the tokens of the history."""
    ids = jnp.concatenate([token_ids(ids, len(x)) for ids in adjustments.histories])
    start: Any = adjustments.prompt_length
    if start is None:
        start = 0 if adjustments.prompt is None else adjustments.prompt.shape[0]
    is_generated = lax.iota(jnp.int32, ids.shape[0]) >= start
    ids = jnp.where(ids < 0, len(x), ids)

    def write(x: Array, values: Any) -> Array:
        return x.at[ids].set(values, mode="drop", wrap_negative_indices=False)

    before = take(x, ids)
    # -inf must not meet a penalty, whose gradient would be NaN.
    values = jnp.where(jnp.isfinite(before), before, 0)
    if adjustments.repetition_penalty is not None:
        penalty = adjustments.repetition_penalty
        values = values / jnp.where(values > 0, penalty, 1) * jnp.where(values > 0, 1, penalty)
    if adjustments.frequency_penalty is not None or adjustments.presence_penalty is not None:
        # Each token's own logit holds its count for a moment: no sort, and no table of all classes.
        ones = is_generated.astype(x.dtype)
        x = write(x, 0).at[ids].add(ones, mode="drop", wrap_negative_indices=False)
        counts = lax.stop_gradient(take(x, ids))
        if adjustments.frequency_penalty is not None:
            values -= adjustments.frequency_penalty * counts
        if adjustments.presence_penalty is not None:
            values -= adjustments.presence_penalty * jnp.minimum(counts, 1)
    return write(x, jnp.where(jnp.isfinite(before), values, before))


def _ban(x: Float[Array, " classes"], adjustments: Adjustments) -> Float[Array, " classes"]:
    banned, size = [], adjustments.no_repeat_ngram_size
    if size is not None and adjustments.histories:
        history = jnp.concatenate([token_ids(ids, len(x)) for ids in adjustments.histories])
        banned.append(repeats(history, size.astype(jnp.int32)))
    if adjustments.min_tokens is not None and adjustments.stop_tokens is not None:
        is_early = generated_count(adjustments, len(x)) < real(adjustments.min_tokens)
        banned.append(jnp.where(is_early, token_ids(adjustments.stop_tokens, len(x)), -1))
    if not banned:
        return x
    # A row with a bad option must stay NaN throughout.
    ids = jnp.where(adjustments.are_valid(), jnp.concatenate(banned), -1)
    return x.at[ids].set(-jnp.inf, mode="drop", wrap_negative_indices=False)


def _adjust_row(x: Float[Array, " classes"], adjustments: Adjustments) -> Float[Array, " classes"]:
    if adjustments.bias is not None:
        x += adjustments.bias
    if adjustments.bias_ids is not None and adjustments.bias_values is not None:
        x = put(
            x,
            adjustments.bias_ids,
            take(x, adjustments.bias_ids) + adjustments.bias_values,
            adjustments.bias_ids >= 0,
        )
    # After the biases, so that none revives a forbidden class or gets a gradient from it.
    if adjustments.bitmask is not None:
        x = jnp.where(_allowed(adjustments.bitmask, len(x)), x, -jnp.inf)
    x = jnp.where(adjustments.are_valid(), x, jnp.nan)
    if adjustments.histories and adjustments.penalties:
        x = _penalise(x, adjustments)
    return _ban(x, adjustments)


def adjust(logits: Float[Array, "*batch classes"], adjustments: Adjustments) -> Array:
    """A row with a bad option becomes NaN, which the sampler refuses."""
    x, batch = real(logits), logits.shape[:-1]
    if 0 in x.shape:
        return x

    def for_each_row(name: str, value: Array | None, rank: int) -> Array | None:
        if value is None:
            return None
        if name in ("bias", "bias_values") or name.endswith("penalty"):
            value = value.astype(x.dtype)
        return jnp.broadcast_to(value, (*batch, *(value.shape[-1:] if rank else ())))

    rows = Adjustments(*map(for_each_row, adjustments._fields, adjustments, RANKS))
    return over_batch(_adjust_row, len(batch))(x, rows)


def is_misused(adjustments: Adjustments, classes: int) -> Array:
    misused = ~adjustments.are_valid().all()
    # The host has checked the histories that it has joined.
    generated = adjustments.generated if adjustments.prompt_length is None else None
    for ids in (generated, adjustments.stop_tokens):
        if ids is not None:
            misused |= (token_ids(ids, classes) < -1).any()
    return misused


def generated_count(adjustments: Adjustments, classes: int) -> Int[Array, "*batch"]:
    if adjustments.generated is None:
        return jnp.int32(0)
    is_token = token_ids(adjustments.generated, classes) >= 0
    if adjustments.prompt_length is not None:
        is_token &= lax.iota(jnp.int32, is_token.shape[-1]) >= adjustments.prompt_length
    return is_token.sum(-1, jnp.int32)


def adjust_logits(logits: Array, *rest: Any) -> tuple[Array, ...]:
    """The adjusted logits, and with `check` a status like the sampler's."""
    *arrays, check = rest
    adjustments = Adjustments(*arrays)
    status = jnp.array([-1, 0, is_misused(adjustments, logits.shape[-1]), 0], jnp.int32)
    return (adjust(logits, adjustments), status)[: 1 + check]
