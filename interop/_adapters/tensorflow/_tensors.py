"""The memory of TensorFlow tensors and variables."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from interop import _dlpack
from interop._memory import (
    DTYPES,
    aligned_copy,
    is_inexact,
    row_major_refusal,
    row_major_strides,
    unsupported_dtype,
)
from interop._op import Buffer, Shape, Spec
from interop._streams import NO_STREAM, Event, Stream

NAME = "tensorflow"
MUTABLE = HAS_VIEWS = False
_SELF = sys.modules["interop._adapters.tensorflow"]

# Its DLPack has no float8.
TF_DTYPE = {dtype: tf.as_dtype(name) for name, dtype in DTYPES.items() if "float8" not in name}
_NUMPY_DTYPE = {theirs: ours for ours, theirs in TF_DTYPE.items()}
_NO_VIEWS = "TensorFlow has no views"


def owns(cls: type) -> bool:
    return issubclass(cls, (tf.Tensor, tf.Variable, tf.IndexedSlices))


def dense(x: tf.Tensor) -> tf.Tensor:
    """A variable's present value, or a sparse gradient's dense form."""
    return x if isinstance(x, tf.Tensor) else tf.convert_to_tensor(x)


def spec(x: tf.Tensor) -> Spec:
    if x.dtype not in _NUMPY_DTYPE:
        raise unsupported_dtype(x.dtype.name)
    if x.shape.rank is None:
        raise ValueError(
            "The tensor's rank is unknown; expected at least that. Give it one with "
            "tf.ensure_shape, or in the input signature."
        )
    return Spec(tuple(x.shape), _NUMPY_DTYPE[x.dtype])


def is_symbolic(x: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(x) or not tf.executing_eagerly()


def is_deterministic() -> bool:
    return is_op_determinism_enabled()


def _eager(x: tf.Tensor) -> tf.Tensor:
    x = dense(x)
    if tf.is_symbolic_tensor(x):
        raise TypeError(
            "A tensor of a TensorFlow graph has no memory; expected an eager tensor. "
            "Inside tf.function, keep the data in TensorFlow."
        )
    return x


@functools.cache
def _gpus() -> list[int]:
    """CUDA's number for each of TensorFlow's GPUs, which counts only those that are visible."""
    # Listing them fixes the choice for good.
    tf.config.list_logical_devices()
    return [
        int(gpu.name.rpartition(":")[2])
        for gpu in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(gpu) or [gpu]
    ]


def _own_number(gpu: int) -> int:
    if gpu not in _gpus():
        raise ValueError(
            f"TensorFlow cannot use cuda:{gpu}; expected one that it sees: {_gpus()}. "
            "See tf.config.set_visible_devices."
        )
    return _gpus().index(gpu)


def device(x: tf.Tensor) -> str:
    # `.device` may name a GPU for an int32 tensor that lies in host memory.
    kind, _, gpu = _eager(x).backing_device.rpartition("device:")[2].partition(":")
    if kind == "GPU":
        return f"cuda:{_gpus()[int(gpu)]}"
    return "cpu" if kind == "CPU" else f"{kind.lower()}:{gpu}"


def to_host(x: tf.Tensor) -> np.ndarray:
    x = _eager(x)
    # `.numpy()` copies. This is a view, as `np.asarray` gives, but for bfloat16 too.
    array = np.asarray(x._numpy() if hasattr(x, "_numpy") else x)
    array.flags.writeable = False
    return array


share = to_host
host_refusal = row_major_refusal


def _require(dtype: np.dtype) -> None:
    if dtype not in TF_DTYPE:
        raise unsupported_dtype(dtype, "TensorFlow")


def from_host(array: np.ndarray) -> tf.Tensor:
    _require(array.dtype)
    # Axes of length 1 may carry any stride, and a misaligned pointer aborts the process.
    array = aligned_copy(array) if array.size == 0 else array.reshape(-1).reshape(array.shape)
    return tf.experimental.dlpack.from_dlpack(_dlpack.to_capsule(array))


class _Producer:
    """Takes the options of DLPack's protocol. TensorFlow's export waits for its device instead."""

    def __init__(self, x: tf.Tensor) -> None:
        self._x = x

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, gpu = device(self._x).partition(":")
        return _dlpack.HOST if kind == "cpu" else (_dlpack.CUDA, int(gpu))

    def __dlpack__(self, **options: Any) -> Any:
        synchronize(self._x)
        capsule = tf.experimental.dlpack.to_dlpack(self._x)
        # TensorFlow writes its own number for the GPU.
        _dlpack.header(capsule).device[1] = self.__dlpack_device__()[1]
        return capsule


def export(x: tf.Tensor) -> _Producer:
    return _Producer(_eager(x))


def adopt(producer: Any) -> tf.Tensor:
    if hasattr(producer, "__dlpack__"):
        # TensorFlow names no stream for the producer to order, so the data must be complete.
        producer.block_until_ready()
        producer = producer.__dlpack__()
    _require(_dlpack.dtype_of(producer))
    where = _dlpack.header(producer).device
    if where[0] == _dlpack.CUDA:
        where[1] = _own_number(where[1])
    return tf.experimental.dlpack.from_dlpack(producer)


def buffer(x: tf.Tensor) -> Buffer:
    x, found = _eager(x), spec(x)
    return Buffer(_SELF, x, layout(x)[0], found.shape, found.dtype, found.ndim)


def _scope(device: str) -> Any:
    if device == "cpu":
        return tf.device("/CPU:0")
    if not device.startswith("cuda:"):
        raise ValueError(f"The tensor is on {device}; expected the CPU or CUDA. Move it first.")
    return tf.device(f"/GPU:{_own_number(int(device.removeprefix('cuda:')))}")


@contextlib.contextmanager
def _allocating(nbytes: int, device: str) -> Iterator[None]:
    try:
        with _scope(device):
            yield
    except tf.errors.ResourceExhaustedError as error:
        raise MemoryError(
            f"TensorFlow has no room for {nbytes / 2**30:,.1f} GiB on {device}. "
            "Use a smaller batch."
        ) from error


def _copy_to(x: tf.Tensor, to: str) -> tf.Tensor:
    """As float32: on a GPU, `DeepCopy` lacks most dtypes, and int32 stays on the host."""
    found = spec(x)
    if 0 in found.shape:
        return empty(found.shape, found.dtype, to)[0]
    # The last float may end past the tensor, but not past its cache line.
    count = -(-math.prod(found.shape) * found.dtype.itemsize // 4)
    floats = _read_as(x, (count,), np.dtype(np.float32))
    with _allocating(4 * count, to):
        return _read_as(tf.raw_ops.DeepCopy(x=floats), found.shape, found.dtype)


def compact(x: tf.Tensor) -> tf.Tensor:
    return _copy_to(x, device(x))


def _read_as(x: tf.Tensor, shape: Shape, dtype: np.dtype) -> tf.Tensor:
    """The leading bytes of `x`. On a GPU, TensorFlow's own reshape takes int32 to the host."""
    capsule = tf.experimental.dlpack.to_dlpack(x)
    wanted = _dlpack.layout(shape, dtype, tuple(_dlpack.header(capsule).device))
    return tf.experimental.dlpack.from_dlpack(wanted.impose(capsule))


