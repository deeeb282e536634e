"""`next_token` and its plan."""

import functools
from typing import Any, NamedTuple

import numpy as np

from interop._extend import (
    Array,
    Call,
    Output,
    Planned,
    Route,
    Spec,
    Tensor,
    apply,
    entry_point,
    fetch,
)
from xops import _checks
from xops._buckets import OCTAVES, bucket, pack
from xops._kernels import regrouped
from xops._results import NextToken
from xops._sampling import adjust, checks, decode_checks, penalties, sample, seeds, step
from xops._sampling.buckets import Batch, is_bucketed
from xops._sampling.ops import planned, retrying, row_op
from xops._sampling.penalties import PENALTIES, Adjustments
from xops._sampling.random import Seeds
from xops._sampling.rows import Options
from xops._sampling.sample import Draws, Status


class StepArgs(NamedTuple):
    logits: Array
    prompt: Any
    generated: Any
    repetition_penalty: Any
    frequency_penalty: Any
    presence_penalty: Any
    bias: Any
    bias_ids: Any
    bias_values: Any
    bitmask: Any
    check: bool
    seed: Any
    key: Any
    step: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    top_logprobs: Any
    logprobs: str | None
    no_repeat_ngram_size: Any = None
    min_tokens: Any = None
    stop_tokens: Any = None
    first_row: Any = None


@entry_point
def next_token(
    logits: Tensor,
    *,
    prompt: Any = None,
    generated: Any = None,
    repetition_penalty: Any = None,
    frequency_penalty: Any = None,
    presence_penalty: Any = None,
    bias: Any = None,
    bitmask: Any = None,
    no_repeat_ngram_size: Any = None,
    min_tokens: Any = None,
    stop_tokens: Any = None,
    seed: Any = None,
    key: Any = None,
    step: Any = None,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    top_logprobs: Any = 0,
    logprobs: str | None = "raw",
    check: bool = True,
) -> NextToken:
    """One decoding step: the draw of `categorical(logits=adjust_logits(...))`, and a report on it.

    >>> found = xops.next_token([3.0, 2.0, 0.0], bias={0: -9}, temperature=0, top_logprobs=2)
    >>> int(found.token), int(found.rank), found.top_tokens
    (1, 2, array([0, 1]))

    The other options are those of `adjust_logits` and `categorical`.

    Args:
        step: By default the number of tokens in each row's `generated`, so that a seeded loop
            draws with new noise at each step.
        top_logprobs: How many of the likeliest tokens to report: a number, or one for each row.
            The result is as wide as the largest, padded with -1 and -inf.
        logprobs: "raw" reports on the logits as given, and "processed" on the distribution that
            was drawn from. None leaves all but `token` None.
        check: If False, or if traced, a bad row gives -1 and NaN, and not a `ValueError`.
    """
    amounts = (repetition_penalty, frequency_penalty, presence_penalty)
    adjusting = (prompt, generated, *amounts, *decode_checks.split_bias(bias), bitmask, check)
    drawing = (*seeds.seed_and_key(logits, seed, key), step, temperature, top_k, top_p, min_p)
    bans = (no_repeat_ngram_size, min_tokens, decode_checks.as_lists(stop_tokens))
    args = StepArgs(logits, *adjusting, *drawing, top_logprobs, logprobs, *bans)
    return NextToken(*apply(STEP, args))


def _read_top_logprobs(args: StepArgs, x: Array) -> tuple[int, np.ndarray | None]:
    """The largest count, and each row's own if they have one."""
    if not _checks.rank_of(args.top_logprobs) or x.ndim == 1:
        width, counts = _checks.count("top_logprobs", args.top_logprobs), None
    else:
        counts = checks.read_option("top_logprobs", fetch(args.top_logprobs), x, True)
        width = int(counts.max(initial=0)) if type(counts) is np.ndarray else None
    if type(width) is not int:
        raise TypeError("top_logprobs is a value of a graph; expected Python integers.")
    if type(x.shape[-1]) is int and width > x.shape[-1]:
        raise ValueError(f"top_logprobs is {width}; expected at most the {x.shape[-1]} classes.")
    if width and args.logprobs is None:
        raise ValueError(f"top_logprobs is {width}, but logprobs is None. Pass logprobs='raw'.")
    return width, counts if width else None


def _results(args: StepArgs, x: Array, width: int) -> list[tuple[tuple[int, ...], Any]]:
    """For one row."""
    if args.logprobs is None:
        return [((), _checks.INT64)]
    _checks.choice("logprobs", args.logprobs, ("raw", "processed"))
    ids, floats = _checks.INT64, _checks.at_least_float32(x.dtype)
    return [((), ids), ((), floats), ((), ids), ((width,), ids), ((width,), floats)]


