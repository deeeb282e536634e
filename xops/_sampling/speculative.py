"""The kernel of `verify_draft`: speculative sampling (Leviathan et al., 2023; Chen et al., 2023).

A draft token `d` is accepted with probability `min(1, p[d] / q[d])`, for the target's `p` and the
draft's `q`. The first one that is not gives way to a draw from `max(p - q, 0)`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from xops._kernels import index_dtype, over_batch, regrouped, take
from xops._sampling.batching import Control, Input, Options, each_row, in_whole_blocks, on_platform
from xops._sampling.blocks import Row, has_mass, real
from xops._sampling.filters import first_maximum, threshold_of
from xops._sampling.penalties import token_ids
from xops._sampling.random import Seeds, Stream, open_streams
from xops._sampling.sample import survey
from xops._sampling.single import gumbel_max

# Far from the turns of `categorical`, which may have drawn the drafts with the same seed and step.
# Noise that they shared would bias the result.
_FIRST_TURN = 1 << 29


class _Target(NamedTuple):
    """What turns one position's logits into probabilities."""

    max: Array
    inverse_temperature: Array
    threshold: Array
    total: Array
    only: Array
    """The one class of a greedy row, or -1."""
    valid: Array

    def probability(self, values: Array, classes: Array) -> Array:
        weights = Row(values, self.max, self.inverse_temperature).weigh(values, self.threshold)
        return jnp.where(self.only < 0, weights / self.total, classes == self.only)


def _target(
    x: Float[Array, " classes"], options: Options, given: Input, control: Control
) -> _Target:
    (row, maxima, _, greedy, valid), threshold = threshold_of(x, options, given, control)
    is_filtered = any(option is not None for option in options[1:])
    total = control.row_sum(x, lambda values: row.weigh(values, threshold if is_filtered else None))
    only = jnp.where(greedy, first_maximum(row, maxima), -1)
    assert row.inverse_temperature is not None
    valid &= has_mass(total)
    return _Target(row.max, row.inverse_temperature, threshold, total, only, valid)


def _draft_total(weights: Float[Array, " classes"], control: Control) -> Array:
    """Not finite, or 0, for a bad row."""
    return control.row_sum(weights, lambda w: jnp.where(w < 0, jnp.inf, w), 0)


def _verify(
    x: Float[Array, "positions classes"],
    drafts: Int[Array, " positions"],
    q: Float[Array, "drafts classes"] | None,
    targets: _Target,
    stream: Stream,
    control: Control,
) -> tuple[Array, Array, Array]:
    """One request's tokens, their count, and its bad positions. `drafts` ends in -1."""
    places, classes = (lax.iota(jnp.int32, size) for size in x.shape)
    length = lax.argmax(drafts < 0, 0, jnp.int32)
    is_draft, is_bad = places < length, ~targets.valid

    p_of_draft = targets.probability(real(jax.vmap(take)(x, drafts)), drafts)
    p_of_draft = jnp.where(drafts < x.shape[1], p_of_draft, 0)
    q_of_draft = jnp.ones_like(p_of_draft)
    if q is not None:
        totals = jnp.append(jax.vmap(lambda row: _draft_total(row, control))(q), 1)
        weights = jnp.append(real(jax.vmap(take)(q, drafts[:-1])), 1)
        # A draft of no weight cannot have been drawn from `q`, and would always be accepted.
        is_bad |= is_draft & ~((totals < jnp.inf) & (weights > 0) & (drafts < q.shape[1]))
        q_of_draft, q = weights / totals, q[:, : x.shape[1]]
    chance = stream.uniform(2 * _FIRST_TURN - 1, places)
    last = lax.argmin(is_draft & ~is_bad & (chance * q_of_draft < p_of_draft), 0, jnp.int32)
    # What lies after the first rejection is never read.
    bad = is_bad & (places == last)

    p = jax.tree.map(lambda a: take(a, last), targets).probability(real(take(x, last)), classes)
    drafted = (
        classes == take(drafts, last) if q is None else real(take(q, last)) / take(totals, last)
    )
    residual = jnp.where(last < length, jnp.maximum(p - drafted.astype(p.dtype), 0), p)
    # Where p and q differ by rounding alone, nothing may be left.
    weights = jnp.where(control.row_sum(residual, real, 0) > 0, residual, p)
    row = Row(weights, jnp.ones((), p.dtype), None)
    drawn = gumbel_max(row, row.masses(), None, stream, jnp.array(False), control, _FIRST_TURN)

    count = jnp.where(bad.any(), 0, last + 1)
    return jnp.where(places < count, jnp.where(places < last, drafts, drawn), -1), count, bad


def _draft_ids(drafts: Array) -> Array:
    """As int32, with -1 for padding. An id that is too large for that is past any vocabulary."""
    ids = token_ids(drafts, 2**31 - 1)
    return jnp.where(ids < -1, 2**31 - 1, ids)


def verify_draft(logits: Array, drafts: Array, q: Array | None, *rest: Any) -> tuple[Array, ...]:
    """The tokens, their counts, and with `check` a status. A bad request gives no token."""
    *arrays, form, given, check = rest
    logits, q, (options, seeds) = lax.stop_gradient((logits, q, regrouped(arrays, Options, Seeds)))
    batch, positions = logits.shape[:-2], logits.shape[-2]
    drafts = jnp.broadcast_to(_draft_ids(drafts), (*batch, positions - 1))
    if 0 in logits.shape:
        tokens, counts = jnp.full(logits.shape[:-1], -1), jnp.zeros(batch, int)
        bad = tokens < 0
    else:
        x = in_whole_blocks(logits, -jnp.inf)
        options = jax.tree.map(lambda option: option[..., None], options)
        targets = each_row(lambda x, o, control: _target(x, o, given, control), x, options, given)
        if q is not None:
            q = jnp.pad(q, [(0, 0)] * (q.ndim - 1) + [(0, max(x.shape[-1] - q.shape[-1], 0))])
        ended = jnp.pad(drafts, [(0, 0)] * len(batch) + [(0, 1)], constant_values=-1)

        def over_requests(args: Any, control: Control) -> Any:
            return over_batch(functools.partial(_verify, control=control), len(batch))(*args)

        streams = open_streams(seeds, form, batch)
        streams = jax.tree.map(lambda words: jnp.broadcast_to(words, batch), streams)
        tokens, counts, bad = on_platform(over_requests, (x, ended, q, targets, streams), x, given)
    results = tokens.astype(index_dtype()), counts.astype(index_dtype())
    if not check:
        return results
    return *results, survey(logits[..., 0, :], bad, False)
