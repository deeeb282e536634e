"""`verify_draft` and its plan."""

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
from xops._buckets import COARSE, bucket, pack
from xops._kernels import regrouped
from xops._sampling import adjust, checks, decode_checks, penalties, seeds, speculative
from xops._sampling.buckets import Batch
from xops._sampling.logprobs import logprobs
from xops._sampling.ops import planned, row_op
from xops._sampling.penalties import Adjustments
from xops._sampling.random import Seeds
from xops._sampling.rows import Options


class DraftArgs(NamedTuple):
    logits: Array
    draft_tokens: Any
    draft_probs: Any
    seed: Any
    key: Any
    step: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    check: bool
    prompt: Any = None
    generated: Any = None
    repetition_penalty: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    bias: Any = None
    bias_ids: Any = None
    bias_values: Any = None
    bitmask: Any = None
    no_repeat_ngram_size: Any = None
    min_tokens: Any = None
    stop_tokens: Any = None
    first_row: Any = None


@entry_point
def verify_draft(
    logits: Tensor,
    draft_tokens: Any,
    *,
    draft_probs: Any = None,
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
    return_logprobs: bool = False,
    check: bool = True,
) -> tuple[Tensor, ...]:
    """The acceptance step of speculative decoding. Each token has the target's distribution.

    >>> logits = [[0.0, 5.0, 0.0], [5.0, 0.0, 0.0], [0.0, 0.0, 5.0]]
    >>> xops.verify_draft(logits, [1, 2], temperature=0)
    (array([ 1,  0, -1]), array(2))

    The other options are those of `next_token`, with one for each request. Position `j` is
    adjusted as if the first `j` drafts had been generated. The drafts may have been drawn with the
    same seed and step.

    Args:
        logits: The target model's, `(*batch, K + 1, V)`.
        draft_tokens: `(*batch, K)`, or ragged lists. A draft ends at its first negative id, and
            one past the target's vocabulary is rejected.
        draft_probs: `(*batch, K, classes)`, the weights that the drafts were drawn from, after any
            filter. The drafter may have more or fewer classes than the target. None is for drafts
            that were made without sampling. A draft of weight 0 is an error.
        bitmask: `(*batch, K + 1, words)`, one for each position.
        stop_tokens: Nothing is returned after the first of these.
        return_logprobs: Adds a third result: each token's log-probability under the logits as
            given, padded with 0.
        check: If False, or if traced, a bad request gives a count of 0. Positions after the first
            rejection may hold anything.

    Returns:
        The tokens `(*batch, K + 1)`, padded with -1, and how many of them are real, from 1 up.
    """
    drawing = (*seeds.seed_and_key(logits, seed, key), step, temperature, top_k, top_p, min_p)
    amounts = (repetition_penalty, frequency_penalty, presence_penalty)
    adjusting = (prompt, generated, *amounts, *decode_checks.split_bias(bias), bitmask)
    bans = (no_repeat_ngram_size, min_tokens, decode_checks.as_lists(stop_tokens))
    args = DraftArgs(logits, draft_tokens, draft_probs, *drawing, check, *adjusting, *bans)
    tokens, counts = apply(VERIFY, args)
    if not return_logprobs:
        return tokens, counts
    # Only a mask can have hidden a bad logit from the check above.
    return tokens, counts, logprobs(logits, tokens, check=adjust.masks(args) and check)


def _read_logits(value: Any) -> Array:
    x = checks.read_data(value, probs=False)
    if x.ndim < 2 or x.shape[-2] == 0:
        raise ValueError(
            f"logits has shape {x.shape}; expected (*batch, K + 1, V), with a position for each "
            "draft token and one more."
        )
    return x


def _read_drafts(args: DraftArgs, x: Array) -> tuple[Array, Array]:
    *batch, positions, _ = x.shape
    if args.draft_tokens is None and 0 in batch:
        return np.zeros((*batch, positions - 1), np.int32), None
    drafts = decode_checks.read_ids("draft_tokens", args.draft_tokens, batch)
    missing = positions - 1 - drafts.shape[-1]
    if isinstance(args.draft_tokens, list | tuple) and type(drafts) is np.ndarray and missing > 0:
        drafts = np.pad(drafts, [(0, 0)] * len(batch) + [(0, missing)], constant_values=-1)
    if _checks.differ([drafts.shape[-1] + 1], [positions]):
        raise ValueError(
            f"draft_tokens has {drafts.shape[-1]} tokens in each row; expected {positions - 1}, "
            f"one fewer than the positions of logits {x.shape}."
        )
    if args.draft_probs is None:
        return drafts, None
    q = _checks.as_array("draft_probs", args.draft_probs)
    if q.dtype.kind not in "iub":
        _checks.require_float("draft_probs", q)
    if _checks.differ(q.shape[:-1], (*batch, positions - 1)) or (
        positions > 1 and q.shape[-1] == 0
    ):
        raise ValueError(
            f"draft_probs has shape {q.shape}; expected {(*batch, positions - 1)} and then the "
            "classes: a row of weights for each draft token."
        )
    return drafts, None if positions == 1 else q


def _refuse_bad_weights(row: np.ndarray, token: int, index: tuple[int, ...]) -> None:
    where = _checks.row("draft_probs", index)
    if not (row.min() >= 0 and 0 < row.sum(dtype="f8") < np.inf):
        raise ValueError(f"{where} {checks.complaint(row, True, None, 'pass their softmax')}.")
    if token >= len(row) or not row[token]:
        raise ValueError(
            f"{where} gives its own draft, {token}, no weight; expected the weights that it was "
            "drawn from. For drafts that were made without sampling, leave draft_probs out."
        )


