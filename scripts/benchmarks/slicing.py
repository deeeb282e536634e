"""Cases of `strided_slice` and `select`. Copies race copies, and views race views."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from harness import native

import xops
from benchmarks.cases import Case, Entry, Settings, Target, equals, label, ours, write_floor

_COPYING = "the fastest copying peer"
_ROUND_TRIP = "DLPack round trip through jit"
_VIEW = Target("torch's own indexing", 1 / 3, "torch")


def _static_paddle(x: Any, index: tuple[Any, ...]) -> Callable[[], Any]:
    paddle = native.load("paddle")

    def sliced(x: Any) -> Any:
        return x[index]

    static = paddle.jit.to_static(sliced, full_graph=True, backend=None)
    return lambda: static(x)


def _copiers(name: str, x: Any, index: tuple[Any, ...]) -> Iterator[Entry]:
    module, jitted = native.load(name), jax.jit(lambda x: x[index])
    if name == "numpy":
        yield Entry("index + copy", lambda: x[index].copy())
    elif name == "torch":
        compact = module.contiguous_format
        yield Entry("index + clone", lambda: x[index].clone(memory_format=compact))
        yield Entry(_ROUND_TRIP, lambda: module.from_dlpack(jitted(jax.dlpack.from_dlpack(x))))
    elif name == "paddle":
        yield Entry("dynamic: index + contiguous", lambda: x[index].contiguous())
        yield Entry("static", _static_paddle(x, index))
    else:
        yield (
            Entry("plain jit", lambda: jitted(x))
            if name == "jax"
            else Entry("index", lambda: x[index])
        )


def _case(
    settings: Settings,
    title: str,
    shape: Sequence[int],
    op: Callable[..., Any],
    arguments: Sequence[Any],
    index: tuple[Any, ...],
    copy: bool,
    *targets: Target,
) -> Case:
    array = settings.normal(shape)
    expected = array[index]

    def entries(name: str) -> Iterator[Entry]:
        if not copy and name in ("jax", "tensorflow"):
            return
        x = native.tensor(name, array, settings.device)
        yield ours(op, lambda fn: fn(x, *arguments, copy=copy))
        if copy:
            yield from _copiers(name, x, index)
            yield from write_floor(name, settings.device, expected.nbytes)
        else:
            yield Entry("index", lambda: x[index])

    series = f"{title}, copy" if copy else None
    title = f"{title} {label(shape, array.dtype)}, {'copy' if copy else 'view'}"
    return Case(title, entries, equals(expected), expected.nbytes * copy, targets, series=series)


def _stride_two(
    settings: Settings, shape: Sequence[int], axes: int, copy: bool, *targets: Target
) -> Case:
    bounds = list(range(axes)), [0] * axes, [99999] * axes, [2] * axes
    title = "strided_slice" if axes == len(shape) else "strided_slice of rows"
    index = (np.s_[0:99999:2],) * axes
    return _case(settings, title, shape, xops.strided_slice, bounds, index, copy, *targets)


def strided_slice(settings: Settings) -> Iterator[Case]:
    if settings.shape or settings.device == "gpu":
        shape = settings.shape or (100, 200, 768)
        yield _stride_two(settings, shape, len(shape), True, Target(_COPYING, 1))
        rows = (Target(_COPYING, 1), Target("the floor", 0.8, role="floor"))
        yield _stride_two(settings, shape, 1, True, *rows)
        yield _stride_two(settings, shape, len(shape), False, _VIEW)
        return
    sizes = {(100, 20, 8): 1, (100, 200, 50): 1, (100, 200, 768): 1.5, (400, 400, 768): 1}
    for shape, factor in sizes.items():
        yield _stride_two(settings, shape, 3, True, Target(_COPYING, factor))
    for shape in ((100, 20, 8), (100, 200, 768)):
        yield _stride_two(settings, shape, 3, False, _VIEW)


def select(settings: Settings) -> Iterator[Case]:
    shape = settings.shape or (32, 50, 1, 512)
    dim = min(1, len(shape) - 1)
    entry = min(7, shape[dim] - 1)
    index = (*[slice(None)] * dim, entry)
    trip = Target("a hand-written round trip", 2, "torch", (_ROUND_TRIP,))
    for copy, targets in ((True, [trip, Target(_COPYING, 1)]), (False, [_VIEW])):
        yield _case(settings, "select", shape, xops.select, (dim, entry), index, copy, *targets)
