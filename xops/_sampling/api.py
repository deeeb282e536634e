"""`categorical` and `filter_logits`, and their plans."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from interop._extend import (
    Array,
    Call,
    Op,
    Spec,
    Tensor,
    apply,
    entry_point,
    fetch,
    is_recorded,
    publish,
    run_on_cpu,
)
from xops import _checks
from xops._sampling import checks, cpu, distribution, sample, seeds
from xops._sampling.batching import Options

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
        seed: An integer, or one for each row, whose draw then depends on no other row. With
            neither this nor `key`, the global generator of the input's framework gives one.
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
    key = seeds.key_for(x, seed, key)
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

    The filters apply in this order. Each is a number or one for each row, and None turns it off.
    Classes that tie with the last one kept are kept too.

    Args:
        logits: Classes on the last axis. NaN and +inf stay, for `categorical` to refuse.
        temperature: Divides the logits. 0 keeps only the first maximum, unscaled.
        top_k: Keeps this many of the likeliest classes. 0 is off.
        top_p: Keeps the fewest of the likeliest classes whose mass reaches this. 1 is off.
        min_p: Keeps the classes with `p >= min_p * max(p)`. 0 is off.
    """
    return apply(FILTER, FilterArgs(logits, temperature, top_k, top_p, min_p))[0]


def _plan_draw(args: DrawArgs, with_logprobs: bool = False, first_row: Array = None) -> Call:
    x = checks.read_data(args.x, args.is_probs)
    batch = x.shape[:-1]
    count = checks.read_count(args.num_samples, args.replace, args.method)
    if count is not None:
        checks.refuse_too_many(x, count)
    options, given = checks.read_options(x, args.is_probs, args, args.check)
    if args.key is None:
        seed, seed_in_words = seeds.read_integers("seed", args.seed, batch)
    else:
        seed, seed_in_words = seeds.read_key(args.key, batch)
    step, step_in_words = seeds.read_integers("step", args.step, batch)
    draws = sample.Draws(count, bool(args.replace), args.method, seed_in_words, step_in_words)
    distinct = None if args.replace else count
    return Call(
        sample.categorical,
        (x, seed, step, first_row, *options),
        (given, draws, with_logprobs, bool(args.check)),
        check=functools.partial(checks.verify, x, options, args.is_probs, distinct)
        if args.check
        else None,
        output_sharding=(*range(x.ndim - 1), None),
    )


def _draw_with_logprobs_on_cpu(args: DrawArgs) -> list[Array]:
    """Two programs, so that XLA rounds the draw as it does without the log-probabilities."""
    (samples,) = cpu.draw(_plan_draw(args))
    options = {name: getattr(args, name) for name in ("is_probs", *Options._fields)}
    return [samples, *run_on_cpu(_plan_logprobs(LogprobArgs(args.x, samples, **options)))]


def _draw_specs(args: DrawArgs, with_logprobs: bool = False) -> list[Spec]:
    x = checks.read_data(args.x, args.is_probs)
    count = checks.read_count(args.num_samples, args.replace, args.method)
    shape = x.shape[:-1] if args.num_samples is None else (*x.shape[:-1], count)
    dtypes = (_checks.INT64, _checks.at_least_float32(x.dtype))
    return [Spec(shape, dtype) for dtype in dtypes[: 1 + with_logprobs]]


def _assert_drawn(args: DrawArgs, results: Any) -> tuple[Any, str] | None:
    complaint = "A row has NaN, +inf, a negative weight, no mass, too few classes or a bad option."
    return ((results[0] >= 0).all(), complaint) if args.check else None


def _plan_logprobs(args: LogprobArgs) -> Call:
    x = checks.read_data(args.x, args.is_probs)
    options, given = checks.read_options(x, args.is_probs, args, check=False)
    sharding = (*range(x.ndim - 1), None)
    return Call(
        distribution.logprobs, (x, *options, args.samples), (given,), output_sharding=sharding
    )


def _logprob_specs(args: LogprobArgs) -> list[Spec]:
    x = checks.read_data(args.x, args.is_probs)
    return [Spec(args.samples.shape, _checks.at_least_float32(x.dtype))]


def _plan_filter(args: FilterArgs) -> Call:
    logits = checks.read_data(args.logits, probs=False)
    options, given = checks.read_options(logits, False, args, check=True)
    sharding = tuple(range(logits.ndim))
    return Call(distribution.filter_logits, (logits, *options), (given,), output_sharding=sharding)


def _eager_filter(args: FilterArgs) -> Call:
    call = _plan_filter(args)
    checks.refuse_bad_options(Options(*call.arrays[1:]))
    return call


def _filter_specs(args: FilterArgs) -> list[Spec]:
    logits = checks.read_data(args.logits, probs=False)
    return [Spec(logits.shape, _checks.at_least_float32(logits.dtype))]


def _local_rows(args: Any, local: Callable[[Any], Any]) -> Any:
    """`args` with this process's part of all that has one value for each row."""
    per_row = {"key": 2, "seed": 1, "step": 1, "samples": 1, **dict.fromkeys(Options._fields, 1)}
    given = {name: value for name, value in args._asdict().items() if name in per_row}
    return args._replace(
        **{n: local(v) for n, v in given.items() if _checks.rank_of(v) >= per_row[n]}
    )


def _draw_on_rows(args: DrawArgs, local: Any, first_row: int) -> tuple[Op, Any] | None:
    # With one seed, each row's stream is set by its place in the whole batch.
    first = np.array(first_row * math.prod(args.x.shape[1:-1]), np.uint32)
    return (DRAW_FROM_ROW, (*_local_rows(args, local), first)) if args.x.ndim > 1 else None


def _logprobs_on_rows(args: LogprobArgs, local: Any, first_row: int) -> tuple[Op, Any] | None:
    return (LOGPROBS, _local_rows(args, local)) if args.x.ndim > 1 else None


def _filter_on_rows(args: FilterArgs, local: Any, first_row: int) -> tuple[Op, Any] | None:
    return (FILTER, _local_rows(args, local)) if args.logits.ndim > 1 else None


DRAW = publish(
    Op(
        "categorical",
        DrawArgs,
        _plan_draw,
        _draw_specs,
        indices=(0,),
        cpu=lambda args: cpu.draw(_plan_draw(args)),
        on_rows=_draw_on_rows,
        runtime_assert=_assert_drawn,
    )
)
DRAW_WITH_LOGPROBS = publish(
    dataclasses.replace(
        DRAW,
        name="categorical_with_logprobs",
        plan=functools.partial(_plan_draw, with_logprobs=True),
        abstract_eval=functools.partial(_draw_specs, with_logprobs=True),
        cpu=_draw_with_logprobs_on_cpu,
    )
)
DRAW_FROM_ROW = publish(
    Op(
        "categorical_from_row",
        lambda *values: (DrawArgs(*values[:-1]), values[-1]),
        lambda pair: _plan_draw(pair[0], first_row=fetch(pair[1])),
        lambda pair: _draw_specs(pair[0]),
    )
)
LOGPROBS: Op = publish(
    Op(
        "logprobs",
        LogprobArgs,
        _plan_logprobs,
        _logprob_specs,
        ("x", "temperature"),
        on_rows=_logprobs_on_rows,
    )
)
FILTER: Op = publish(
    Op(
        "filter_logits",
        FilterArgs,
        _plan_filter,
        _filter_specs,
        ("logits", "temperature"),
        eager=_eager_filter,
        on_rows=_filter_on_rows,
    )
)
