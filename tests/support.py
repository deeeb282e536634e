"""Helpers that the tests share."""

import os
import socket
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
import quick_compiles
from harness import ROOT, native
from harness.native import BFLOAT16, values

from interop._adapters import numpy as numpy_adapter
from interop._compile import Program
from interop._dispatch import apply
from interop._launch import launcher, xla
from interop._launch.program import DeviceProgram
from interop._memory import KNOWN

DTYPES = [
    np.dtype(name) for name in ["?", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
] + [BFLOAT16]


device = "cpu"
"""Where `tensor` puts things."""


def slow(*values, needs=()):
    """A case that runs only under `-m slow`. A quicker one must cover the same code."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.needs(*needs)])


def tensor(framework, array):
    if framework != "numpy" and not native.reaches(framework, device):
        pytest.skip(f"{framework} cannot reach the GPU")
    return native.tensor(framework, array, device)


def move_to(monkeypatch, target, frameworks):
    """Makes a test's tensors on `target`, and runs its calls on NumPy arrays there too."""
    monkeypatch.setattr(sys.modules[__name__], "device", target)
    carrier = "torch" if "torch" in frameworks and native.reaches("torch", target) else "jax"

    def carried(op, given, on_host=numpy_adapter.apply):
        def is_movable(x):
            return type(x) is np.ndarray and x.dtype in KNOWN and x.ndim

        if not is_movable(given[0]):
            return on_host(op, given)
        moved = [tensor(carrier, x) if is_movable(x) else x for x in given]
        with jax.enable_x64(carrier == "jax" and op.x64):
            return [np.array(values(result)) for result in apply(op, moved)]

    monkeypatch.setattr(numpy_adapter, "apply", carried)


def use_gpu_branches_on_the_device_path(monkeypatch):
    monkeypatch.setattr(DeviceProgram, "_settings", lambda self, _: Program._settings(self, "gpu"))


def spy_on_programs(monkeypatch):
    """A list that gets each program that the device path runs, in either way."""
    seen, by_xla, by_launcher = [], xla.run, launcher.run
    monkeypatch.setattr(xla, "run", lambda *args: seen.append(args[0]) or by_xla(*args))
    monkeypatch.setattr(launcher, "run", lambda *args: seen.append(args[1]) or by_launcher(*args))
    return seen


def random_bits(rng, shape, dtype):
    """Any bit pattern at all: NaNs with payloads, infinities and subnormals among them."""
    dtype = np.dtype(dtype)
    if dtype == bool:
        return np.asarray(rng.random(shape) < 0.5)
    raw = np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype)
    return raw.reshape(shape).copy()


def assert_same(actual, expected, framework=None):
    """Equal in shape, dtype and every bit."""
    if framework:
        assert native.name_of(actual) == framework
    actual, expected = values(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("equal values, but different bits")


def assert_indices(actual, expected, framework):
    dtype = np.int32 if framework == "jax" else np.int64
    assert_same(actual, np.asarray(expected, dtype), framework)


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = values(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), tolerance, tolerance)


def gradients(framework, fn, arrays, cotangent):
    inputs = [tensor(framework, array) for array in arrays]
    return [
        values(g) for g in native.pull_back(framework, fn, inputs, tensor(framework, cotangent))
    ]


def numeric_gradient(fn, x, cotangent, step=1e-6):
    x = x.astype(np.float64)
    found = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = step
        found[index] = ((fn(x + nudge) - fn(x - nudge)) * cotangent).sum() / (2 * step)
    return found


def layouts(framework, array):
    """Tensors with the values of `array`, of three axes, in each layout that the framework has."""
    made = {"plain": tensor(framework, array)}
    if framework in ("jax", "tensorflow"):
        return made
    turned = tensor(framework, array.transpose(2, 1, 0))
    made["transposed"] = (
        turned.permute(2, 1, 0) if framework == "torch" else turned.transpose((2, 1, 0))
    )
    made["stepped"] = tensor(framework, array.repeat(2, 1))[:, ::2]
    made["offset"] = tensor(framework, np.concatenate([array[:1], array]))[1:]
    if framework != "torch":
        made["reversed"] = tensor(framework, array[:, ::-1])[:, ::-1]
    if framework == "torch" and array.dtype == np.float32:
        made["negated"] = tensor(framework, (-1j * array).astype(np.complex64)).conj().imag
    if framework == "torch" and array.dtype.kind == "c":
        made["conjugated"] = tensor(framework, array.conj()).conj()
    if framework == "numpy":
        made["read-only"] = np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
        odd = bytearray(b"\0" + array.tobytes())
        made["unaligned"] = np.frombuffer(odd, array.dtype, offset=1).reshape(array.shape)
        if array.dtype != BFLOAT16:
            made["big-endian"] = array.astype(array.dtype.newbyteorder(">"))
    return made


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*command, status=0, timeout=300, uses_tensorflows_xla=False, **environment):
    """Runs Python in a new process, and returns all that it printed."""
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "scripts", os.environ.get("PYTHONPATH", ROOT))))
    environment = ({} if uses_tensorflows_xla else quick_compiles.for_child()) | environment
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": paths, "COLUMNS": "200", **environment},
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def run_code(code, **options):
    return run("-c", textwrap.dedent(code), **options)
