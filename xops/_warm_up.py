"""`warm_up`: compiles, ahead of time, every program that an op's smaller calls can need."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from interop._extend import (
    Array,
    Op,
    ProgramKey,
    Rehearsal,
    Shape,
    adapter_of,
    dtype_name,
    fetch,
    is_recorded,
    is_symbolic,
)
from xops import _checks
from xops._durations import alignment, checks, expand, gaussian, pool, scale, search
from xops._sampling import warm_up as sampling

Sizes = tuple[int, ...]
Programs = frozenset[ProgramKey]

_DURATION_OPS: dict[Callable[..., Any], Op] = {
    expand.expand: expand.EXPAND,
    alignment.alignment: alignment.ALIGNMENT,
    pool.pool_by_duration: pool.POOL,
    gaussian.gaussian_expand: gaussian.GAUSSIAN,
    scale.scale_durations: scale.SCALE,
    search.monotonic_durations: search.SEARCH,
}

# The shape that each array has at other sizes, from its own shape, B, T, L and the data's axis.
_SIZED: dict[str, Callable[[Shape, Shape, int, int, int], Shape]] = {
    "encodings": lambda own, b, t, n, axis: checks.resized((*b, *own[len(b) :]), axis, t),
    "frames": lambda own, b, t, n, axis: checks.resized((*b, *own[len(b) :]), axis, n),
    "scores": lambda own, b, t, n, axis: (*b, n, t),
    "scale": lambda own, b, t, n, axis: tuple(map(min, own, (*b, t))),
    **dict.fromkeys(("durations", "mask"), lambda own, b, t, n, axis: (*b, t)),
    **dict.fromkeys(("token_lengths", "frame_lengths", "total"), lambda own, b, t, n, axis: b),
}


def warm_up(op: Callable[..., Any], *args: Any, **options: Any) -> int:
    """Compiles what `op` needs for this call and all smaller ones, and counts those programs.

    >>> xops.warm_up(xops.categorical, logits=np.zeros((4, 100), "float32"), seed=0)
    3

    Give the largest call that will be made: the most rows, tokens, frames, history and bias. A
    later call with the same option names, dtypes, and classes or channels then compiles nothing,
    whatever its values. If the data needs a gradient, that covers the backward pass. Nothing is
    computed, and no generator advances.

    These are other forms, with programs of their own: another device; an empty tensor; no batch
    axis; one value in place of one for each row; on a GPU, a list in place of a tensor, or data
    that starts off a 16-byte boundary; another width of mask or `num_samples`; another
    `top_logprobs`, unless there is one for each row; logits of over 1 GB.
    """
    ops = (*_DURATION_OPS, *sampling.OPS)
    if not any(op is known for known in ops):
        raise TypeError(
            f"op is {op!r}; expected one of xops's {', '.join(known.__name__ for known in ops)}. "
            "A slice has a program for each shape, so call it once instead."
        )
    bound = inspect.signature(op).bind(*args, **options)
    bound.apply_defaults()
    named = dict(bound.arguments)
    if any(map(is_symbolic, named.values())):
        raise TypeError("An argument belongs to a trace or a graph; expected tensors with values.")
    data = next((value for value in named.values() if value is not None), None)
    rehearsal = Rehearsal(data)
    if op in _DURATION_OPS:
        programs = _of_duration_op(rehearsal, _DURATION_OPS[op], named)
    else:
        programs = sampling.programs(rehearsal, sampling.OPS[op], named)
    # With `disable=None`, it shows only on a terminal.
    for _ in tqdm(rehearsal.compile(programs), op.__name__, len(programs), disable=None):
        pass
    return len(programs)


def _in_box(programs_at: Callable[[Sizes], Programs], largest: Sizes) -> Programs:
    """The programs of all sizes from 1 up to `largest`.

    No bucket shrinks as a size grows. So if a box's two corners have the same programs, so has all
    that lies between them, and otherwise it is halved.
    """
    at = functools.lru_cache(1 << 14)(programs_at)
    found: set[ProgramKey] = set()
    boxes = [((1,) * len(largest), largest)] if all(largest) else []
    while boxes:
        low, high = boxes.pop()
        found |= at(low)
        if at(low) != at(high):
            # The first axes are the shortest, and the boxes along the last are then large.
            axis = next(i for i in range(len(low)) if low[i] < high[i])
            middle = (low[axis] + high[axis]) // 2
            boxes.append((low, checks.resized(high, axis, middle)))
            boxes.append((checks.resized(low, axis, middle + 1), high))
    return frozenset(found)


def _of_duration_op(rehearsal: Rehearsal, op: Op, named: dict[str, Any]) -> Programs:
    if op is alignment.ALIGNMENT:
        named["dtype"] = dtype_name(named["dtype"] or "float32")
    elif op is pool.POOL:
        op = pool.op_for(named["frames"], named["ignore"])
    originals = op.arguments(**named)
    wanted = [i for i in op.differentiable(originals) if is_recorded([originals[i]])]
    args = op.arguments(*map(fetch, originals))
    # This makes the call's own checks too.
    result = op.result_specs(args)[0].shape
    arrays = {
        name: _checks.as_array(name, value)
        for name, value in args._asdict().items()
        if name in _SIZED and value is not None
    }
    batch, tokens, length, axis = _sizes(arrays, args, result)

    def programs_at(sizes: Sizes) -> Programs:
        *batch, tokens, length = sizes
        changes: dict[str, Any] = {"max_len": length} if "max_len" in named else {}
        for name, like in named.items():
            if name in arrays and arrays[name].ndim:
                shape = _SIZED[name](arrays[name].shape, tuple(batch), tokens, length, axis)
                changes[name] = rehearsal.zeros(like, shape, arrays[name].dtype)
            elif name != "max_len" and adapter_of(like) is not None:
                changes[name] = rehearsal.stand_in(like, getattr(args, name))
        found = rehearsal.programs(op, args._replace(**changes), wanted)
        if op.name.startswith("pool") or (wanted and op is expand.EXPAND):
            # A sum's program also depends on the longest token, in steps of 16 times.
            like, durations = named["durations"], arrays["durations"]
            for longest in _long_durations(length, durations.dtype):
                values = np.full(
                    changes.get("durations", durations).shape, longest, durations.dtype
                )
                changes["durations"] = rehearsal.stand_in(like, values)
                found |= rehearsal.programs(op, args._replace(**changes), wanted)
        return found

    return _in_box(programs_at, (*batch, tokens, length))


def _long_durations(length: int, dtype: np.dtype) -> Iterator[int]:
    most = min(length, np.iinfo(dtype).max) if dtype.kind in "iu" else length
    longest = 21
    yield min(longest, most)
    while longest < most:
        longest *= 16
        yield min(longest, most)


def _sizes(arrays: dict[str, Array], args: Any, result: Shape) -> tuple[Shape, int, int, int]:
    """The batch's shape, T, L, and the data's axis of tokens or frames."""
    if "scores" in arrays:
        *batch, length, tokens = arrays["scores"].shape
        return tuple(batch), tokens, length, 0
    durations, data = arrays["durations"], arrays.get("encodings", arrays.get("frames"))
    if data is None:
        length = result[-2] if len(result) > durations.ndim else 1
        return durations.shape[:-1], durations.shape[-1], length, 0
    if not durations.ndim:
        axis = checks.token_axis(data, args.axis)
        return data.shape[:axis], data.shape[axis], result[axis], axis
    axis = (durations.ndim - 1 if args.axis is None else int(args.axis)) % data.ndim
    length = data.shape[axis] if "frames" in arrays else result[axis]
    return durations.shape[:-1], durations.shape[-1], length, axis
