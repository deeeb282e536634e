"""Cases of `expand`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from harness import machine, native

import xops
from benchmarks import expand_peers as peers
from benchmarks.cases import (
    Case,
    Entry,
    Settings,
    Target,
    equals,
    label,
    ours,
    replayed,
    write_floor,
)

SMALL, LARGE, SINGLE = (8, 50, 80), (32, 128, 384), (1, 100, 384)
# A result of 1 GB, and one so small that only the crossing counts.
HUGE, TINY = (128, 192, 1024), (2, 16, 8)
# Results of about 0.1, 5 and 18 MB.
BETWEEN = ((1, 32, 80), (8, 100, 128), (16, 100, 256))
# Beyond these many tokens a loop takes too much of the run. Elsewhere it is 500.
_LONGEST_LOOP = {"torch": 5000}

_ANY = "the fastest form in any framework"
_TORCH = "the fastest torch form"
_ROUND_TRIP = "DLPack round trip through jit"


def inputs(settings: Settings, shape: Sequence[int], dtype: Any = None) -> tuple[Any, Any]:
    return settings.normal(shape, dtype=dtype), np.random.default_rng(1).integers(1, 20, shape[:2])


def on_device(settings: Settings, name: str, x: np.ndarray, d: np.ndarray) -> list[Any]:
    counts = d.astype(np.int32) if name == "jax" else d
    return [native.tensor(name, array, settings.device) for array in (x, counts)]


def _forward(
    settings: Settings, shape: Sequence[int], targets: Sequence[Target], dtype: Any = None
) -> Case:
    x, d = inputs(settings, shape, dtype)
    expected = xops.reference.expand(x, d)

    def entries(name: str) -> Iterator[Entry]:
        args = on_device(settings, name, x, d)
        yield ours(xops.expand, lambda op: op(*args))
        for title, fn in peers.regulators(name).items():
            if title != peers.LOOP or (d.size <= _LONGEST_LOOP.get(name, 500) and x.itemsize > 2):
                yield Entry(title, functools.partial(fn, *args))
        yield from write_floor(name, settings.device, expected.nbytes)

    title = f"expand {label(shape, x.dtype)}"
    return Case(title, entries, equals(expected), expected.nbytes, targets)


def _by_size(settings: Settings, targets: Mapping[Any, list[Target]]) -> Iterator[Case]:
    """The sizes that have `targets` get a full race, and those between them a brief one."""
    for shape in sorted([*targets, *BETWEEN], key=math.prod):
        case = _forward(settings, shape, targets.get(shape, ()))
        if shape not in targets:
            entries = functools.partial(_contenders, case.entries)
            case = dataclasses.replace(case, entries=entries, is_brief=True)
        yield dataclasses.replace(case, series="expand")


def _contenders(entries: Callable[[str], Iterable[Entry]], name: str) -> Iterator[Entry]:
    names = ("xops", peers.BEST, *[peers.IDIOM] * (name in ("numpy", "torch")))
    return (entry for entry in entries(name) if entry.name in names)


def _with_backward(settings: Settings, shape: Sequence[int], targets: Sequence[Target]) -> Case:
    x, d = inputs(settings, shape)
    cotangent = settings.normal((shape[0], d.sum(1).max(), shape[2]))
    expected = xops.reference.pool_by_duration(cotangent, d, reduce="sum")

    def entries(name: str) -> Iterator[Entry]:
        if name == "numpy":
            return
        data, counts = on_device(settings, name, x, d)
        given = native.tensor(name, cotangent, settings.device)
        # A framework's first backward pass imports much, which is no contestant's cost.
        native.pull_back(name, lambda x: x + x, [data], data)

        def both(fn: peers.Regulator) -> Any:
            return native.pull_back(name, lambda x: fn(x, counts), [data], given)[0]

        yield ours(xops.expand, both)
        yield Entry(peers.BEST, functools.partial(both, peers.regulators(name)[peers.BEST]))

    title = f"expand {label(shape, x.dtype)}, forward and backward"
    return Case(title, entries, equals(expected, 1e-4), 2 * cotangent.nbytes, targets)


def _ragged(
    settings: Settings, count: int, racing: Sequence[str], targets: Sequence[Target]
) -> Case:
    rng, pool = np.random.default_rng(2), settings.normal((16, 200, 256))
    batches = [(pool[:, :t], rng.integers(0, 12, (16, t))) for t in rng.integers(20, 201, count)]

    def entries(name: str) -> Iterator[Entry]:
        if name not in racing:
            return
        data = {x.shape: on_device(settings, name, x, d)[0] for x, d in batches}
        placed = [(data[x.shape], native.tensor(name, d, settings.device)) for x, d in batches]
        wait = native.waiter(name, settings.device)

        def epoch(fn: peers.Regulator) -> Any:
            for x, d in placed[:-1]:
                wait(fn(x, d))
            return fn(*placed[-1])

        if name == "torch":
            xops.clear_cache()
        yield ours(xops.expand, epoch)
        # JAX's own forms would compile for every batch.
        if name != "jax":
            yield Entry(peers.BEST, functools.partial(epoch, peers.regulators(name)[peers.BEST]))

    return Case(
        f"expand, {count} ragged batches (16, T, 256)",
        entries,
        equals(xops.reference.expand(*batches[-1])),
        sum(16 * 256 * int(d.sum(1).max()) * x.itemsize for x, d in batches),
        targets,
        most_compiles=20,
        calls=count,
    )


def _channels_first(settings: Settings, shape: Sequence[int], backward: bool) -> Case:
    x, d = inputs(settings, shape)
    x = x.transpose(0, 2, 1)
    frames = expected = xops.reference.expand(x, d, axis=-1)
    if backward:
        expected = xops.reference.pool_by_duration(frames, d, axis=-1, reduce="sum")

    def entries(name: str) -> Iterator[Entry]:
        if backward and name == "numpy":
            return
        data, counts = on_device(settings, name, x, d)
        given = native.tensor(name, frames, settings.device) if backward else None

        def run(fn: peers.Regulator) -> Any:
            if given is None:
                return fn(data, counts)
            return native.pull_back(name, lambda x: fn(x, counts), [data], given)[0]

        yield ours(xops.expand, lambda op: run(functools.partial(op, axis=-1)))
        for title, fn in peers.channels_first(name).items():
            yield Entry(title, functools.partial(run, fn))

    title = f"expand (B, C, T) = {label(x.shape, x.dtype)}" + ", forward and backward" * backward
    is_right = equals(expected, 1e-4 * backward)
    return Case(title, entries, is_right, frames.nbytes * (1 + backward), [Target(_ANY, 1)])


def _without_waiting(settings: Settings, shape: Sequence[int]) -> Case:
    """On a GPU, with a known length: called, and replayed from a CUDA graph."""
    x, d = inputs(settings, shape)
    length = int(d.sum(1).max())
    expected = xops.reference.expand(x, d)

    def entries(name: str) -> Iterator[Entry]:
        args = on_device(settings, name, x, d)
        own = ours(xops.expand, lambda op: op(*args, max_len=length, check=False))
        yield own
        if name == "torch":
            peer = functools.partial(peers.regulators(name)[peers.BEST], *args, max_len=length)
            yield from (Entry(peers.BEST, peer), replayed("xops", own.run))
            yield replayed(peers.BEST, peer)

    title = f"expand {label(shape, x.dtype)}, max_len, unchecked"
    return Case(title, entries, equals(expected), expected.nbytes, [Target(_TORCH, 1.3, "torch")])


def _crossing(settings: Settings) -> Case:
    x, d = inputs(settings, TINY)
    options: dict[str, Any] = {"max_len": 128, "check": False}
    jitted = jax.jit(functools.partial(xops.expand, **options))

    def entries(name: str) -> Iterator[Entry]:
        args = on_device(settings, name, x, d.astype(np.int32))
        yield ours(xops.expand, lambda op: op(*args, **options))
        if name == "torch":
            back = native.load(name).from_dlpack
            yield Entry(_ROUND_TRIP, lambda: back(jitted(*map(jax.dlpack.from_dlpack, args))))

    expected = xops.reference.expand(x, d, **options)
    title = f"expand {label(TINY, x.dtype)}, max_len, unchecked"
    return Case(title, entries, equals(expected), 0, [Target(_ROUND_TRIP, 1, "torch")])


def _on_the_device_path(settings: Settings, racing: Sequence[str]) -> Iterator[Case]:
    def on_gpu(factor: float) -> list[Target]:
        # The CPU copies each result once more, so its times say nothing of a GPU's.
        return [Target(_TORCH, factor, "torch")] if settings.device == "gpu" else []

    yield _crossing(settings)
    sizes = {LARGE: on_gpu(1.3)} | ({HUGE: on_gpu(1)} if settings.device == "gpu" else {})
    yield from _by_size(settings, sizes)
    yield _with_backward(settings, LARGE, on_gpu(0.7))
    yield _ragged(settings, 300, racing, on_gpu(0.7))
    if settings.device == "gpu":
        yield _without_waiting(settings, LARGE)
        yield _with_backward(settings, HUGE, on_gpu(1.5))


def cases(settings: Settings) -> Iterator[Case]:
    # Half a second a turn, so the other frameworks have a shorter race among the further cases.
    racing = ["torch"] if "torch" in settings.frameworks else settings.frameworks
    if settings.shape:
        floor = Target("the floor", 0.8 if settings.device == "gpu" else 0.6, role="floor")
        yield _forward(settings, settings.shape, [Target(_ANY, 1), floor])
        yield _with_backward(settings, settings.shape, [Target(_TORCH, 1, "torch")])
        if settings.device == "gpu":
            yield _without_waiting(settings, settings.shape)
        return
    if machine.path_on(settings.device) == "device":
        yield from _on_the_device_path(settings, racing)
        return
    loop = Target("the torch loop", 50, "torch", (peers.LOOP,))
    small = [loop, Target(_ANY, 1), Target(_TORCH, 1, "torch"), Target(f"aim: {_ANY}", 1.5)]
    floors = [Target("the floor", 0.6, role="floor"), Target("aim: the floor", 0.9, role="floor")]
    yield from _by_size(settings, {SMALL: small, LARGE: [Target(_ANY, 2), *floors]})
    yield _with_backward(settings, LARGE, [Target(_TORCH, 3, "torch")])
    yield _ragged(settings, 300, racing, [Target(_TORCH, 1, "torch")])


def further_cases(settings: Settings) -> Iterator[Case]:
    large = settings.shape or LARGE
    yield _forward(settings, (1, *large[1:]) if settings.shape else SINGLE, [Target(_ANY, 1)])
    yield _forward(settings, large, [Target(_ANY, 1)], native.BFLOAT16)
    yield _channels_first(settings, large, backward=False)
    yield _channels_first(settings, large, backward=True)
    if not settings.shape:
        yield _ragged(settings, 50, settings.frameworks, [Target(_ANY, 1)])
