"""The kernel of `verify_draft`: speculative sampling (Leviathan et al., 2023; Chen et al., 2023).

A draft token `d` is accepted with probability `min(1, p[d] / q[d])`, for the target's `p` and the
draft's `q`. The first one that is not gives way to a draw from `max(p - q, 0)`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from xops._kernels import index_dtype, over_batch, regrouped, take
from xops._sampling.blocks import Cut, Row, block_sums, has_mass, real
from xops._sampling.distribution import may_stop
from xops._sampling.filters import find_cut, keep_all, prepare
from xops._sampling.penalties import as_token_ids
from xops._sampling.random import Seeds, Stream, open_streams
from xops._sampling.ranking import first_maximum
from xops._sampling.rows import Options, Steps, each_row, in_whole_blocks
from xops._sampling.sample import survey
from xops._sampling.single import BAD, gumbel_max

# Far from the rounds of `categorical`, which may have drawn the drafts with the same seed and step.
# Noise that they shared would bias the result.
_FIRST_ROUND = 1 << 29


class _Target(NamedTuple):
    """What turns one position's logits into probabilities."""

    max: Array
    inverse_temperature: Array
    cut: Cut
    total: Array
    only: Array
    """The one class of a greedy row, or -1."""
    valid: Array

    def probability(self, values: Array, classes: Array) -> Array:
        weights = Row(values, self.max, self.inverse_temperature).weigh(values, classes, self.cut)
        return jnp.where(self.only < 0, weights / self.total, classes == self.only)


def _target(x: Float[Array, " classes"], options: Options, steps: Steps) -> _Target:
    prepared = prepare(x, options, probs=False)
    (row, maxima, _, greedy, valid), cut = prepared, find_cut(prepared, steps)
    total, only = row.masses(cut).sum(), jnp.where(greedy, first_maximum(row, maxima), -1)
    assert row.inverse_temperature is not None
    valid &= has_mass(total)
    return _Target(row.max, row.inverse_temperature, cut or keep_all(row), total, only, valid)


def _draft_total(weights: Float[Array, " classes"]) -> Array:
    """Not finite, or 0, for a bad row."""
    return block_sums(weights, lambda w, ids: jnp.where(w < 0, jnp.inf, w), 0).sum()


def _verify(
    x: Float[Array, "positions classes"],
    drafts: Int[Array, " positions"],
    q: Float[Array, "drafts classes"] | None,
    targets: _Target,
    stream: Stream,
) -> tuple[Array, Array, Array]:
    """One request's tokens, their count, and its bad positions. `drafts` ends in -1."""
    positions, classes = (lax.iota(jnp.int32, size) for size in x.shape)
    length = lax.argmax(drafts < 0, 0, jnp.int32)
    is_draft, is_bad = positions < length, ~targets.valid

    p_of_draft = targets.probability(real(jax.vmap(take)(x, drafts)), drafts)
    p_of_draft = jnp.where(drafts < x.shape[1], p_of_draft, 0)
    q_of_draft = jnp.ones_like(p_of_draft)
    if q is not None:
        totals = jnp.append(jax.vmap(_draft_total)(q), 1)
        weights = jnp.append(real(jax.vmap(take)(q, drafts[:-1])), 1)
        # A draft of no weight cannot have been drawn from `q`, and would always be accepted.
        is_bad |= is_draft & ~((totals < jnp.inf) & (weights > 0) & (drafts < q.shape[1]))
        q_of_draft, q = weights / totals, q[:, : x.shape[1]]
    chance = stream.uniform(2 * _FIRST_ROUND - 1, positions)
    last = lax.argmin(is_draft & ~is_bad & (chance * q_of_draft < p_of_draft), 0, jnp.int32)
    # What lies after the first rejection is never read.
    bad = is_bad & (positions == last)

    p = jax.tree.map(lambda a: take(a, last), targets).probability(real(take(x, last)), classes)
    drafted = (
        classes == take(drafts, last) if q is None else real(take(q, last)) / take(totals, last)
    )
    residual = jnp.where(last < length, jnp.maximum(p - drafted.astype(p.dtype), 0), p)
    # Where p and q differ by rounding alone, nothing may be left.
    weights = jnp.where(block_sums(residual, lambda w, ids: w, 0).sum() > 0, residual, p)
    row = Row(weights, jnp.ones((), p.dtype), None)
    drawn = gumbel_max(row, row.masses(), None, stream, jnp.array(False), _FIRST_ROUND)

    count = jnp.where(bad.any(), 0, last + 1)
    return jnp.where(positions < count, jnp.where(positions < last, drafts, drawn), -1), count, bad


def verify_draft(logits: Array, drafts: Array, q: Array | None, *rest: Any) -> tuple[Array, ...]:
    """The tokens, their counts, and with `check` a status. A bad request gives no token."""
    *arrays, form, steps, check = rest
    logits, q, (options, seeds) = lax.stop_gradient((logits, q, regrouped(arrays, Options, Seeds)))
    batch, positions = logits.shape[:-2], logits.shape[-2]
    drafts = jnp.broadcast_to(as_token_ids(drafts)[0], (*batch, positions - 1))
    if 0 in logits.shape:
        tokens, counts = jnp.full(logits.shape[:-1], -1), jnp.zeros(batch, int)
        bad = tokens < 0
    else:
        x = in_whole_blocks(logits)
        options = jax.tree.map(lambda option: option[..., None], options)
        steps = steps.for_data(x)
        stopping = may_stop(options, steps)
        targets = each_row(lambda x, o: _target(x, o, steps), x, options, may_stop=stopping)
        if q is not None:
            q = jnp.pad(q, [(0, 0)] * (q.ndim - 1) + [(0, max(x.shape[-1] - q.shape[-1], 0))])
        ended = jnp.pad(drafts, [(0, 0)] * len(batch) + [(0, 1)], constant_values=-1)

        streams = open_streams(seeds, form, batch)
        streams = jax.tree.map(lambda words: jnp.broadcast_to(words, batch), streams)
        tokens, counts, bad = over_batch(_verify, len(batch))(x, ended, q, targets, streams)
    results = tokens.astype(index_dtype()), counts.astype(index_dtype())
    if not check:
        return results
    return *results, survey(logits[..., 0, :], jnp.where(bad, BAD, 0), False)
