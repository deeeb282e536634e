"""`categorical` and `filter_logits`, and their plans."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

from interop._extend import (
    Array,
    Call,
    Planned,
    Route,
    Spec,
    Tensor,
    apply,
    entry_point,
    is_recorded,
)
from xops import _checks
from xops._sampling import checks, cpu, distribution, sample, seeds
from xops._sampling.batching import Options
from xops._sampling.buckets import Batch
from xops._sampling.ops import AS_GRAPH, planned, row_op

P = ParamSpec("P")

_CHOICE = (
    "Name the input: logits= for unnormalised log-probabilities, as a network gives them, or "
    "probs= for weights, as softmax gives them."
)


class DrawArgs(NamedTuple):
    x: Array
    seed: Any
    key: Any
    step: Any
    num_samples: Any
    replace: bool
    method: str
    check: bool
    is_probs: bool
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    first_row: Any = None


class LogprobArgs(NamedTuple):
    x: Array
    samples: Array
    is_probs: bool
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any


class FilterArgs(NamedTuple):
    logits: Array
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any


def _by_name_only(fn: Callable[P, Any]) -> Callable[P, Any]:
    @functools.wraps(fn)
    def named(*args: P.args, **options: P.kwargs) -> Any:
        if args:
            raise TypeError(f"categorical takes no positional arguments. {_CHOICE}")
        return fn(*args, **options)

    return named


@entry_point
@_by_name_only
def categorical(
    *,
    logits: Tensor | None = None,
    probs: Tensor | None = None,
    seed: Any = None,
    key: Any = None,
    step: Any = 0,
    num_samples: int | None = None,
    replace: bool = True,
    method: str = "iid",
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    return_logprobs: bool = False,
    check: bool = True,
) -> Any:
    """Draws classes, which lie on the last axis. A class of zero weight is never drawn.

    >>> xops.categorical(logits=[[0.0, 9.0, 1.0], [7.0, 0.0, 1.0]], top_k=1, seed=0)
    array([1, 0])
    >>> xops.categorical(probs=[1, 0, 3], num_samples=4, method="systematic", seed=0)
    array([0, 2, 2, 2])

    Args:
        logits: Unnormalised log-probabilities, with -inf as a mask. Give these or `probs`.
        probs: Weights of any scale, none negative.
        seed: An integer; one for each row, whose draw then depends on no other row; or a
            generator of NumPy, torch or TensorFlow, which advances. With neither this nor `key`,
            and for None in a list, the global generator of the input's framework gives one.
        key: A JAX key, or one for each row.
        step: Folded into the seed: a number, or one for each row.
        num_samples: Adds a last axis of this many draws.
        replace: If False, the draws are distinct, in order of drawing.
        method: "iid", or "stratified" or "systematic", whose draws ascend.
        temperature: This and the next three are as in `filter_logits`.
        return_logprobs: Whether to return `(samples, logprobs)`, under the filtered distribution.
        check: If False, or if traced, a bad row gives -1 and not a `ValueError`.
    """
    if (logits is None) == (probs is None):
        raise TypeError(f"categorical needs exactly one of logits and probs. {_CHOICE}")
    is_probs = logits is None
    x = probs if is_probs else logits
    seed, key = seeds.seed_and_key(x, seed, key)
    given = (is_probs, temperature, top_k, top_p, min_p)
    args = DrawArgs(x, seed, key, step, num_samples, replace, method, check, *given)
    if return_logprobs and not is_recorded(args):
        return tuple(apply(DRAW_WITH_LOGPROBS, args))
    # As an op of their own, the log-probabilities get a gradient that does not draw again.
    samples = apply(DRAW, args)[0]
    return (
        (samples, apply(LOGPROBS, LogprobArgs(x, samples, *given))[0])
        if return_logprobs
        else samples
    )


@entry_point
def filter_logits(
    logits: Tensor,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
) -> Tensor:
    """The scaled logits, with -inf for each class that `categorical` would never draw.

    >>> xops.filter_logits([1.0, 1.0, 1.0, 0.0], temperature=0.5, top_k=2)
    array([  2.,   2.,   2., -inf])

    The filters apply in this order. Each is a number, or one for each row with as many axes as the
    batch. None turns it off, for a row too.
    Classes that tie with the last one kept are kept too.

    Args:
        logits: Classes on the last axis. NaN and +inf stay, for `categorical` to refuse.
        temperature: Divides the logits. 0 keeps only the first maximum, unscaled.
        top_k: Keeps this many of the likeliest classes. 0 or -1 is off.
        top_p: Keeps the fewest of the likeliest classes whose mass reaches this. 1 is off.
        min_p: Keeps the classes with `p >= min_p * max(p)`. 0 is off.
    """
    return apply(FILTER, FilterArgs(logits, temperature, top_k, top_p, min_p))[0]


def _describe_draw(args: DrawArgs, on_host: bool = False, with_logprobs: bool = False) -> Batch:
    x = checks.read_data(args.x, args.is_probs)
    args = checks.without_empty_lists(args, x.shape[:-1])
    draws = checks.read_draws(args.num_samples, args.replace, args.method)
    batch, count = x.shape[:-1], draws.samples
    if count is not None:
        checks.refuse_too_many(x, count)
    options, given = checks.read_options(x, args.is_probs, args, args.check, on_host)
    arrays, form, ranks = seeds.read_seeds(args, batch, on_host)
    distinct = None if args.replace else count
    call = Call(
        sample.categorical,
        (x, *options, *arrays),
        (form, given, draws, with_logprobs, bool(args.check)),
        check=functools.partial(checks.verify, x, options, args.is_probs, distinct)
        if args.check
        else None,
        output_sharding=(*range(x.ndim - 1), None),
        tuning=AS_GRAPH,
    )
    row = () if count is None else (count,)
    results = [(row, _checks.INT64)]
    if with_logprobs:
        results += [(row, _checks.at_least_float32(x.dtype))]
    return Batch(call, x, batch, (1, 0, 0, 0, 0, *ranks), results)


def _plan_draw(args: DrawArgs, route: Route, with_logprobs: bool = False) -> Planned:
    if route is Route.HOST and with_logprobs:
        return _draw_with_logprobs_on_cpu(args)
    batch = _describe_draw(args, route is Route.HOST, with_logprobs)
    if route is Route.TRACE and args.check:
        count = checks.read_draws(args.num_samples, args.replace, args.method).samples
        if count is None or (type(count) is int and count > 0):
            checks.refuse_before_tracing(batch.data, args.is_probs, None if args.replace else count)
    return planned(batch, route)


def _draw_with_logprobs_on_cpu(args: DrawArgs) -> list[Array]:
    """Two programs, so that XLA rounds the draw as it does without the log-probabilities."""
    (samples,) = cpu.run(_describe_draw(args, on_host=True))
    options = {name: getattr(args, name) for name in ("is_probs", *Options._fields)}
    return [samples, *cpu.run(_describe_logprobs(LogprobArgs(args.x, samples, **options), True))]


def _draw_specs(args: DrawArgs, with_logprobs: bool = False) -> list[Spec]:
    x = checks.read_data(args.x, args.is_probs)
    count = checks.read_draws(args.num_samples, args.replace, args.method).samples
    shape = x.shape[:-1] if args.num_samples is None else (*x.shape[:-1], count)
    dtypes = (_checks.INT64, _checks.at_least_float32(x.dtype))
    return [Spec(shape, dtype) for dtype in dtypes[: 1 + with_logprobs]]


def _assert_drawn(args: DrawArgs, results: Any) -> tuple[Any, str] | None:
    complaint = "A row has NaN, +inf, a negative weight, no mass, too few classes or a bad option."
    return ((results[0] >= 0).all(), complaint) if args.check else None


def _describe_logprobs(args: LogprobArgs, on_host: bool = False) -> Batch:
    x = checks.read_data(args.x, args.is_probs)
    args = checks.without_empty_lists(args, x.shape[:-1])
    options, given = checks.read_options(x, args.is_probs, args, False, on_host)
    call = Call(
        distribution.logprobs,
        (x, *options, args.samples),
        (given,),
        output_sharding=(*range(x.ndim - 1), None),
        tuning=AS_GRAPH,
    )
    row = args.samples.shape[x.ndim - 1 :]
    results = [(row, _checks.at_least_float32(x.dtype))]
    return Batch(call, x, x.shape[:-1], (1, 0, 0, 0, 0, len(row)), results)


def _logprob_specs(args: LogprobArgs) -> list[Spec]:
    x = checks.read_data(args.x, args.is_probs)
    return [Spec(args.samples.shape, _checks.at_least_float32(x.dtype))]


def _describe_filter(args: FilterArgs, on_host: bool = False) -> Batch:
    x = checks.read_data(args.logits, probs=False)
    args = checks.without_empty_lists(args, x.shape[:-1])
    options, given = checks.read_options(x, False, args, True, on_host)
    call = Call(
        distribution.filter_logits,
        (x, *options),
        (given,),
        output_sharding=tuple(range(x.ndim)),
        tuning=AS_GRAPH,
    )
    results = [(x.shape[-1:], _checks.at_least_float32(x.dtype))]
    return Batch(call, x, x.shape[:-1], (1, 0, 0, 0, 0), results)


def _plan_filter(args: FilterArgs, route: Route) -> Planned:
    batch = _describe_filter(args, route is Route.HOST)
    if route is Route.DEVICE:
        checks.refuse_bad_options(Options(*batch.call.arrays[1:]))
    return planned(batch, route)


def logits_spec(args: Any) -> list[Spec]:
    logits = checks.read_data(args.logits, probs=False)
    return [Spec(logits.shape, _checks.at_least_float32(logits.dtype))]


DRAW = row_op(
    "categorical",
    DrawArgs,
    _describe_draw,
    _draw_specs,
    plan=_plan_draw,
    indices=(0,),
    runtime_assert=_assert_drawn,
)
DRAW_WITH_LOGPROBS = row_op(
    "categorical_with_logprobs",
    DrawArgs,
    functools.partial(_describe_draw, with_logprobs=True),
    functools.partial(_draw_specs, with_logprobs=True),
    indices=(0,),
    runtime_assert=_assert_drawn,
    plan=functools.partial(_plan_draw, with_logprobs=True),
)
LOGPROBS = row_op(
    "logprobs", LogprobArgs, _describe_logprobs, _logprob_specs, wrt=("x", "temperature")
)
FILTER = row_op(
    "filter_logits",
    FilterArgs,
    _describe_filter,
    logits_spec,
    wrt=("logits", "temperature"),
    plan=_plan_filter,
)
