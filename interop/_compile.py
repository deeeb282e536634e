"""Compiles a kernel ahead of time for one device, apart from all of a caller's JAX settings."""

import contextlib
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from interop import _disk, _runtime
from interop._memory import KNOWN, WIDE, unsupported_dtype
from interop._op import Kernel

# What a program takes of the host's memory, for each character of its HLO: 12 MB for a sampler.
_BYTES_PER_CHARACTER = 24

Options = dict[str, Any]

T = TypeVar("T")

_refused: set[tuple[str, Any]] = set()
_platform = jax.make_user_context()
"""That of the program being traced, or None in a caller's trace. JAX's caches tell them apart."""


def by_platform(*, cpu: Callable[[], T], default: Callable[[], T]) -> T:
    """`lax.platform_dependent`. Where the platform is known, only its own side is traced."""
    if _platform.value is None:
        return jax.lax.platform_dependent(cpu=cpu, default=default)
    return cpu() if _platform.value == "cpu" else default()


def raise_if_out_of_memory(error: Exception) -> None:
    """Turns an allocator's failure into a `MemoryError`."""
    if "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower():
        remedy = "Use a smaller batch, or call xops.clear_cache()."
        if "tensorflow" in sys.modules:
            remedy += " TensorFlow takes a whole GPU unless TF_FORCE_GPU_ALLOW_GROWTH=true is set."
        raise MemoryError(f"xops ran out of memory ({error}). {remedy}") from error


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """A caller's strict modes are meant for the caller's own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def apart_from_caller(x64: bool) -> Iterator[None]:
    """Outside any trace, and compiled even while a caller debugs with `jax.disable_jit`."""
    with jax.core.eval_context(), jax.enable_x64(x64), jax.disable_jit(False):
        yield


def nbytes(spec: jax.ShapeDtypeStruct) -> int:
    return int(math.prod(spec.shape) * spec.dtype.itemsize)


def compiled(lowered: jax.stages.Lowered, options: Options) -> jax.stages.Compiled:
    """XLA's options come and go with its versions, so any that it refuses are left out."""
    known = dict(option for option in options.items() if option not in _refused)
    try:
        return lowered.compile(known)
    except RuntimeError as error:
        named = {option for option in known.items() if option[0] in str(error)}
        if not named:
            raise
        _refused.update(named)
        return compiled(lowered, known)


class Program:
    """`fn`, for one signature and device. Once compiled it runs at once, also inside a JAX trace.

    With a `key` that settles all of that, it is loaded from disk if it can be, and not traced.
    """

    def __init__(
        self,
        fn: Kernel,
        specs: Sequence[jax.ShapeDtypeStruct | None],
        x64: bool,
        device: jax.Device,
        key: tuple[Hashable, ...] | None = None,
    ) -> None:
        _runtime.refuse_if_forked()
        self.inputs = [spec for spec in specs if spec is not None]
        for spec in self.inputs:
            if spec.dtype not in KNOWN:
                raise unsupported_dtype(spec.dtype)
        self._body, self._specs, self._x64 = jax.jit(fn, inline=True), list(specs), x64
        self._device, self._path = device, _disk.path_for((*key, device)) if key else None
        with self._settings(device.platform):
            self._stored = _disk.load(self._path, device) if self._path else None
            outputs = self._stored[0].out_info if self._stored else self._body.eval_shape(*specs)
        self.outputs = list(outputs)

    @contextlib.contextmanager
    def _settings(self, platform: str) -> Iterator[None]:
        with (
            apart_from_caller(self._x64),
            jax.set_mesh(None),
            usual_promotion(),
            _platform(platform),
        ):
            yield

    def build(
        self, device: jax.Device, options: Options, donated: Sequence[jax.ShapeDtypeStruct] = ()
    ) -> jax.stages.Compiled:
        """XLA's executable. It takes the inputs, then memory to write each of `donated` into."""
        count, sharding = len(self._specs), jax.sharding.make_single_device_sharding(device)
        spares = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in donated]

        def xops_kernel(*arrays: Any) -> Any:
            return self._body(*arrays[:count])

        with self._settings(device.platform):
            lowered = jax.jit(
                xops_kernel,
                in_shardings=sharding,
                out_shardings=sharding,
                donate_argnums=range(count, count + len(spares)),
                # The launcher finds a GPU program's arguments by their positions.
                keep_unused=bool(spares) or device.platform != "cpu",
            ).lower(*self._specs, *spares)
            return compiled(lowered, options)

    def compile(self, options: Options, donated: Sequence[jax.ShapeDtypeStruct] = ()) -> None:
        if self._stored:
            self.executable, self.footprint = self._stored
        else:
            self.executable = self.build(self._device, options, donated)
            self.footprint = _BYTES_PER_CHARACTER * len(self.executable.as_text() or "")
            if self._path:
                _disk.store(self._path, self.executable, self.footprint)
        self._is_wide = any(spec.dtype in WIDE for spec in (*self.inputs, *donated))

    def launch(self, arrays: Sequence[Any]) -> Sequence[jax.Array]:
        if _runtime.forked:
            _runtime.refuse_if_forked()
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            with apart_from_caller(x64=True):
                return self.executable(*arrays)
        if self._is_wide:
            with jax.enable_x64(True):
                return self.executable(*arrays)
        return self.executable(*arrays)
