"""`logprobs` and its plan."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from interop._extend import Array, Call, Planned, Route, Spec, Tensor, apply, entry_point, fetch
from xops import _checks
from xops._buckets import OCTAVES, bucket
from xops._sampling import checks, decode_checks, scoring
from xops._sampling.buckets import Batch
from xops._sampling.ops import planned, row_op
from xops._sampling.rows import Options


class ScoreArgs(NamedTuple):
    logits: Array
    tokens: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    return_entropy: bool
    check: bool


@entry_point
def logprobs(
    logits: Tensor,
    tokens: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    return_entropy: bool = False,
    check: bool = True,
) -> Any:
    """The log-probabilities of `tokens` under the distribution that `categorical` draws from.

    >>> xops.logprobs([1.0, 1.0, 0.0], [0, 2, -1], top_k=2).round(3)
    array([-0.693,   -inf,  0.   ])

    Gradients hold the kept classes fixed. Neither pass makes a float32 copy of the logits, unless a
    row has more than 32 tokens.

    Args:
        logits: Classes on the last axis.
        tokens: `(*batch)`, or `(*batch, n)` for several in each row. A negative id is padding, and
            gives 0. A class that a filter drops gives -inf.
        temperature: This and the next three are as in `filter_logits`.
        return_entropy: Whether to return `(logprobs, entropy)`, with an entropy for each row.
        check: If False, or if traced, a bad row or an id past the vocabulary gives NaN. A row whose
            tokens are all padding may hold anything, unless its entropy is asked for.
    """
    args = ScoreArgs(logits, tokens, temperature, top_k, top_p, min_p, return_entropy, check)
    results = apply(SCORE, args)
    return tuple(results) if return_entropy else results[0]


def read(args: ScoreArgs) -> tuple[Array, Array]:
    x = checks.read_data(args.logits, probs=False)
    batch, classes = x.shape[:-1], x.shape[-1] if args.check else None
    is_ragged = isinstance(args.tokens, list | tuple) and _checks.rank_of(args.tokens) == x.ndim
    if is_ragged:
        tokens = decode_checks.read_ids("tokens", args.tokens, batch)
    else:
        tokens = _checks.as_array("tokens", args.tokens)
    if tokens.ndim > x.ndim or _checks.differ(tokens.shape[: len(batch)], batch):
        raise ValueError(
            f"tokens has shape {tokens.shape}; expected the batch's shape {batch}, alone or with "
            "a last axis of several tokens. To score a sequence, shift its tokens left by one and "
            "end them with -1."
        )
    return x, decode_checks.as_ids("tokens", tokens, classes)


def _refuse_bad_row(x: Array, tokens: Array, options: Options, status: Any) -> None:
    if status[0] >= 0:
        decode_checks.refuse_strays("tokens", fetch(tokens), x.shape[-1])
        checks.verify(x, options, False, None, status)


def _describe(args: ScoreArgs, route: Route) -> Batch:
    (x, tokens), check = read(args), bool(args.check)
    options = checks.read_options(x, False, checks.without_empty_lists(args, x.shape[:-1]), check)
    call = Call(
        scoring.logprobs,
        (x, *options, tokens),
        (checks.steps_for(options, x, route), bool(args.return_entropy), check),
        check=functools.partial(_refuse_bad_row, x, tokens, options) if check else None,
        output_sharding=(*range(x.ndim - 1), None),
    )
    row, dtype = tokens.shape[x.ndim - 1 :], _checks.at_least_float32(x.dtype)
    results = [(row, dtype), ((), dtype)][: 1 + bool(args.return_entropy)]
    batch = Batch(call, x, x.shape[:-1], (1, 0, 0, 0, 0, len(row)), results)
    if row and type(row[0]) is int and row[0]:
        batch.lengths[5] = batch.ragged_results[0] = bucket(row[0], OCTAVES)
    return batch


def _plan(args: ScoreArgs, route: Route) -> Planned:
    batch = _describe(args, route)
    x, tokens = batch.data, batch.call.arrays[-1]
    if route is Route.TRACE and args.check and type(x) is type(tokens) is np.ndarray:
        is_read = (tokens >= 0).any(tuple(range(x.ndim - 1, tokens.ndim))) | args.return_entropy
        checks.refuse_before_tracing(np.where(np.expand_dims(is_read, -1), x, 0), False, None)
    return planned(batch, route)


def _specs(args: ScoreArgs) -> list[Spec]:
    x, tokens = read(args)
    shapes = (tokens.shape, x.shape[:-1])[: 1 + bool(args.return_entropy)]
    return [Spec(shape, _checks.at_least_float32(x.dtype)) for shape in shapes]


def _assert_scored(args: ScoreArgs, results: Any) -> tuple[Any, str] | None:
    complaint = "A row has NaN, +inf, no mass, a bad option or a token id past the vocabulary."
    is_good = ~jnp.isnan(results[0]).any() & ~jnp.isnan(results[-1]).any()
    return (is_good, complaint) if args.check else None


SCORE = row_op(
    "token_logprobs",
    ScoreArgs,
    _describe,
    _specs,
    plan=_plan,
    wrt=("logits", "temperature"),
    runtime_assert=_assert_scored,
)
