"""The kernel of `next_token`: adjust, draw, and report on the token and its likeliest rivals."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from xops._kernels import index_dtype, regrouped, take
from xops._sampling import penalties
from xops._sampling.batching import Control, Input, Options, each_row
from xops._sampling.blocks import (
    Row,
    at_least,
    block_classes,
    block_maxima,
    just_above,
    largest,
    real,
)
from xops._sampling.filters import dropped_classes, threshold_of
from xops._sampling.penalties import Adjustments
from xops._sampling.random import Seeds, Stream, open_streams
from xops._sampling.sample import survey
from xops._sampling.single import draw_one


class _Filters(NamedTuple):
    """`Options` but for the temperature, which has a gradient and so comes earlier in a call."""

    top_k: Array | None
    top_p: Array | None
    min_p: Array | None


class Report(NamedTuple):
    logprob: Float[Array, ""]
    rank: Int[Array, ""]
    top_tokens: Int[Array, " count"]
    top_logprobs: Float[Array, " count"]


def _top_tokens(row: Row, maxima: Array, count: int, control: Control) -> Int[Array, " count"]:
    """They lie in the blocks with the best maxima. Among ties, top_k takes the first."""

    def best_of(values: Array, count: int) -> Array:
        # top_k would put 0.0 before -0.0.
        values = jnp.where(values == 0, 0, values)
        if control.on_mesh:
            # XLA shards a sort by its batch, but gathers every row for top_k.
            return lax.sort((-values, lax.iota(jnp.int32, len(values))), num_keys=2)[1][:count]
        return largest(values, count)[1]

    if not count:
        return jnp.zeros(0, jnp.int32)
    blocks = lax.iota(jnp.int32, len(maxima))
    if count < len(maxima):
        blocks = jnp.sort(best_of(maxima, count))
    classes = block_classes(blocks, row.classes).ravel()
    return take(classes, best_of(row.at(classes), count))


def _report(x: Array, token: Array, temperature: Any, count: int, control: Control) -> Report:
    """Under the softmax of `x / temperature`, or of `x` if that is None."""
    good, fixed = token >= 0, lax.stop_gradient(x)
    maxima = block_maxima(fixed)
    row = Row(fixed, jnp.where(jnp.isfinite(maxima.max()), maxima.max(), 0), jnp.ones(()))

    def scaled(values: Array) -> Array:
        gaps = real(values) - row.max
        if temperature is None:
            return gaps
        # -inf must not meet the temperature: its gradient would be NaN.
        finite = jnp.where(gaps > -jnp.inf, gaps, 0)
        return jnp.where(gaps > -jnp.inf, finite / temperature, -jnp.inf)

    total = control.row_sum(x, lambda values: jnp.exp(scaled(values)))
    # A mask may have hidden NaN or +inf from the draw, but not from the raw logits.
    good &= jnp.isfinite(total)
    top_tokens = _top_tokens(row, maxima, count, control)
    logprobs = scaled(take(x, jnp.append(top_tokens, token))) - jnp.log(jnp.where(good, total, 1))
    logprobs = jnp.where(good, logprobs, jnp.nan)
    above = just_above(row.at(token))
    likelier = control.sums(fixed, lambda values: at_least(values, above)).astype(jnp.int32)
    rank = jnp.where(good, 1 + likelier.sum(dtype=jnp.int32), -1)
    return Report(logprobs[-1], rank, jnp.where(good, top_tokens, -1), logprobs[:-1])


def _report_processed(
    x: Array, token: Array, options: Options, given: Input, count: int, control: Control
) -> Report:
    prepared, threshold = threshold_of(x, options, given, control)
    # Rounding at the very edge of top-p must not disown the class that was drawn.
    dropped = dropped_classes(prepared, jnp.minimum(threshold, prepared.row.at(token)))
    assert options.temperature is not None
    temperature = jnp.where(prepared.greedy | (token < 0), 1, options.temperature)
    kept = jnp.where(dropped | (token < 0), -jnp.inf, real(x))
    return _report(kept, token, temperature, count, control)


def next_token(logits: Array, temperature: Array, *rest: Any) -> tuple[Array, ...]:
    """The tokens; unless `logprobs` is None, a `Report`; and with `check`, a status."""
    *arrays, form, given, logprobs, count, check = rest
    adjustments, filters, seeds = regrouped(arrays, Adjustments, _Filters, Seeds)
    options = Options(temperature, *filters)
    batch, classes = logits.shape[:-1], logits.shape[-1]
    is_adjusted = any(value is not None for value in adjustments)
    x = penalties.adjust(logits, adjustments) if is_adjusted else logits

    def draw(x: Array, options: Options, stream: Stream, control: Control) -> Any:
        token = draw_one(*lax.stop_gradient((x, options)), stream, given, control)
        if logprobs == "processed":
            return token, *_report_processed(x, token, options, given, count, control)
        return (token,)

    def report_raw(x: Array, _: Options, token: Array, control: Control) -> Report:
        return _report(x, token, None, count, control)

    if 0 in logits.shape:
        token, nan = jnp.full(batch, -1), jnp.full(batch, jnp.nan, jax.eval_shape(real, x).dtype)
        tops = [jnp.repeat(a[..., None], count, -1) for a in (token, nan)]
        results = (token, nan, token, *tops)[: 5 if logprobs else 1]
    else:
        if seeds.step is None:
            seeds = seeds._replace(step=penalties.generated_count(adjustments, classes))
        streams = open_streams(seeds, form, batch)
        results = each_row(draw, x, options, given, streams)
        if logprobs == "raw":
            report = each_row(report_raw, logits, Options(*[None] * 4), given, results[0])
            results = (jnp.where(report.rank < 0, -1, results[0]), *report)
    results = tuple(r.astype(index_dtype()) if r.dtype.kind == "i" else r for r in results)
    if not check:
        return results
    return *results, survey(
        logits, results[0] < 0, False, penalties.is_misused(adjustments, classes)
    )
