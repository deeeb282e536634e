"""What makes an `Op` of a function that treats each row by itself."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from interop._extend import Op, Planned, Retry, Route, Shape, Spec, adapter_of, publish
from xops import _checks
from xops._sampling import cpu
from xops._sampling.buckets import Batch, gradient_in_buckets, in_buckets
from xops._sampling.decode_checks import list_rank
from xops._sampling.sample import Status

# The axes that an argument has for one row, where that is not 0.
ROW_RANKS = {"key": 1, "bias": 1, "bitmask": 1, "bias_ids": 1, "bias_values": 1}
ALWAYS_BY_ROW = ("samples", "prompt", "generated", "draft_tokens", "draft_probs")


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
        rank = ROW_RANKS.get(field, 0)
        value = _only_element(value, rank) if field in ("seed", "key") else value
        rank_of = list_rank if field == "bitmask" else _checks.rank_of
        is_by_row = field in ALWAYS_BY_ROW or rank_of(value) == len(batch) + rank
        changes[field] = local(value) if value is not None and is_by_row else value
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

    hooks = {"plan": plan, "vjp": gradient_in_buckets(describe), "on_rows": on_rows, **fields}
    op = publish(Op(name, arguments, abstract_eval=abstract_eval, **hooks))
    return op
