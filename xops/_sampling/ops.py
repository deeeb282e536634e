"""What makes an `Op` of a function that treats each row by itself."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from interop._extend import (
    Array,
    Op,
    Planned,
    Retry,
    Route,
    Shape,
    Spec,
    adapter_of,
    is_inexact,
    publish,
    pull_back,
)
from xops import _checks
from xops._sampling import cpu
from xops._sampling.buckets import Batch, in_buckets
from xops._sampling.decode_checks import list_rank
from xops._sampling.sample import Status

# The axes that an argument has for one row, where that is not 0.
ROW_RANKS = dict.fromkeys(("key", "bias", "bitmask", "bias_ids", "bias_values", "stop_tokens"), 1)
ALWAYS_BY_ROW = ("samples", "tokens", "prompt", "generated", "draft_tokens", "draft_probs")


def is_by_row(field: str, value: Any, batch: Shape) -> bool:
    """Whether an argument has the batch's axes."""
    rank_of = list_rank if field in ("bitmask", "stop_tokens") else _checks.rank_of
    least = len(batch) + ROW_RANKS.get(field, 0)
    return value is not None and (field in ALWAYS_BY_ROW or rank_of(value) >= least)


def _only_element(seeds: Any, rank: int) -> Any:
    """One seed for all rows without its axes, or a process with one row would count it its own."""
    element = seeds
    while _checks.rank_of(element) > rank:
        if len(element) != 1:
            return seeds
        element = element[0]
    return element


def _local_rows(args: Any, batch: Shape, local: Callable[[Any], Any], first_row: int) -> Any:
    """`args` with this process's part of all that has a value for each row."""
    changes = {}
    for field, value in list(args._asdict().items())[1:]:
        if field in ("seed", "key"):
            value = _only_element(value, ROW_RANKS.get(field, 0))
        changes[field] = local(value) if is_by_row(field, value, batch) else value
    if "first_row" in args._fields:
        # With one seed, each row's stream is set by its number in the whole batch.
        changes["first_row"] = np.array(first_row * math.prod(batch[1:]), np.uint32)
    return args._replace(**changes)


def retrying(
    verify: Callable[[Status], None], describe: Callable[[Any, Route], Batch], args: Any
) -> Callable[[Any], None]:
    """A `Call.check`. If a row is unsettled, the call is made again, as it would be unchecked."""

    def check(numbers: Any) -> None:
        status = Status(*numbers)
        verify(status)
        if status.is_unsettled:
            raise Retry(lambda: in_buckets(describe(args._replace(check=False), Route.DEVICE)))

    return check


def planned(batch: Batch, route: Route) -> Planned:
    if route is Route.HOST:
        return cpu.run(batch)
    return in_buckets(batch) if route is Route.DEVICE else batch.call


def _gradient(batch: Batch, cotangents: Sequence[Array]) -> Batch:
    """The batch whose result is the gradient of this one's data."""
    floats = [i for i, (_, dtype) in enumerate(batch.results) if is_inexact(dtype)]
    lengths = {
        j: batch.ragged_results[i] for j, i in enumerate(floats) if i in batch.ragged_results
    }
    return dataclasses.replace(
        batch,
        call=pull_back(batch.call, (0,), cotangents),
        ranks=(*(len(batch.results[i][0]) for i in floats), *batch.ranks),
        results=[(batch.data.shape[-1:], batch.data.dtype)],
        lengths=lengths | {i + len(floats): size for i, size in batch.lengths.items()},
        ragged_results={},
        in_stages=None,
    )


def row_op(
    name: str,
    arguments: Any,
    describe: Callable[..., Batch],
    abstract_eval: Callable[[Any], Sequence[Spec]],
    data_rank: int = 1,
    **fields: Any,
) -> Op:
    """`describe(args, route)` checks the arguments. The first has `data_rank` axes a row."""

    def plan(args: Any, route: Route) -> Planned:
        return planned(describe(args, route), route)

    def vjp(
        args: Any, wanted: Sequence[str], cotangents: Sequence[Array], route: Route
    ) -> Planned | None:
        """For the data alone: an option that all rows share would count the padding."""
        if route is Route.TRACE or tuple(wanted) != args._fields[:1]:
            return None
        return planned(_gradient(describe(args, route), cotangents), route)

    def on_rows(args: Any, local: Callable[[Any], Any], first_row: int) -> Any:
        batch = args[0].shape[: args[0].ndim - data_rank]
        if not batch:
            return None
        # Shapes and lists are checked against the whole batch, so that all processes agree.
        describe(
            arguments(*[v if (a := adapter_of(v)) is None else a.spec(v) for v in args]),
            Route.TRACE,
        )
        # `filter_logits` always checks its options.
        may_raise = getattr(args, "check", name == "filter_logits")
        return op, _local_rows(args, batch, local, first_row), may_raise

    hooks = {"plan": plan, "vjp": vjp, "on_rows": on_rows, **fields}
    op = publish(Op(name, arguments, abstract_eval=abstract_eval, **hooks))
    return op
