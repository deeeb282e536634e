"""The filtered distribution: `filter_logits`, and the log-probabilities of draws."""

from typing import Any

import numpy as np

from interop._extend import Call, Op, Spec, Tensor, apply, entry_point, is_float, publish, run_call
from xops import _checks
from xops._sampling import distribution as kernels
from xops._sampling.options import read_data, read_options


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
    return apply(FILTER, logits, temperature, top_k, top_p, min_p)[0]


def in_normal_range(probs: np.ndarray) -> np.ndarray:
    """Rows of tiny weights scaled up, since XLA on the CPU reads subnormal numbers as 0."""
    if not probs.size or not is_float(probs.dtype) or probs.dtype == np.float16:
        return probs
    dtype = _checks.at_least_float32(probs.dtype)
    small = np.finfo(dtype).tiny * 2.0**64
    # Most batches are cleared by their first column.
    if probs[..., 0].min() >= small:
        return probs
    tiny = probs.max(-1, keepdims=True) < small
    return probs * np.where(tiny, 2.0**100, 1).astype(dtype) if tiny.any() else probs


def _plan_filter(logits: Any, *given: Any) -> Call:
    logits = read_data(logits, probs=False)
    options, data = read_options(logits, False, given, check=True)
    output_sharding = tuple(range(logits.ndim))
    return Call(kernels.filter_logits, (logits, *options), (data,), output_sharding=output_sharding)


def _filtered(logits: Any, *given: Any) -> list[Spec]:
    logits = read_data(logits, probs=False)
    return [Spec(logits.shape, _checks.at_least_float32(logits.dtype))]


def _plan_logprobs(x: Any, samples: Any, probs: bool, *given: Any) -> Call:
    x = read_data(x, probs)
    options, data = read_options(x, probs, given, check=False)
    output_sharding = (*range(x.ndim - 1), None)
    return Call(kernels.logprobs, (x, samples, *options), (data,), output_sharding=output_sharding)


def _logprobs(x: Any, samples: Any, probs: bool, *given: Any) -> list[Spec]:
    return [Spec(samples.shape, _checks.at_least_float32(read_data(x, probs).dtype))]


def _logprobs_on_host(x: Any, samples: Any, probs: bool, *given: Any) -> list[np.ndarray]:
    x = in_normal_range(read_data(x, probs)) if probs else x
    return run_call(_plan_logprobs(x, samples, probs, *given))


FILTER = publish(Op("filter_logits", _plan_filter, _filtered, wrt=lambda *args: (0, 1)))
LOGPROBS = publish(
    Op("logprobs", _plan_logprobs, _logprobs, wrt=lambda *args: (0, 3), cpu=_logprobs_on_host)
)
