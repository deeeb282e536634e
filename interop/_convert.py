"""`to`: tensors from one framework, device or float type to another."""

import warnings
from typing import Any

import jax
import numpy as np

from interop import _cpu
from interop._dispatch import choose_path
from interop._frameworks import Adapter, adapter_named, adapter_of
from interop._memory import (
    KNOWN,
    WIDE,
    address_of,
    aligned_copy,
    is_float,
    unsupported_dtype,
    writable_alias,
)
from interop._op import Tensor
from interop._spelling import read_copy, read_device, read_float_type
from interop._trees import map_inside


def to(
    tree: Any,
    framework: str | None = None,
    *,
    device: Any = None,
    dtype: Any = None,
    copy: bool | None = None,
) -> Any:
    """Converts every tensor in a nest, and returns the new nest.

    >>> batch = {"mel": np.ones((2, 80)), "ids": np.arange(2), "name": "a"}
    >>> interop.to(batch, dtype="float16")["ids"].dtype
    dtype('int64')

    Args:
        tree: A tensor, or dicts, lists, tuples, dataclasses and JAX pytrees of them. Other
            leaves stay.
        framework: "numpy", "jax", "torch", "paddle" or "tensorflow". None keeps each one's own.
        device: In any framework's spelling, or "auto": this rank's GPU, or else the CPU.
        dtype: A float type for the floating-point leaves. Indices and masks keep theirs.
        copy: None shares memory where it can, False shares or raises, True always copies.

    Gradients do not cross. Never write to memory that is shared from JAX or TensorFlow.
    """
    named = None if framework is None else adapter_named(framework)
    float_type = None if dtype is None else read_float_type(dtype)
    sharing = read_copy(copy)
    narrowed = set()
    shares_host = choose_path("cpu") is _cpu.run

    def move(x: Any) -> Any:
        source = adapter_of(x)
        if source is None:
            return x
        target = named or source
        start, have = source.device(x), source.spec(x).dtype
        if device is not None:
            goal = read_device(device, target)
        else:
            goal = "cpu" if target.NAME == "numpy" else start
        want = float_type if float_type is not None and is_float(have) else have
        if sharing is False and (goal, want) != (start, have):
            raise _unshareable(target, f"it is {have} on {start}, and not {want} on {goal}")
        if want in WIDE and target.NAME == "jax" and (source is not target or want != have):
            narrowed.add(want.name)
        if source is target:
            return source.convert(x, goal, want, bool(sharing))
        if have not in KNOWN:
            raise unsupported_dtype(have)
        by_host = "numpy" in (source.NAME, target.NAME) or ("cpu" in (start, goal) and shares_host)
        with source.keeping_current_gpu(), target.keeping_current_gpu():
            through = _through_host if by_host else _through_dlpack
            return through(source, x, target, goal, want, sharing)

    moved = map_inside(move, tree)
    if narrowed and not jax.enable_x64.value:
        warnings.warn(
            f"JAX holds this {' and '.join(sorted(narrowed))} data whole, but narrows it to 32 "
            "bits at the first operation. Turn on jax_enable_x64, or cast the data first.",
            stacklevel=2,
        )
    return moved


def _unshareable(target: Adapter, reason: str) -> ValueError:
    return ValueError(
        f"copy is False, but {target.NAME} cannot share this tensor: {reason}. "
        "Pass copy=None to copy where that is needed."
    )


def _through_host(
    source: Adapter, x: Tensor, target: Adapter, goal: str, dtype: np.dtype, copy: bool | None
) -> Tensor:
    array = source.to_host(x)
    reason = target.host_refusal(array)
    if source.MUTABLE and not array.flags.writeable:
        reason = "it is read-only"
    if copy is False and array.size:
        if address_of(array) != source.layout(x)[0]:
            reason = "its memory does not hold its values as they read (sign or byte order)"
        if reason:
            raise _unshareable(target, reason)
    if copy or reason or array.dtype != dtype:
        array = aligned_copy(array, dtype)
    elif goal == "cpu" and source.device(x) == "cpu":
        array = source.share(x)
    # NumPy alone can mark the memory of JAX and TensorFlow as read-only.
    result = target.from_host(array if target.NAME == "numpy" else writable_alias(array))
    if goal == "cpu":
        return result
    result = target.convert(result, goal, dtype, False)
    # The caller may overwrite the source as soon as this returns.
    target.synchronize(result)
    return result


def _through_dlpack(
    source: Adapter, x: Tensor, target: Adapter, goal: str, dtype: np.dtype, copy: bool | None
) -> Tensor:
    result = target.adopt(source.export(source.convert(x, goal, dtype, bool(copy))))
    if copy is False and 0 not in x.shape and target.layout(result)[0] != source.layout(x)[0]:
        raise _unshareable(target, "on a GPU it must be contiguous, aligned and not lazily negated")
    return result