def _verify(
    x: Array, drafts: Array, q: Array, adjustments: Adjustments, options: Options, status: Any
) -> None:
    adjust.verify(adjustments, x.shape[-1], status)
    bad_row, suspect, *_ = status
    if bad_row >= 0:
        checks.refuse_bad_options(options)
        index, request = checks.row_name("logits", x.shape[:-2], bad_row)
        logits = fetch(x)[index].astype(np.float64)
        ids = np.broadcast_to(fetch(drafts), (*x.shape[:-2], len(logits) - 1))[index]
        length = np.append(ids < 0, True).argmax()
        weights = [] if q is None else fetch(q)[index][:length]
        for position, row in enumerate(logits[: length + 1]):
            if not np.isfinite(row.max(initial=-np.inf)):
                where = _checks.row("logits", (*index, position))
                raise ValueError(f"{where} {checks.complaint(row, False, None)}.")
            if position < len(weights):
                _refuse_bad_weights(weights[position], ids[position], (*index, position))
        if adjustments.are_given:
            raise adjust.emptied(request)
        raise ValueError(
            f"{_checks.row('draft_probs', index)} has weights too small or large for its dtype."
        )
    if suspect:
        checks.warn_of_probabilities(x)


def _describe(args: DraftArgs, route: Route) -> Batch:
    x = _read_logits(args.logits)
    batch, (positions, classes) = x.shape[:-2], x.shape[-2:]
    args = checks.without_empty_lists(args, batch)
    drafts, q = _read_drafts(args, x)
    one_position = Spec((*batch, classes), x.dtype)
    adjustments = decode_checks.read_adjustments(args, one_position, x)
    options = checks.read_options(one_position, False, args, args.check)
    arrays, form, seed_ranks = seeds.read_seeds(args, batch, route)
    verify = functools.partial(_verify, x, drafts, q, adjustments, options)
    call = Call(
        speculative.verify_draft,
        (x, drafts, q, *adjustments, *options, *arrays),
        (form, checks.steps_for(options, x, route), bool(args.check)),
        check=verify if args.check else None,
        output_sharding=tuple(range(x.ndim - 1)),
    )
    longest = bucket(positions - 1, COARSE) if type(positions) is int else 0
    lengths = {0: longest + 1, 1: longest, 2: longest} | adjust.id_buckets(adjustments, x, 3)
    ranks = [2, 1, 2, *penalties.RANKS, 0, 0, 0, 0, *seed_ranks]
    for name in ("bias", "bitmask"):
        value, i = getattr(adjustments, name), 3 + adjustments._fields.index(name)
        if value is not None and value.ndim == x.ndim:
            ranks[i] = 2
            lengths[i] = 1 if type(value.shape[-2]) is int and value.shape[-2] == 1 else longest + 1
    results = [((positions,), _checks.INT64), ((), _checks.INT64)]
    found = Batch(call, x, batch, ranks, results, lengths, {0: longest + 1}, in_stages=_in_stages)
    found.is_copied = adjustments.are_given
    return found


def _in_stages(call: Call, rows: int) -> Call:
    logits, drafts, q, *rest = call.arrays
    adjustments, options, keys = regrouped(rest, Adjustments, Options, Seeds)
    adjusted = misused = stops = None
    if adjustments.are_given:
        first = pack(Call(speculative.adjust, (logits, drafts, *adjust.padded_apart(adjustments))))
        shape, dtype = logits.padded_shape, _checks.at_least_float32(logits.array.dtype)
        adjusted = Output(shape, dtype, first, 0)
        if keys.step is None:
            keys = keys._replace(step=Output((rows,), np.dtype(np.int32), first, 1))
        misused = Output((), np.dtype(bool), first, 2)
        stops = Output(shape[:-1], np.dtype(bool), first, 3)
    arrays = (logits, adjusted, drafts, q, misused, stops, *options, *keys)
    return call._replace(kernel=speculative.accept, arrays=arrays)


def _plan(args: DraftArgs, route: Route) -> Planned:
    batch = _describe(args, route)
    if route is Route.TRACE and args.check:
        x, drafts, q = batch.call.arrays[:3]
        _refuse_first_position(Spec(x.shape, x.dtype) if adjust.masks(args) else x, drafts, q)
    return planned(batch, route)


def _refuse_first_position(x: Array, drafts: Array, q: Array) -> None:
    """A trace reads no status, so the host checks the first position, which is always reached."""
    checks.refuse_before_tracing(x[..., :1, :] if type(x) is np.ndarray else x, False, None)
    if type(drafts) is type(q) is np.ndarray:
        firsts = np.broadcast_to(drafts[..., 0], q.shape[:-2])
        for index in map(tuple, np.argwhere(firsts >= 0)):
            _refuse_bad_weights(q[index][0], firsts[index], (*index, 0))


def _specs(args: DraftArgs) -> list[Spec]:
    shape = _read_logits(args.logits).shape
    return [Spec(shape[:-1], _checks.INT64), Spec(shape[:-2], _checks.INT64)]


def _assert_verified(args: DraftArgs, results: Any) -> tuple[Any, str] | None:
    complaint = "A request has NaN, +inf, no mass, a bad option or a draft of no weight."
    adjusted = adjust.assert_adjusted(args, results, has_positions=True)
    return adjusted and (adjusted[0] & (results[1] > 0).all(), complaint)


VERIFY = row_op(
    "verify_draft",
    DraftArgs,
    _describe,
    _specs,
    2,
    plan=_plan,
    indices=(0, 1),
    runtime_assert=_assert_verified,
)
