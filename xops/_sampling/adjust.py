"""`adjust_logits`, and its plan, which is the first stage of `next_token` and `verify_draft`."""

import functools
from typing import Any, NamedTuple

import numpy as np

from interop._extend import Array, Buffer, Call, Output, Route, Tensor, apply, entry_point
from xops import _checks
from xops._buckets import Padded, pack
from xops._sampling import checks, decode_checks, penalties
from xops._sampling.api import logits_spec
from xops._sampling.buckets import Batch
from xops._sampling.ops import row_op
from xops._sampling.penalties import PENALTIES, Adjustments
from xops._sampling.sample import Status

ID_LISTS = ("stop_tokens", "prompt", "generated")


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
    no_repeat_ngram_size: Any = None
    min_tokens: Any = None
    stop_tokens: Any = None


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
    no_repeat_ngram_size: Any = None,
    min_tokens: Any = None,
    stop_tokens: Any = None,
    check: bool = True,
) -> Tensor:
    """The logits after a grammar's mask, a bias, penalties and bans, in that order.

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
            `i % 32` of word `i // 32` is set. In a list of masks, None allows every class. Classes
            past a shorter mask's end are forbidden, and surplus words are ignored.
        no_repeat_ngram_size: Bans each token that would repeat an n-gram of this size, at most
            128, in `prompt` and then `generated`. A number, or one for each row.
        min_tokens: Bans `stop_tokens` while `generated` has fewer tokens than this.
        stop_tokens: Token ids, or a list of them for each row.
        check: If False, or if traced, an id outside the vocabulary is ignored, and a bad option
            makes its row NaN.
    """
    amounts = (repetition_penalty, frequency_penalty, presence_penalty)
    adjusting = (prompt, generated, *amounts, *decode_checks.split_bias(bias), bitmask, check)
    bans = (no_repeat_ngram_size, min_tokens, decode_checks.as_lists(stop_tokens))
    return apply(ADJUST, AdjustArgs(logits, *adjusting, *bans))[0]


def id_buckets(adjustments: Adjustments, x: Array, start: int) -> dict[int, int]:
    """For the ids that the host has not padded. `start` is where `adjustments` begin in a call."""
    lists = {name: getattr(adjustments, name) for name in ID_LISTS}
    if adjustments.prompt_length is not None:
        del lists["generated"]
    if type(adjustments.stop_tokens) is np.ndarray:
        del lists["stop_tokens"]
    return {
        start + adjustments._fields.index(name): decode_checks.history_bucket(ids, x)
        for name, ids in lists.items()
        if ids is not None and type(ids.shape[-1]) is int
    }


def padded_apart(adjustments: Adjustments) -> Adjustments:
    """Several lists of ids on a device are each padded first, or their programs would multiply."""
    lists: dict[str, Array] = {
        name: ids
        for name in ID_LISTS
        if type(ids := getattr(adjustments, name)) is Padded and type(ids.array) is Buffer
    }
    if len(lists) < 2:
        return adjustments
    for name, ids in lists.items():
        call = pack(Call(penalties.as_token_ids, (ids,)))
        lists[name] = Output(ids.padded_shape, np.dtype(np.int32), call, 0)
    return adjustments._replace(**lists)


def masks(args: Any) -> bool:
    """Whether an option may hide a bad logit from the draw."""
    return not (args.bitmask is args.no_repeat_ngram_size is args.min_tokens is None)


def verify(adjustments: Adjustments, classes: int, status: Any) -> None:
    if Status(*status).is_misused:
        decode_checks.refuse_misuse(adjustments, classes)


def emptied(where: str) -> ValueError:
    return ValueError(
        f"{where} has no class left, or has NaN or +inf, once bitmask, bias, the penalties and the "
        "bans are applied; expected one that can be drawn. Check that row of each."
    )


def _describe(args: AdjustArgs, route: Route) -> Batch:
    x = checks.read_data(args.logits, probs=False)
    adjustments = decode_checks.read_adjustments(checks.without_empty_lists(args, x.shape[:-1]), x)
    # What the host has checked needs no status, and so no wait.
    check = bool(args.check) and decode_checks.has_unchecked(adjustments)
    call = Call(
        penalties.adjust_logits,
        (x, *adjustments),
        (check,),
        check=functools.partial(verify, adjustments, x.shape[-1]) if check else None,
        output_sharding=tuple(range(x.ndim)),
    )
    results = [(x.shape[-1:], _checks.at_least_float32(x.dtype))]
    ranks, lengths = (1, *penalties.RANKS), id_buckets(adjustments, x, 1)
    return Batch(call, x, x.shape[:-1], ranks, results, lengths, in_stages=_in_stages)


def _in_stages(call: Call, rows: int) -> Call:
    return call._replace(arrays=(call.arrays[0], *padded_apart(Adjustments(*call.arrays[1:]))))


def assert_adjusted(args: Any, results: Any, has_positions: bool = False) -> tuple[Any, str] | None:
    if not args.check:
        return None
    x = args.logits[..., 0, :] if has_positions else args.logits
    args = checks.without_empty_lists(args, x.shape[:-1])
    adjustments = decode_checks.read_adjustments(args, x, args.logits)
    complaint = "A token id is outside the vocabulary, or an option is out of range or idle."
    return ~penalties.is_misused(adjustments, args.logits.shape[-1]), complaint


ADJUST = row_op(
    "adjust_logits",
    AdjustArgs,
    _describe,
    logits_spec,
    wrt=("logits", "bias", *PENALTIES),
    runtime_assert=assert_adjusted,
)
