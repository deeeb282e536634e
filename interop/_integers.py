"""Runs a function on 64-bit integers, with the floats and random draws of JAX's 32-bit mode."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from interop import _private_jax
from interop._memory import DTYPES

Function = Callable[..., tuple[Any, ...]]

_NARROWED = {DTYPES["float64"]: DTYPES["float32"], DTYPES["complex128"]: DTYPES["complex64"]}


def call_with_wide_integers(fn: Function, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """`fn(*arrays)` with JAX's 32-bit defaults if that keeps the integers whole."""
    with _private_jax.explicit_x64_only() if _suits_32_bits(fn, arrays) else _wide(fn, arrays):
        results = fn(*arrays)
    with jax.enable_x64(True):
        return tuple(y.astype(_NARROWED[y.dtype]) if y.dtype in _NARROWED else y for y in results)


def _suits_32_bits(fn: Function, arrays: Sequence[Any]) -> bool:
    # Those defaults would cut the function's own constants. It may not trace in 64-bit mode at all.
    with contextlib.suppress(TypeError), jax.enable_x64(True):
        if any(map(_is_large_integer, _constants(_traced(fn, arrays)))):
            return False
    try:
        with _private_jax.explicit_x64_only():
            return not _draws_64_bits(_traced(fn, arrays))
    except (NotImplementedError, OverflowError, TypeError):
        return False  # That mode lacks some operations, such as the maximum in JAX 0.10.


@contextlib.contextmanager
def _wide(fn: Function, arrays: Sequence[Any]) -> Iterator[None]:
    with jax.enable_x64(True):
        if _draws_64_bits(_traced(fn, arrays)):
            raise TypeError(
                "The wrapped function's 64-bit integers would change its random draws. Pass them "
                "as int32, or give the draws and their arguments 32-bit dtypes."
            )
        yield


def _traced(fn: Function, arrays: Sequence[Any]) -> core.ClosedJaxpr:
    return jax.make_jaxpr(lambda *inputs: fn(*inputs))(*arrays)


def _draws_64_bits(traced: core.ClosedJaxpr) -> bool:
    return "bit_width=64" in str(traced)


def _constants(traced: Any) -> Iterator[Any]:
    yield from getattr(traced, "consts", ())
    for equation in traced.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, core.Literal))
        # JAX's own helpers, such as `_randint`, choose their constants by the mode.
        if not str(equation.params.get("name")).startswith("_"):
            for inner in jax.tree.leaves(dict(equation.params)):
                yield from _constants(inner) if hasattr(inner, "eqns") else ()


def _is_large_integer(constant: Any) -> bool:
    if isinstance(constant, jax.core.Tracer) or getattr(constant, "dtype", int) not in (int, "u8"):
        return False
    values = np.asarray(constant)
    return values.dtype.kind in "iu" and bool((values.astype(np.int32) != values).any())