def empty(shape: Shape, dtype: np.dtype, device: str) -> tuple[tf.Tensor, int]:
    _require(dtype)
    # On a GPU it has `Empty` for few dtypes, and each size must fit int32.
    lines = math.prod(shape) * dtype.itemsize // 256 + 1
    with _allocating(256 * lines, device):
        floats = tf.raw_ops.Empty(shape=[lines, 64], dtype=tf.float32)
    return _read_as(floats, shape, dtype), layout(floats)[0]


def in_cuda_graph(device: str) -> bool:
    return False


class _WholeDevice(Stream):
    """TensorFlow names no stream, so the host waits for the whole device."""

    _is_idle = False

    def precede(self, other: int | None) -> None:
        if not self._is_idle:
            self.record()

    def record(self) -> Event | None:
        tf.test.experimental.sync_devices()
        self._is_idle = True
        return None


def stream(device: str) -> Stream:
    return NO_STREAM if device == "cpu" else _WholeDevice()


def gpu_memory(device: str) -> int | None:
    return None


def layout(x: tf.Tensor) -> tuple[int, Sequence[int]]:
    x = _eager(x)
    capsule = tf.experimental.dlpack.to_dlpack(x)
    strides = [stride * x.dtype.size for stride in row_major_strides(x.shape)]
    return _dlpack.header(capsule).data or 0, strides


def convert(x: tf.Tensor, to: str, dtype: np.dtype, copy: bool) -> tf.Tensor:
    x = _eager(x)
    if TF_DTYPE[dtype] != x.dtype:
        with _scope(device(x)):
            x, copy = tf.cast(x, TF_DTYPE[dtype]), False
    if copy or to != device(x):
        return _copy_to(x, to)
    # On a GPU this would take int32 to the host, and only floats have gradients.
    with _scope(to):
        return tf.stop_gradient(x) if is_inexact(dtype) else x


def describe(value: object) -> str | None:
    if isinstance(value, tf.DType):
        return value.name
    if isinstance(value, str):
        value = tf.DeviceSpec.from_string(value)
    if not isinstance(value, tf.DeviceSpec):
        return None
    number = value.device_index or 0
    is_gpu = value.device_type == "GPU" and number < len(_gpus())
    return f"cuda:{_gpus()[number]}" if is_gpu else value.to_string()


def gpu_count() -> int:
    return 1 + max(_gpus(), default=-1)


def current_gpu() -> int:
    return _gpus()[0]


keeping_current_gpu = contextlib.nullcontext


def synchronize(x: tf.Tensor) -> None:
    if not is_symbolic(x) and device(x) != "cpu":
        tf.test.experimental.sync_devices()


def draw_key(like: tf.Tensor) -> tf.Tensor:
    return tf.random.uniform([2], 0, 1 << 32, tf.int64)


def key_from(generator: Any) -> Any:
    if not isinstance(generator, tf.random.Generator):
        return None
    return generator.uniform([2], 0, 1 << 32, tf.int64)


def slice_view(x: tf.Tensor, index: tuple[int | slice, ...]) -> str:
    return _NO_VIEWS


def strided_view(x: tf.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> str:
    return _NO_VIEWS
