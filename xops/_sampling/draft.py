"""`verify_draft` and its plan."""

import functools
from typing import Any, NamedTuple

import numpy as np

from interop._extend import Array, Call, Planned, Route, Spec, Tensor, apply, entry_point, fetch
from xops import _checks
from xops._buckets import COARSE, bucket
from xops._sampling import checks, decode_checks, seeds, speculative
from xops._sampling.buckets import Batch
from xops._sampling.ops import planned, row_op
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
    first_row: Any = None


@entry_point
def verify_draft(
    logits: Tensor,
    draft_tokens: Any,
    *,
    draft_probs: Any = None,
    seed: Any = None,
    key: Any = None,
    step: Any = None,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """The acceptance step of speculative decoding. Each token has the target's distribution.

    >>> logits = [[0.0, 5.0, 0.0], [5.0, 0.0, 0.0], [0.0, 0.0, 5.0]]
    >>> xops.verify_draft(logits, [1, 2], temperature=0)
    (array([ 1,  0, -1]), array(2))

    Seeds and filters are those of `categorical`, with one for each request. The drafts may have
    been drawn with the same seed and step.

    Args:
        logits: The target model's, `(*batch, K + 1, V)`.
        draft_tokens: `(*batch, K)`, or ragged lists. A draft ends at its first negative id, and
            one past the target's vocabulary is rejected.
        draft_probs: `(*batch, K, classes)`, the weights that the drafts were drawn from, after any
            filter. The drafter may have more or fewer classes than the target. None is for drafts
            that were made without sampling.
        check: If False, or if traced, a bad request gives a count of 0. Positions after the first
            rejection may hold anything.

    Returns:
        The tokens `(*batch, K + 1)`, padded with -1, and how many of them are real, from 1 up.
    """
    seed, key = seeds.seed_and_key(logits, seed, key)
    filters = (temperature, top_k, top_p, min_p)
    tokens, counts = apply(
        VERIFY, DraftArgs(logits, draft_tokens, draft_probs, seed, key, step, *filters, check)
    )
    return tokens, counts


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


def _verify(x: Array, drafts: Array, q: Array, options: Options, status: Any) -> None:
    bad_row, suspect, *_ = status
    if bad_row >= 0:
        checks.refuse_bad_options(options)
        index, _ = checks.row_name("logits", x.shape[:-2], bad_row)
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
    options = checks.read_options(one_position, False, args, args.check)
    arrays, form, ranks = seeds.read_seeds(args, batch, route)
    call = Call(
        speculative.verify_draft,
        (x, drafts, q, *options, *arrays),
        (form, checks.steps_for(options, x, route), bool(args.check)),
        check=functools.partial(_verify, x, drafts, q, options) if args.check else None,
        output_sharding=tuple(range(x.ndim - 1)),
    )
    longest = bucket(positions - 1, COARSE) if type(positions) is int else 0
    lengths = {0: longest + 1, 1: longest, 2: longest}
    results = [((positions,), _checks.INT64), ((), _checks.INT64)]
    return Batch(call, x, batch, (2, 1, 2, 0, 0, 0, 0, *ranks), results, lengths, True)


def _plan(args: DraftArgs, route: Route) -> Planned:
    batch = _describe(args, route)
    if route is Route.TRACE and args.check:
        _refuse_first_position(*batch.call.arrays[:3])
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
    return ((results[1] > 0).all(), complaint) if args.check else None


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
