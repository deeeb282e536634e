"""Each framework through its own interface alone, so that checks of xops do not rest on xops."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

NAMES = ("numpy", "jax", "torch", "paddle", "tensorflow")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


@functools.cache
def load(name: str) -> Any:
    module = _load_paddle() if name == "paddle" else importlib.import_module(name)
    # Otherwise each full collection walks the framework's million objects, in mid-measurement.
    gc.freeze()
    return module


def _load_paddle() -> Any:
    # Paddle's import sets OMP_NUM_THREADS=1, which would slow the others, and turns logging up.
    had_threads, level = "OMP_NUM_THREADS" in os.environ, logging.root.level
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        paddle = importlib.import_module("paddle")
    if not had_threads:
        del os.environ["OMP_NUM_THREADS"]
    logging.root.setLevel(level)
    return paddle


def reaches(name: str, device: str) -> bool:
    if device == "cpu":
        return True
    module = load(name)
    if name == "jax":
        return jax.default_backend() == "gpu"
    if name == "torch":
        return bool(module.cuda.is_available())
    if name == "paddle":
        return bool(module.is_compiled_with_cuda() and module.device.cuda.device_count())
    return name == "tensorflow" and bool(module.config.list_physical_devices("GPU"))


def tensor(name: str, array: Any, device: str = "cpu") -> Any:
    """A copy of `array` in memory that the framework allocated. `device` is "cpu" or "gpu"."""
    array, module = np.array(array, order="C"), load(name)
    if name == "jax":
        with jax.enable_x64(True):
            return jax.device_put(array, jax.local_devices(backend=device)[0]).block_until_ready()
    if name == "torch":
        half = array.dtype == BFLOAT16
        made = module.from_numpy(array.view(np.int16) if half else array)
        made = made.to("cuda" if device == "gpu" else "cpu", copy=True)
        return made.view(module.bfloat16) if half else made
    if name == "paddle":
        bits = array.view(np.uint16) if array.dtype == BFLOAT16 else array
        return module.to_tensor(bits, place=device)
    if name == "tensorflow":
        with module.device(f"/{device.upper()}:0"):
            return module.identity(module.constant(array))
    return array


def name_of(x: Any) -> str:
    if isinstance(x, jax.Array):
        return "jax"
    roots = {base.__module__.split(".")[0] for base in type(x).__mro__}
    return next(name for name in NAMES if name in roots)


def device_of(x: Any) -> str:
    name = name_of(x)
    where = "cpu" if name == "numpy" else x.place if name == "paddle" else x.device
    return "cpu" if "cpu" in str(where).lower() else "gpu"


def values(x: Any) -> np.ndarray:
    name = name_of(x)
    if name == "torch" and x.dtype == load(name).bfloat16:
        return x.detach().view(load(name).int16).numpy(force=True).view(BFLOAT16)
    if name == "torch":
        return x.numpy(force=True)
    if name == "paddle":
        array = x.numpy() if x.is_contiguous() else x.detach().clone().numpy()
        return array.view(BFLOAT16) if x.dtype == load(name).bfloat16 else array
    return np.asarray(x.numpy() if name == "tensorflow" else x)


def waiter(name: str, device: str) -> Callable[[Any], object]:
    """A function that returns once the given result is complete."""
    module = load(name)
    if name == "jax":
        return jax.block_until_ready
    if device == "cpu":
        return id
    if name == "tensorflow":
        return lambda _: module.test.experimental.sync_devices()
    return lambda _: (module.cuda if name == "torch" else module.device).synchronize()


def pull_back(name: str, fn: Callable[..., Any], inputs: Sequence[Any], cotangent: Any) -> Any:
    """The gradients of `sum(fn(*inputs) * cotangent)`, in the framework's own tensors."""
    module = load(name)
    if name == "jax":
        conjugate = jax.numpy.conj if cotangent.dtype.kind == "c" else lambda x: x
        return [conjugate(g) for g in jax.vjp(fn, *inputs)[1](conjugate(cotangent))]
    if name == "tensorflow":
        with module.GradientTape() as tape:
            tape.watch(list(inputs))
            result = fn(*inputs)
        found = tape.gradient(result, list(inputs), cotangent)
        return [module.convert_to_tensor(gradient) for gradient in found]
    leaves = [x.detach() for x in inputs]
    if name == "torch":
        return module.autograd.grad(fn(*(x.requires_grad_() for x in leaves)), leaves, cotangent)
    for leaf in leaves:
        leaf.stop_gradient = False
    return module.grad(fn(*leaves), leaves, cotangent)


def version(name: str) -> str:
    return str(load(name).__version__)