def _verify(x: Array, adjustments: Adjustments, options: Options, status: Status) -> None:
    adjust.verify(adjustments, x.shape[-1], status)
    bad_row = status.bad_row
    if bad_row >= 0 and adjustments.are_given:
        checks.refuse_bad_options(options)
        index, where = checks.row_name("logits", x.shape[:-1], bad_row)
        if np.isfinite(fetch(x)[index].astype(np.float64).max(initial=-np.inf)):
            raise adjust.emptied(where)
    checks.verify(x, options, False, None, status)


def _read(args: StepArgs) -> tuple[StepArgs, Array]:
    x = checks.read_data(args.logits, probs=False)
    return checks.without_empty_lists(args, x.shape[:-1]), x


def _describe(args: StepArgs, route: Route) -> Batch:
    (args, x), check = _read(args), bool(args.check)
    width, counts = _read_top_logprobs(args, x)
    results, adjustments = _results(args, x, width), decode_checks.read_adjustments(args, x)
    options = checks.read_options(x, False, args, check)
    arrays, form, ranks = seeds.read_seeds(args, x.shape[:-1], route)
    filtering = checks.steps_for(options, x, route) if args.logprobs == "processed" else None
    reporting = step.Reporting(args.logprobs, width, filtering)
    verify = functools.partial(_verify, x, adjustments, options)
    call = Call(
        step.next_token,
        (x, options.temperature, *adjustments, *options[1:], *arrays, counts),
        (form, checks.steps_for(options, x, route, may_retry=check), reporting, check),
        check=retrying(verify, _describe, args) if check else None,
        output_sharding=(*range(x.ndim - 1), None),
    )
    ranks = (1, 0, *penalties.RANKS, 0, 0, 0, *ranks, 0)
    lengths = adjust.id_buckets(adjustments, x, 2)
    batch = Batch(call, x, x.shape[:-1], ranks, results, lengths, in_stages=_in_stages)
    if counts is not None and route is not Route.TRACE and is_bucketed(batch):
        # The largest of the requests' counts changes from step to step, so it has buckets too.
        room = min(bucket(width, OCTAVES, 8), x.shape[-1])
        batch.call = call._replace(static=(*call.static[:2], reporting._replace(count=room), check))
        batch.ragged_results = {3: room, 4: room}
    batch.is_copied = adjustments.are_given
    batch.is_slow_to_compile = options.has_cut
    return batch


def _in_stages(call: Call, rows: int) -> Call:
    (logits, temperature, *rest), (form, steps, reporting, check) = call.arrays, call.static
    adjustments, filters, keys = regrouped(rest, Adjustments, step.Filters, Seeds)
    options, x, adjusted, misused = (temperature, *filters), logits, None, None
    if adjustments.are_given:
        first = pack(Call(step.adjust, (logits, *adjust.padded_apart(adjustments))))
        dtype = _checks.at_least_float32(logits.array.dtype)
        x = adjusted = Output(logits.padded_shape, dtype, first, 0)
        if keys.step is None:
            keys = keys._replace(step=Output((rows,), np.dtype(np.int32), first, 1))
        misused = Output((), np.dtype(bool), first, 2) if check else None
    draw = Call(sample.categorical, (x, *options, *keys), (form, False, steps, Draws(), False))
    if reporting.logprobs is None and not check:
        return draw._replace(results=call.results)
    if reporting.logprobs != "processed":
        adjusted, options = None, (None,) * len(options)
    token = Output((rows,), _checks.INT64, pack(draw), 0)
    arrays = (logits, adjusted, token, misused, rest[-1], *options)
    return call._replace(kernel=step.report, arrays=arrays, static=(reporting, check))


def _plan(args: StepArgs, route: Route) -> Planned:
    batch = _describe(args, route)
    if route is Route.TRACE and args.check and (args.logprobs == "raw" or not adjust.masks(args)):
        checks.refuse_before_tracing(batch.data, False, None)
    return planned(batch, route)


def _specs(args: StepArgs) -> list[Spec]:
    args, x = _read(args)
    results = _results(args, x, _read_top_logprobs(args, x)[0])
    return [Spec((*x.shape[:-1], *row), dtype) for row, dtype in results]


def _assert_stepped(args: StepArgs, results: Any) -> tuple[Any, str] | None:
    adjusted = adjust.assert_adjusted(args, results)
    complaint = "A row has NaN, +inf, no class left, a bad option or a token id out of range."
    return adjusted and (adjusted[0] & (results[0] >= 0).all(), complaint)


STEP = row_op(
    "next_token",
    StepArgs,
    _describe,
    _specs,
    plan=_plan,
    wrt=("logits", "temperature", "bias", *PENALTIES),
    indices=(0, 2, 3),
    runtime_assert=_assert_stepped,
)
