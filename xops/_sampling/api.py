"""`categorical` and `filter_logits`, and their plans."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import jax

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
    is_recorded,
)
from xops import _checks
from xops._buckets import pack
from xops._sampling import checks, distribution, sample, seeds
from xops._sampling.buckets import Batch
from xops._sampling.ops import planned, retrying, row_op
from xops._sampling.rows import Options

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


def one_of(logits: Tensor | None, probs: Tensor | None) -> tuple[Tensor, bool]:
    """The data, and whether it is `probs`."""
    if (logits is None) == (probs is None):
        raise TypeError(f"categorical needs exactly one of logits and probs. {_CHOICE}")
    return (probs, True) if logits is None else (logits, False)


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
    x, is_probs = one_of(logits, probs)
    seed, key = seeds.seed_and_key(x, seed, key)
    options = (is_probs, temperature, top_k, top_p, min_p)
    args = DrawArgs(x, seed, key, step, num_samples, replace, method, check, *options)
    if return_logprobs and not is_recorded(args):
        return tuple(apply(DRAW_WITH_LOGPROBS, args))
    # As an op of their own, the log-probabilities get a gradient that does not draw again.
    samples = apply(DRAW, args)[0]
    return (
        (samples, apply(LOGPROBS, LogprobArgs(x, samples, *options))[0])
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
    array([  2.,   2., -inf, -inf])

    The filters apply in this order. Each is a number, or one for each row with as many axes as the
    batch. None turns it off, for a row too.
    Among equal classes the lower id counts as the likelier, so top-k keeps exactly `k`. A bad
    option that is traced makes its row NaN.

    Args:
        logits: Classes on the last axis. NaN and +inf stay, for `categorical` to refuse.
        temperature: Divides the logits. 0 keeps only the first maximum, unscaled.
        top_k: Keeps this many of the likeliest classes. 0 or -1 is off.
        top_p: Keeps the fewest of the likeliest classes whose mass reaches this. 1 is off.
        min_p: Keeps the classes with `p >= min_p * max(p)`. 0 is off.
    """
    return apply(FILTER, FilterArgs(logits, temperature, top_k, top_p, min_p))[0]


def _describe_draw(args: DrawArgs, route: Route, with_logprobs: bool = False) -> Batch:
    x = checks.read_data(args.x, args.is_probs)
    args = checks.without_empty_lists(args, x.shape[:-1])
    draws = checks.read_draws(args.num_samples, args.replace, args.method)
    batch, count, probs, check = x.shape[:-1], draws.samples, args.is_probs, bool(args.check)
    if count is not None:
        checks.refuse_too_many(x, count)
    options = checks.read_options(x, probs, args, check)
    arrays, form, ranks = seeds.read_seeds(args, batch, route)
    steps = checks.steps_for(options, x, route, may_retry=check and count in (None, 1))
    verify = functools.partial(checks.verify, x, options, probs, None if args.replace else count)
    describe = functools.partial(_describe_draw, with_logprobs=with_logprobs)
    call = Call(
        sample.categorical,
        (x, *options, *arrays),
        (form, probs, steps, draws, check),
        check=retrying(verify, describe, args) if check else None,
        output_sharding=(*range(x.ndim - 1), None),
    )
    row = () if count is None else (count,)
    found = Batch(call, x, batch, (1, 0, 0, 0, 0, *ranks), [(row, _checks.INT64)])
    found.is_slow_to_compile = options.has_cut
    if with_logprobs:
        static = (checks.steps_for(options, x, route), *call.static)
        found.call, found.in_stages = (
            call._replace(kernel=_with_logprobs, static=static),
            _in_stages,
        )
        found.results = [*found.results, (row, _checks.at_least_float32(x.dtype))]
    return found


