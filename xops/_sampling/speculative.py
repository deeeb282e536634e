"""The kernel of `verify_draft`: speculative sampling (Leviathan et al., 2023; Chen et al., 2023).

A draft token `d` is accepted with probability `min(1, p[d] / q[d])`, for the target's `p` and the
draft's `q`. The first one that is not gives way to a draw from `max(p - q, 0)`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from xops._kernels import index_dtype, over_batch, regrouped, take
from xops._sampling import penalties
from xops._sampling.blocks import Cut, Row, block_sums, has_mass, real
from xops._sampling.distribution import may_stop
from xops._sampling.filters import find_cut, keep_all, prepare
from xops._sampling.penalties import Adjustments, as_token_ids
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
    stops: Bool[Array, " positions"] | None,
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
    accepted = is_draft & ~is_bad & (chance * q_of_draft < p_of_draft)
    last = lax.argmin(accepted if stops is None else accepted & ~stops, 0, jnp.int32)
    # What lies after the first rejection or stop token is never read.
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
    return jnp.where(positions < count, jnp.where(accepted, drafts, drawn), -1), count, bad


def _ended(drafts: Array, logits: Array) -> Int[Array, "*batch positions"]:
    """The drafts of every request, with -1 for the last position, which has none."""
    *batch, positions, _ = logits.shape
    drafts = jnp.broadcast_to(as_token_ids(drafts)[0], (*batch, positions - 1))
    return jnp.pad(drafts, [(0, 0)] * len(batch) + [(0, 1)], constant_values=-1)


def adjust(logits: Array, drafts: Array, *arrays: Any) -> tuple[Array, Array, Array, Array]:
    """As `step.adjust`, with each position's earlier drafts as generated; and which drafts stop."""
    request, drafts, classes = Adjustments(*arrays), _ended(drafts, logits), logits.shape[-1]

    def for_positions(value: Array | None, rank: int) -> Array | None:
        is_by_request = value is not None and rank < value.ndim < drafts.ndim + rank
        return jnp.expand_dims(value, -1 - rank) if is_by_request else value  # type: ignore[arg-type]

    each = Adjustments(*map(for_positions, request, penalties.RANKS))
    history = jnp.where(jnp.tri(drafts.shape[-1], k=-1, dtype=bool), drafts[..., None, :], -1)
    if each.generated is not None:
        (before,) = as_token_ids(each.generated)
        before = jnp.broadcast_to(before, (*drafts.shape, before.shape[-1]))
        history = jnp.concatenate([before, history], -1)
    # The drafts are no history for a penalty that lacks one.
    x = jnp.where(each.are_valid()[..., None], real(logits), jnp.nan)
    stops = jnp.zeros_like(drafts, bool)
    if each.stop_tokens is not None:
        stops = (drafts[..., None] == as_token_ids(each.stop_tokens)[0]).any(-1)
    counts = jnp.broadcast_to(penalties.generated_count(request, classes), drafts.shape[:-1])
    adjusted = penalties.adjust(x, each._replace(generated=history))
    return adjusted, counts, penalties.is_misused(request, classes), stops


def accept(logits: Array, adjusted: Array | None, drafts: Array, *rest: Any) -> tuple[Array, ...]:
    """The tokens, their counts, and with `check` a status. A bad request gives no token."""
    q, misused, stops, *arrays, form, steps, check = rest
    x, batch = logits if adjusted is None else adjusted, logits.shape[:-2]
    x, q, (options, seeds) = lax.stop_gradient((x, q, regrouped(arrays, Options, Seeds)))
    if 0 in x.shape:
        tokens, counts = jnp.full(x.shape[:-1], -1), jnp.zeros(batch, int)
        bad = tokens < 0
    else:
        x = in_whole_blocks(x)
        options = jax.tree.map(lambda option: option[..., None], options)
        steps = steps.for_data(x)
        stopping = may_stop(options, steps)
        targets = each_row(lambda x, o: _target(x, o, steps), x, options, may_stop=stopping)
        if q is not None:
            q = jnp.pad(q, [(0, 0)] * (q.ndim - 1) + [(0, max(x.shape[-1] - q.shape[-1], 0))])
        streams = open_streams(seeds, form, batch)
        streams = jax.tree.map(lambda words: jnp.broadcast_to(words, batch), streams)
        each_request = over_batch(_verify, len(batch))
        tokens, counts, bad = each_request(x, _ended(drafts, x), q, stops, targets, streams)
    results = tokens.astype(index_dtype()), counts.astype(index_dtype())
    if not check:
        return results
    drawn = jnp.where(bad, BAD, 0)
    return *results, survey(logits[..., 0, :], drawn, False, False if misused is None else misused)


def verify_draft(logits: Array, drafts: Array, q: Array | None, *rest: Any) -> tuple[Array, ...]:
    """Both stages, for a trace."""
    adjustments, options, seeds = regrouped(rest[:-3], Adjustments, Options, Seeds)
    adjusted = misused = stops = None
    if adjustments.are_given:
        adjusted, counts, misused, stops = adjust(logits, drafts, *adjustments)
        seeds = seeds._replace(step=counts) if seeds.step is None else seeds
    return accept(logits, adjusted, drafts, q, misused, stops, *options, *seeds, *rest[-3:])
