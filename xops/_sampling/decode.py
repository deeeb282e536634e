"""`adjust_logits` and `next_token`, and their plans."""

import functools
from typing import Any, NamedTuple

import numpy as np

from interop._extend import (
    Array,
    Buffer,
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
from xops._buckets import Padded, pack
from xops._kernels import regrouped
from xops._results import NextToken
from xops._sampling import checks, decode_checks, penalties, sample, seeds, step
from xops._sampling.api import logits_spec
from xops._sampling.buckets import Batch
from xops._sampling.ops import planned, retrying, row_op
from xops._sampling.penalties import Adjustments
from xops._sampling.random import Seeds
from xops._sampling.rows import Options
from xops._sampling.sample import Draws, Status

_ADJUSTING = ("bias", "repetition_penalty", "frequency_penalty", "presence_penalty")


class AdjustArgs(NamedTuple):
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
    first_row: Any = None


@entry_point
def adjust_logits(
    logits: Tensor,
    *,
    prompt: Any = None,
    generated: Any = None,
    repetition_penalty: Any = None,
    frequency_penalty: Any = None,
    presence_penalty: Any = None,
    bias: Any = None,
    bitmask: Any = None,
    check: bool = True,
) -> Tensor:
    """The logits after a grammar's mask, a bias and penalties, in that order.

    >>> xops.adjust_logits([4.0, 4.0, 4.0], generated=[0, 0], frequency_penalty=0.5, bias={"2": 1})
    array([3., 4., 5.])

    Each penalty is a number or one for each row, and needs `prompt` or `generated`.

    Args:
        logits: Classes on the last axis.
        prompt: Token ids `(*batch, n)`, or ragged lists or tensors. A negative id is padding, and
            so is one past the vocabulary, as an image's placeholder is.
        generated: The same, for the tokens drawn so far, none of which may be past it.
        repetition_penalty: Divides a positive logit and multiplies any other, once for each
            distinct token of `prompt` and `generated`.
        frequency_penalty: Is subtracted once for each time that a token is in `generated`.
        presence_penalty: Is subtracted once if a token is in `generated`.
        bias: An array that broadcasts to the logits, a dict from token id to value, or a list of
            one dict or None for each row.
        bitmask: int32 `(*batch, ceil(V / 32))`, as xgrammar makes it. Class `i` is allowed if bit
            `i % 32` of word `i // 32` is set. In a list of masks, None allows every class.
        check: If False, or if traced, an id outside the vocabulary is ignored, and a bad penalty
            makes its row NaN.
    """
    amounts = (repetition_penalty, frequency_penalty, presence_penalty)
    biases = decode_checks.split_bias(bias)
    args = AdjustArgs(logits, prompt, generated, *amounts, *biases, bitmask, check)
    return apply(ADJUST, args)[0]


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
    seed: Any = None,
    key: Any = None,
    step: Any = None,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    top_logprobs: int = 0,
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
        top_logprobs: How many of the likeliest tokens to report.
        logprobs: "raw" reports on the logits as given, and "processed" on the distribution that
            was drawn from. None leaves all but `token` None.
        check: If False, or if traced, a bad row gives -1 and NaN, and not a `ValueError`.
    """
    amounts = (repetition_penalty, frequency_penalty, presence_penalty)
    adjusting = (prompt, generated, *amounts, *decode_checks.split_bias(bias), bitmask, check)
    drawing = (*seeds.seed_and_key(logits, seed, key), step, temperature, top_k, top_p, min_p)
    return NextToken(*apply(STEP, StepArgs(logits, *adjusting, *drawing, top_logprobs, logprobs)))


def _history_buckets(adjustments: Adjustments, x: Array, start: int) -> dict[int, int]:
    """`start` is the position of `adjustments` among the call's arrays."""
    if adjustments.prompt_length is not None:
        return {}
    return {
        start + adjustments._fields.index(name): decode_checks.history_bucket(ids, x)
        for name, ids in (("prompt", adjustments.prompt), ("generated", adjustments.generated))
        if ids is not None and type(ids.shape[-1]) is int
    }


def _verify_adjusted(adjustments: Adjustments, classes: int, status: Any) -> None:
    if Status(*status).is_misused:
        decode_checks.refuse_misuse(adjustments, classes)


def _describe_adjust(args: AdjustArgs, route: Route) -> Batch:
    x = checks.read_data(args.logits, probs=False)
    adjustments = decode_checks.read_adjustments(checks.without_empty_lists(args, x.shape[:-1]), x)
    # What the host has checked needs no status, and so no wait.
    check = bool(args.check) and decode_checks.has_unchecked(adjustments)
    call = Call(
        penalties.adjust_logits,
        (x, *adjustments),
        (check,),
        check=functools.partial(_verify_adjusted, adjustments, x.shape[-1]) if check else None,
        output_sharding=tuple(range(x.ndim)),
    )
    results = [(x.shape[-1:], _checks.at_least_float32(x.dtype))]
    lengths = _history_buckets(adjustments, x, 1)
    return Batch(
        call, x, x.shape[:-1], (1, *penalties.RANKS), results, lengths, in_stages=_adjust_in_stages
    )


def _assert_adjusted(args: AdjustArgs | StepArgs, results: Any) -> tuple[Any, str] | None:
    if not args.check:
        return None
    args = checks.without_empty_lists(args, args.logits.shape[:-1])
    adjustments = decode_checks.read_adjustments(args, args.logits)
    complaint = "A token id is outside the vocabulary, or a penalty is out of range or idle."
    return ~penalties.is_misused(adjustments, args.logits.shape[-1]), complaint


def _step_results(args: StepArgs, x: Array) -> list[tuple[tuple[int, ...], Any]]:
    """For one row."""
    count = _checks.count("top_logprobs", args.top_logprobs)
    if type(count) is not int:
        raise TypeError("top_logprobs is a value of a graph; expected a Python integer.")
    if args.logprobs is None:
        if count:
            raise ValueError(f"top_logprobs is {count}, but logprobs is None. Pass logprobs='raw'.")
        return [((), _checks.INT64)]
    _checks.choice("logprobs", args.logprobs, ("raw", "processed"))
    if type(x.shape[-1]) is int and count > x.shape[-1]:
        raise ValueError(f"top_logprobs is {count}; expected at most the {x.shape[-1]} classes.")
    ids, floats = _checks.INT64, _checks.at_least_float32(x.dtype)
    return [((), ids), ((), floats), ((), ids), ((count,), ids), ((count,), floats)]


def _verify_step(x: Array, adjustments: Adjustments, options: Options, status: Status) -> None:
    _verify_adjusted(adjustments, x.shape[-1], status)
    bad_row = status.bad_row
    if bad_row >= 0 and any(value is not None for value in adjustments):
        checks.refuse_bad_options(options)
        index, where = checks.row_name("logits", x.shape[:-1], bad_row)
        if np.isfinite(fetch(x)[index].astype(np.float64).max(initial=-np.inf)):
            raise ValueError(
                f"{where} has no class left, or has NaN or +inf, once bitmask, bias and the "
                "penalties are applied; expected one that can be drawn. Check that row of each."
            )
    checks.verify(x, options, False, None, status)


def _describe_step(args: StepArgs, route: Route) -> Batch:
    x = checks.read_data(args.logits, probs=False)
    args, check = checks.without_empty_lists(args, x.shape[:-1]), bool(args.check)
    results, adjustments = _step_results(args, x), decode_checks.read_adjustments(args, x)
    options = checks.read_options(x, False, args, check)
    arrays, form, ranks = seeds.read_seeds(args, x.shape[:-1], route)
    filtering = checks.steps_for(options, x, route) if args.logprobs == "processed" else None
    reporting = step.Reporting(args.logprobs, results[-1][0][0] if args.logprobs else 0, filtering)
    verify = functools.partial(_verify_step, x, adjustments, options)
    call = Call(
        step.next_token,
        (x, options.temperature, *adjustments, *options[1:], *arrays),
        (form, checks.steps_for(options, x, route, may_retry=check), reporting, check),
        check=retrying(verify, _describe_step, args) if check else None,
        output_sharding=(*range(x.ndim - 1), None),
    )
    ranks = (1, 0, *penalties.RANKS, 0, 0, 0, *ranks)
    lengths, is_adjusted = (
        _history_buckets(adjustments, x, 2),
        any(a is not None for a in adjustments),
    )
    batch = Batch(call, x, x.shape[:-1], ranks, results, lengths, in_stages=_step_in_stages)
    batch.is_copied, batch.is_slow_to_compile = is_adjusted, options.has_cut
    return batch


def _step_in_stages(call: Call, rows: int) -> Call:
    (logits, temperature, *rest), (form, steps, reporting, check) = call.arrays, call.static
    adjustments, filters, keys = regrouped(rest, Adjustments, step.Filters, Seeds)
    options, x, adjusted, misused = (temperature, *filters), logits, None, None
    if any(value is not None for value in adjustments):
        adjust = pack(Call(step.adjust, (logits, *_histories_apart(adjustments))))
        dtype = _checks.at_least_float32(logits.array.dtype)
        x = adjusted = Output(logits.padded_shape, dtype, adjust, 0)
        if keys.step is None:
            keys = keys._replace(step=Output((rows,), np.dtype(np.int32), adjust, 1))
        misused = Output((), np.dtype(bool), adjust, 2) if check else None
    draw = Call(sample.categorical, (x, *options, *keys), (form, False, steps, Draws(), False))
    if reporting.logprobs is None and not check:
        return draw._replace(results=call.results)
    if reporting.logprobs != "processed":
        adjusted, options = None, (None,) * len(options)
    token = Output((rows,), _checks.INT64, pack(draw), 0)
    arrays = (logits, adjusted, token, misused, *options)
    return call._replace(kernel=step.report, arrays=arrays, static=(reporting, check))


def _histories_apart(adjustments: Adjustments) -> Adjustments:
    """Two histories on a device are each padded first, or their programs would multiply."""
    histories: dict[str, Array] = {"prompt": adjustments.prompt, "generated": adjustments.generated}
    if not all(type(ids) is Padded and type(ids.array) is Buffer for ids in histories.values()):
        return adjustments
    for name, ids in histories.items():
        call = pack(Call(penalties.as_token_ids, (ids,)))
        histories[name] = Output(ids.padded_shape, np.dtype(np.int32), call, 0)
    return adjustments._replace(**histories)


def _adjust_in_stages(call: Call, rows: int) -> Call:
    return call._replace(arrays=(call.arrays[0], *_histories_apart(Adjustments(*call.arrays[1:]))))


def _plan_step(args: StepArgs, route: Route) -> Planned:
    batch = _describe_step(args, route)
    # A mask may hide a bad logit from the draw.
    if route is Route.TRACE and args.check and (args.bitmask is None or args.logprobs == "raw"):
        checks.refuse_before_tracing(batch.data, False, None)
    return planned(batch, route)


def _step_specs(args: StepArgs) -> list[Spec]:
    x = checks.read_data(args.logits, probs=False)
    return [Spec((*x.shape[:-1], *row), dtype) for row, dtype in _step_results(args, x)]


def _assert_stepped(args: StepArgs, results: Any) -> tuple[Any, str] | None:
    adjusted = _assert_adjusted(args, results)
    complaint = "A row has NaN, +inf, no class left, a bad option or a token id out of range."
    return adjusted and (adjusted[0] & (results[0] >= 0).all(), complaint)


ADJUST = row_op(
    "adjust_logits",
    AdjustArgs,
    _describe_adjust,
    logits_spec,
    wrt=("logits", *_ADJUSTING),
    runtime_assert=_assert_adjusted,
)
STEP = row_op(
    "next_token",
    StepArgs,
    _describe_step,
    _step_specs,
    plan=_plan_step,
    wrt=("logits", "temperature", *_ADJUSTING),
    indices=(0, 2, 3),
    runtime_assert=_assert_stepped,
)
