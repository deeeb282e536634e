"""The kernel of `logprobs`. Its derivative is written out, so that it is one pass over the row."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._kernels import exactly, take
from xops._sampling.blocks import Cut, block_sums, real
from xops._sampling.distribution import may_stop
from xops._sampling.filters import final_cut, invert_temperature, prepare
from xops._sampling.penalties import token_ids
from xops._sampling.rows import Options, choose, each_row, in_whole_blocks
from xops._sampling.sample import survey
from xops._sampling.single import BAD

# Up to this many tokens a row, their gradient is found by comparing ids. Above, it is a scatter.
_FEW_TOKENS = 32


def _gaps(values: Array, ids: Array, row_max: Array, cut: Cut) -> tuple[Array, Array]:
    """Which classes are kept, and how far they lie below the maximum. Others get 0, not -inf."""
    kept = cut.keeps(values, ids) & (values > -jnp.inf)
    return kept, jnp.where(kept, jnp.maximum(values - row_max, jnp.finfo(values.dtype).min), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _score(with_entropy: bool, x: Array, scale: Array, fixed: Any) -> tuple[Array, Array, Array]:
    """Under the softmax of `x * scale`: the log-probabilities, the entropy, and the log-sum-exp."""
    tokens, row_max, cut = fixed

    def weigh(values: Array, ids: Array) -> Array:
        kept, gaps = _gaps(values, ids, row_max, cut)
        return jnp.where(kept, jnp.exp(gaps * scale), 0)

    def weigh_gaps(values: Array, ids: Array) -> Array:
        """Any term that it shared with `weigh`, XLA would store for the whole row."""
        zero = 0 * log_total
        _, gaps = _gaps(
            values, ids, row_max + zero, Cut(cut.value + zero, cut.id + zero.astype(jnp.int32))
        )
        return jnp.exp(gaps * scale - log_total) * gaps

    # The maximum has weight 1. A bad row has no class at all.
    entropy = log_total = jnp.log(jnp.maximum(block_sums(x, weigh).sum(), 1))
    if with_entropy:
        entropy -= block_sums(x, weigh_gaps).sum() * scale
    kept, gaps = _gaps(real(exactly(take, (x,), tokens)), tokens, row_max, cut)
    return jnp.where(kept, gaps * scale - log_total, -jnp.inf), entropy, log_total


@_score.defjvp
def _score_tangents(with_entropy: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x, scale, (tokens, row_max, cut)), ids = primals, lax.iota(jnp.int32, len(primals[0]))
    logprobs, entropy, log_total = results = _score(with_entropy, *primals)
    kept, gaps = _gaps(real(x), ids, row_max, cut)
    logs = jnp.maximum(gaps * scale - log_total, jnp.finfo(gaps.dtype).min)
    p = jnp.where(kept, jnp.exp(logs), 0)
    change = real(tangents[0]) * scale + gaps * tangents[1]
    if len(tokens) <= _FEW_TOKENS:
        own = jnp.stack([jnp.where(ids == token, change, 0).sum() for token in tokens])
    else:
        own = take(change, tokens)
    of_total = (p * change).sum()
    of_entropy = -(p * (logs + entropy) * change).sum() if with_entropy else of_total
    return results, (jnp.where(logprobs > -jnp.inf, own - of_total, 0), of_entropy, of_total)


def logprobs(x: Array, *rest: Any) -> tuple[Array, ...]:
    """The log-probabilities; perhaps the entropy; and with `check` a status. A bad row has NaN."""
    *arrays, tokens, steps, with_entropy, check = rest
    options, steps, batch = Options(*arrays), steps.for_data(x), x.shape[:-1]
    dtype, ids = jax.eval_shape(real, x).dtype, token_ids(tokens, x.shape[-1])

    def one(x: Array, options: Options, ids: Array) -> tuple[Array, Array]:
        prepared = prepare(x, options, probs=False)
        valid, nothing = prepared.valid, Cut(jnp.array(jnp.inf, dtype), jnp.int32(-1))
        fixed = choose(valid, (prepared.row.max, final_cut(prepared, steps)), (0, nothing))
        scale = invert_temperature(jnp.where(valid & ~prepared.greedy, options.temperature, 1))  # type: ignore[arg-type]
        tokens = ids.reshape(-1) if ids.size else jnp.array([-1], jnp.int32)
        found, entropy, _ = _score(with_entropy, x, scale, (tokens, *fixed))
        found = jnp.where(valid & (ids >= 0), found[: ids.size].reshape(ids.shape), jnp.nan)
        return jnp.where(ids == -1, 0, found), jnp.where(valid, entropy, jnp.nan)

    if 0 in x.shape:
        results = jnp.where(ids == -1, 0, jnp.nan).astype(dtype), jnp.full(batch, jnp.nan, dtype)
    else:
        results = each_row(one, in_whole_blocks(x), options, ids, may_stop=may_stop(options, steps))
    if not check:
        return results[: 1 + with_entropy]
    is_bad = jnp.isnan(results[0]).any(range(len(batch), ids.ndim))
    is_bad |= with_entropy & jnp.isnan(results[1])
    return *results[: 1 + with_entropy], survey(x, jnp.where(is_bad, BAD, 0), probs=True)