def _add_logprobs(x: jax.Array, *rest: Any) -> tuple[jax.Array, ...]:
    *arrays, samples, probs, steps, check = rest
    results = (samples, *distribution.logprobs(x, *arrays, samples, probs, steps))
    return (*results, sample.survey(x, samples, probs)) if check else results


def _with_logprobs(x: jax.Array, *rest: Any) -> tuple[jax.Array, ...]:
    *arrays, filtering, form, probs, steps, draws, check = rest
    (samples,) = sample.categorical(x, *arrays, form, probs, steps, draws, False)
    return _add_logprobs(x, *arrays[:4], samples, probs, filtering, check)


def _in_stages(call: Call, rows: int) -> Call:
    """The draw has the program that it has without log-probabilities, and so rounds alike."""
    filtering, form, probs, steps, draws, check = call.static
    draw = pack(Call(sample.categorical, call.arrays, (form, probs, steps, draws, False)))
    shape = (rows,) if draws.samples is None else (rows, draws.samples)
    arrays = (*call.arrays[:5], Output(shape, _checks.INT64, draw, 0))
    return call._replace(kernel=_add_logprobs, arrays=arrays, static=(probs, filtering, check))


def _plan_draw(args: DrawArgs, route: Route, with_logprobs: bool = False) -> Planned:
    batch = _describe_draw(args, route, with_logprobs)
    if route is Route.TRACE and args.check:
        count = checks.read_draws(args.num_samples, args.replace, args.method).samples
        if count is None or (type(count) is int and count > 0):
            checks.refuse_before_tracing(batch.data, args.is_probs, None if args.replace else count)
    return planned(batch, route)


def _draw_specs(args: DrawArgs, with_logprobs: bool = False) -> list[Spec]:
    x = checks.read_data(args.x, args.is_probs)
    count = checks.read_draws(args.num_samples, args.replace, args.method).samples
    shape = x.shape[:-1] if args.num_samples is None else (*x.shape[:-1], count)
    dtypes = (_checks.INT64, _checks.at_least_float32(x.dtype))
    return [Spec(shape, dtype) for dtype in dtypes[: 1 + with_logprobs]]


def _assert_drawn(args: DrawArgs, results: Any) -> tuple[Any, str] | None:
    complaint = "A row has NaN, +inf, a negative weight, no mass, too few classes or a bad option."
    return ((results[0] >= 0).all(), complaint) if args.check else None


def _describe_logprobs(args: LogprobArgs, route: Route) -> Batch:
    x = checks.read_data(args.x, args.is_probs)
    args = checks.without_empty_lists(args, x.shape[:-1])
    options = checks.read_options(x, args.is_probs, args, False)
    call = Call(
        distribution.logprobs,
        (x, *options, args.samples),
        (args.is_probs, checks.steps_for(options, x, route)),
        output_sharding=(*range(x.ndim - 1), None),
    )
    row = args.samples.shape[x.ndim - 1 :]
    results = [(row, _checks.at_least_float32(x.dtype))]
    return Batch(call, x, x.shape[:-1], (1, 0, 0, 0, 0, len(row)), results)


def _logprob_specs(args: LogprobArgs) -> list[Spec]:
    x = checks.read_data(args.x, args.is_probs)
    return [Spec(args.samples.shape, _checks.at_least_float32(x.dtype))]


def _describe_filter(args: FilterArgs, route: Route) -> Batch:
    x = checks.read_data(args.logits, probs=False)
    args = checks.without_empty_lists(args, x.shape[:-1])
    options = checks.read_options(x, False, args, True)
    call = Call(
        distribution.filter_logits,
        (x, *options),
        (checks.steps_for(options, x, route),),
        output_sharding=tuple(range(x.ndim)),
    )
    results = [(x.shape[-1:], _checks.at_least_float32(x.dtype))]
    return Batch(call, x, x.shape[:-1], (1, 0, 0, 0, 0), results)


def _plan_filter(args: FilterArgs, route: Route) -> Planned:
    batch = _describe_filter(args, route)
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
