"""Cases of `interop`, and a matmul that shows what it costs not to synchronise."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from harness import cli, native

from benchmarks.cases import Case, Entry, Settings, Target, equals, label
from xops import interop


def _raw_dlpack(target: str, x: Any) -> Any:
    module = native.load(target)
    if target == "tensorflow":
        return module.experimental.dlpack.from_dlpack(x.__dlpack__())
    return jax.dlpack.from_dlpack(x) if target == "jax" else module.from_dlpack(x)


def _through_numpy(target: str, x: Any, device: str) -> Any:
    return native.tensor(target, native.values(x), device)


def _pairs(settings: Settings, size: int, text: str) -> Case:
    array = np.ones(size, settings.dtype or np.float32)
    present = [name for name in settings.frameworks if not cli.absence(name, settings.device)]

    def entries(source: str) -> Iterator[Entry]:
        # NumPy's own allocations are seldom aligned, and then are copied for JAX and TensorFlow.
        x = interop.to(native.tensor(source, array, settings.device), copy=source == "numpy")
        for target in (name for name in present if name != source):
            run = functools.partial(interop.to, x, target, copy=False)
            yield Entry(f"to {target}: xops", run, "context")
            yield Entry(
                f"to {target}: raw DLPack", functools.partial(_raw_dlpack, target, x), "context"
            )
            if array.nbytes <= 1 << 26:
                copied = functools.partial(_through_numpy, target, x, settings.device)
                yield Entry(f"to {target}: copy through NumPy", copied, "context")

    def is_right(got: np.ndarray) -> bool:
        return got.shape == array.shape and bool((got[:: 1 + size // 1000] == 1).all())

    return Case(f"to, {text}", entries, is_right)


def _to_the_card(settings: Settings) -> Case:
    array = settings.normal((1 << 26,))

    def entries(name: str) -> Iterator[Entry]:
        x = native.tensor(name, array)
        yield Entry("xops", lambda: interop.to(x, device="auto"), "xops")
        if name == "torch":
            pinned = x.pin_memory()
            yield Entry("cuda()", x.cuda)
            yield Entry("cuda() from pinned memory", pinned.cuda, "floor")

    return Case("host to device, 256 MB", entries, equals(array), array.nbytes)


def _wrapped(settings: Settings) -> Case:
    array = settings.normal((16, 16))

    def double(x: jax.Array) -> jax.Array:
        return x * 2

    wrapped, jitted = interop.wrap(double), jax.jit(double)

    def entries(name: str) -> Iterator[Entry]:
        x, module = native.tensor(name, array, settings.device), native.load(name)
        yield Entry("xops", lambda: wrapped(x), "xops")
        if name == "torch":
            yield Entry(
                "raw DLPack + jit", lambda: module.from_dlpack(jitted(jax.dlpack.from_dlpack(x)))
            )

    target = Target("a hand-written round trip", 2, "torch")
    return Case(
        f"wrap {label(array.shape, array.dtype)}", entries, equals(array + array), 0, [target]
    )


def cases(settings: Settings) -> Iterator[Case]:
    if settings.shape:
        yield _pairs(settings, int(np.prod(settings.shape)), str(settings.shape))
    else:
        itemsize = np.dtype(settings.dtype or np.float32).itemsize
        for nbytes, text in ((1 << 10, "1 KB"), (1 << 24, "16 MB"), (1 << 28, "256 MB")):
            yield _pairs(settings, nbytes // itemsize, text)
    yield _wrapped(settings)
    if settings.device == "gpu":
        yield _to_the_card(settings)


def matmul(settings: Settings) -> Iterator[Case]:
    array = settings.normal(settings.shape or (2048, 2048))

    def entries(name: str) -> Iterator[Entry]:
        for device in dict.fromkeys((settings.device, "cpu")):
            a, b = (native.tensor(name, factor, device) for factor in (array, array.T))
            run = functools.partial(type(a).__matmul__, a, b)
            yield Entry(f"{device}, synchronised", run, "context", device=device)
            yield Entry(f"{device}, not synchronised", run, "context", False, device)

    def is_right(got: np.ndarray) -> bool:
        # A GPU may multiply float32 in fewer bits.
        squares = np.square(array, dtype=np.float64).sum(1)
        return np.allclose(got.diagonal().astype(np.float64), squares, 0.02)

    yield Case(f"matmul {label(array.shape, array.dtype)}", entries, is_right)
