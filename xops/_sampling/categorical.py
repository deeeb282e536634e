"""`categorical`: draws from logits or from probabilities."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from interop._extend import (
    Array,
    Call,
    Op,
    Spec,
    Tensor,
    apply,
    constant,
    entry_point,
    program_for,
    publish,
    remembered,
)
from xops import _checks
from xops._sampling import sample as kernels
from xops._sampling import seeds, verdicts
from xops._sampling.batching import Options
from xops._sampling.filtering import LOGPROBS, in_normal_range
from xops._sampling.options import read_data, read_options

P = ParamSpec("P")

METHODS = ("iid", "stratified", "systematic")
_CHOICE = (
    "Name the input: logits= for unnormalised log-probabilities, as a network gives them, or "
    "probs= for weights, as softmax gives them."
)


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
    samples = apply(DRAW, x, seed, key, step, num_samples, replace, method, check, *given)[0]
    return (samples, apply(LOGPROBS, x, samples, *given)[0]) if return_logprobs else samples


def _count(num_samples: Any, replace: Any, method: Any) -> Any:
    if _checks.choice("method", method, METHODS) != "iid" and not replace:
        raise ValueError(f"method is {method!r}, which needs replace=True; use method='iid'.")
    return None if num_samples is None else _checks.count("num_samples", num_samples)


def _plan(x: Any, seed: Any, key: Any, step: Any, *rest: Any) -> Call:
    num_samples, replace, method, check, probs, *given = rest
    x = read_data(x, probs)
    batch = x.shape[:-1]
    count = _count(num_samples, replace, method)
    if count is not None:
        _refuse_too_many(x, count)
    options, data = read_options(x, probs, given, check)
    seed, seed_words = (
        seeds.read_integers("seed", seed, batch) if key is None else seeds.read_key(key, batch)
    )
    step, step_words = seeds.read_integers("step", step, batch)
    draws = kernels.Draws(count, bool(replace), method, seed_words, step_words)
    distinct = None if replace else count
    return Call(
        kernels.categorical,
        (x, seed, step, *options),
        (data, draws),
        functools.partial(verdicts.verify, x, options, probs, distinct) if check else None,
        (*range(len(batch)), None),
    )


def _refuse_too_many(x: Array, count: Any) -> None:
    # The search holds two words and an index for each draw, beside the result.
    _checks.refuse_oversize((*x.shape[:-1], count), 24, x, "Lower num_samples.")
    if count >= 1 << 31:
        raise ValueError(f"num_samples is {count}, too many to index; expected under 2**31.")


def _results(x: Any, seed: Any, key: Any, step: Any, *rest: Any) -> list[Spec]:
    num_samples, replace, method, _, probs, *_ = rest
    batch, count = read_data(x, probs).shape[:-1], _count(num_samples, replace, method)
    return [Spec(batch if num_samples is None else (*batch, count), _checks.INT64)]


def _prepare(x: np.ndarray, layout: Any, *rest: Any) -> Callable[..., list[np.ndarray]]:
    """The call for data of this shape and for these options, open to any seed and step."""
    _, _, seed_shape, step_shape = layout
    key, step = (np.zeros(shape, np.uint32) for shape in (seed_shape, step_shape))
    call = _plan(x, None, key, step[..., 0], *rest)
    program, options = program_for(call.kernel, call.arrays, call.static), call.arrays[3:]
    # The caller may go on to change the arrays among the options.
    options = Options(*map(constant, options))
    num_samples, replace, method, check, probs = rest[:5]
    distinct = None if replace else _count(num_samples, replace, method)

    def draw(x: np.ndarray, seed: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
        results = program((x, seed, step, *options))
        if check:
            verdicts.verify(x, options, probs, distinct, results[0])
        return results

    return draw


def _on_host(x: Any, seed: Any, key: Any, step: Any, *rest: Any) -> list[np.ndarray]:
    probs = rest[4]
    if probs or type(x) is not np.ndarray:
        x = in_normal_range(read_data(x, probs)) if probs else read_data(x, probs)
    batch = x.shape[:-1]
    seed = (
        seeds.read_integers("seed", seed, batch) if key is None else seeds.read_key(key, batch)
    )[0]
    step = seeds.read_integers("step", step, batch)[0]
    return remembered(_prepare, x, (x.shape, x.dtype, seed.shape, step.shape), *rest)(x, seed, step)


def _runtime_assert(results: Any, *args: Any) -> tuple[Any, str] | None:
    complaint = "A row has NaN, +inf, a negative weight, no mass, too few classes or a bad option."
    return ((results[0] >= 0).all(), complaint) if args[7] else None


DRAW = publish(
    Op(
        "categorical",
        _plan,
        _results,
        wrt=lambda *args: (),
        indices=(0,),
        cpu=_on_host,
        runtime_assert=_runtime_assert,
    )
)
