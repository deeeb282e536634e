"""The kernels of `next_token`: adjust, draw, and report on the token and its likeliest rivals.

An eager call runs the three as programs of their own, so that what changes one, such as a longer
history, does not compile the others.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from xops._kernels import index_dtype, regrouped, take
from xops._sampling import penalties, sample
from xops._sampling.blocks import Row, block_maxima, block_sums, real
from xops._sampling.distribution import including, may_stop
from xops._sampling.filters import count_classes, final_cut, prepare
from xops._sampling.penalties import Adjustments
from xops._sampling.random import Seeds
from xops._sampling.ranking import likeliest
from xops._sampling.rows import Options, Steps, each_row, in_whole_blocks
from xops._sampling.single import BAD


class Filters(NamedTuple):
    """`Options` but for the temperature, which has a gradient and so comes earlier in a call."""

    top_k: Array | None
    top_p: Array | None
    min_p: Array | None


class Reporting(NamedTuple):
    logprobs: str | None
    count: int  # type: ignore[assignment]
    steps: Steps | None
    """For "processed", how to find the classes that the filters keep."""


class _Report(NamedTuple):
    token: Int[Array, ""]
    logprob: Float[Array, ""]
    rank: Int[Array, ""]
    top_tokens: Int[Array, " count"]
    top_logprobs: Float[Array, " count"]


def adjust(logits: Array, *arrays: Any) -> tuple[Array, Array, Array]:
    """The adjusted logits, each row's number of generated tokens, and whether a value is bad."""
    adjustments, classes = Adjustments(*arrays), logits.shape[-1]
    counts = jnp.broadcast_to(penalties.generated_count(adjustments, classes), logits.shape[:-1])
    return penalties.adjust(logits, adjustments), counts, penalties.is_misused(adjustments, classes)


def _report_row(x: Array, token: Array, temperature: Array | None, count: int) -> _Report:
    """Under the softmax of `x / temperature`, or of `x` if that is None."""
    fixed = lax.stop_gradient(x)
    maxima = block_maxima(fixed)
    # A mask may have hidden NaN or +inf from the draw, but not from the raw logits.
    is_finite = jnp.isfinite(maxima.max())
    row, good = (
        Row(fixed, jnp.where(is_finite, maxima.max(), 0), jnp.ones(())),
        is_finite & (token >= 0),
    )

    def scaled(values: Array) -> Array:
        gaps = real(values) - row.max
        if temperature is None:
            return gaps
        # -inf must not meet the temperature: its gradient would be NaN.
        finite = jnp.where(gaps > -jnp.inf, gaps, 0)
        return jnp.where(gaps > -jnp.inf, finite / temperature, -jnp.inf)

    total = block_sums(x, lambda values, ids: jnp.exp(scaled(values))).sum()
    top_tokens = likeliest(row, maxima, count) if count else jnp.zeros(0, jnp.int32)
    logprobs = scaled(take(x, jnp.append(top_tokens, token))) - jnp.log(jnp.where(good, total, 1))
    logprobs, value = jnp.where(good, logprobs, jnp.nan), row.at(token)
    rank = 1 + count_classes(fixed, lambda values: values > value).sum(dtype=jnp.int32)
    rank, top_tokens = jnp.where(good, rank, -1), jnp.where(good, top_tokens, -1)
    return _Report(jnp.where(is_finite, token, BAD), logprobs[-1], rank, top_tokens, logprobs[:-1])


def _report(x: Array, options: Options, token: Array, how: Reporting) -> _Report:
    if 0 in x.shape:
        nan = jnp.full(token.shape, jnp.nan, jax.eval_shape(real, x).dtype)
        return _Report(
            token, nan, token, *(jnp.repeat(a[..., None], how.count, -1) for a in (token, nan))
        )
    x, steps = in_whole_blocks(x), how.steps and how.steps.for_data(x)

    def one(x: Array, options: Options, token: Array) -> _Report:
        if steps is None:
            return _report_row(x, token, None, how.count)
        prepared = prepare(x, options, probs=False)
        cut = including(final_cut(prepared, steps), prepared.row, token)
        kept = cut.keeps(real(x), lax.iota(jnp.int32, len(x))) & (token >= 0)
        assert options.temperature is not None
        temperature = jnp.where(prepared.greedy | (token < 0), 1, options.temperature)
        found = _report_row(jnp.where(kept, real(x), -jnp.inf), token, temperature, how.count)
        return found._replace(token=token)

    tokens = token.astype(jnp.int32)
    return each_row(one, x, options, tokens, may_stop=steps and may_stop(options, steps))


def _shortened(found: _Report, counts: Array) -> _Report:
    wanted = lax.iota(jnp.int32, found.top_tokens.shape[-1]) < counts[..., None]
    return found._replace(
        top_tokens=jnp.where(wanted, found.top_tokens, -1),
        top_logprobs=jnp.where(wanted, found.top_logprobs, -jnp.inf),
    )


def report(logits: Array, adjusted: Array | None, token: Array, *rest: Any) -> tuple[Array, ...]:
    """The tokens; unless `logprobs` is None, four more results; and with `check`, a status."""
    misused, top_counts, *options, how, check = rest
    results: tuple[Array, ...] = (token,)
    if how.logprobs is not None:
        x = logits if how.logprobs == "raw" or adjusted is None else adjusted
        found = _report(x, Options(*options), token, how)
        results = found if top_counts is None else _shortened(found, top_counts)
    results = tuple(r.astype(index_dtype()) if r.dtype.kind == "i" else r for r in results)
    if not check:
        return results
    return *results, sample.survey(logits, results[0], False, False if misused is None else misused)


def next_token(logits: Array, temperature: Array, *rest: Any) -> tuple[Array, ...]:
    """All three stages, for a trace."""
    *arrays, top_counts, form, steps, how, check = rest
    adjustments, filters, seeds = regrouped(arrays, Adjustments, Filters, Seeds)
    options, x, misused = Options(temperature, *filters), logits, None
    if adjustments.are_given:
        x, counts, misused = adjust(logits, *adjustments)
        seeds = seeds._replace(step=counts) if seeds.step is None else seeds
    token = sample.draw(x, options, seeds, form, False, steps, sample.Draws())
    return report(logits, x, token, misused, top_counts, *options, how, check)
