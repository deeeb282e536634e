"""`StandardOps` in the TensorFlow operators that XLA compiles and TFLite has built in."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from interop._adapters.tensorflow._tensors import TF_DTYPE, spec
from interop._op import Shape, Spec, Tensor
from interop._standard import Size

_INT32_MAX = 2**31 - 1


def _sizes(shape: Sequence[Size]) -> Tensor:
    """TFLite takes shapes as int32."""
    if all(type(n) is int for n in shape):
        return tf.constant(shape, tf.int32 if max(shape, default=0) <= _INT32_MAX else tf.int64)
    return tf.stack([n if type(n) is int else tf.cast(n, tf.int32) for n in shape])


def _gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    # The reshape makes the gradient dense. Other operators do that with a warning.
    return tf.gather(tf.reshape(x, tf.shape(x)), index, axis=axis)


def _gather_half(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """Moves the bits as they are, and adds up the gradient in float32."""

    @tf.custom_gradient
    def gathered(x: Tensor, index: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def gradient(cotangent: Tensor) -> tuple[Tensor, None]:
            taken = list(range(axis, axis + index.shape.rank))
            rows = tf.cast(tf.convert_to_tensor(cotangent), tf.float32)
            rows = tf.experimental.numpy.moveaxis(rows, taken, list(range(len(taken))))
            total = tf.math.unsorted_segment_sum(rows, index, tf.shape(x)[axis])
            return tf.cast(tf.experimental.numpy.moveaxis(total, 0, axis), x.dtype), None

        return tf.gather(x, index, axis=axis), gradient

    return gathered(x, index)


class Ops:
    def describe(self, value: object) -> Spec | None:
        return spec(value) if isinstance(value, tf.Tensor) else None

    def constant(self, value: np.ndarray | Size) -> Tensor:
        return tf.convert_to_tensor(value, None if isinstance(value, np.ndarray) else tf.int64)

    def shape(self, x: Tensor) -> list[Size]:
        sizes = None if x.shape.is_fully_defined() else tf.shape(x)
        return [tf.cast(sizes[i], tf.int64) if n is None else n for i, n in enumerate(x.shape)]  # type: ignore[index]

    def as_size(self, scalar: Tensor) -> Size:
        return scalar

    def as_result(self, x: Tensor, shape: Shape) -> Tensor:
        x = tf.identity(x)
        x.set_shape(shape)
        return x

    def require(self, holds: Callable[[], Tensor], complaint: str, x: Tensor) -> Tensor:
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(holds()), [complaint])]):
            return tf.identity(x)

    def insist(
        self, holds: Callable[[], Tensor], complaint: str, x: Tensor, of_sizes: bool = False
    ) -> Tensor:
        # TFLite and XLA drop the assertion. Both refuse to reshape two elements to one, which XLA
        # must know as it compiles. TFLite refuses a gather out of range too.
        fine = tf.reduce_all(holds())
        failed = self.require(lambda: fine, complaint, 1 - tf.cast(fine, tf.int32))
        zero = tf.reshape(tf.range(failed + 1), []) if of_sizes else tf.gather([0], failed)
        return x + tf.cast(zero, x.dtype)

    def measure(self, x: Tensor, axis: int) -> Tensor:
        return self.constant(self.shape(x)[axis])

    def open_axes_broadcast(self) -> bool:
        return True

    def arange(self, size: Size) -> Tensor:
        return tf.range(self.constant(size))

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return tf.cast(x, TF_DTYPE[dtype])

    def movable(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return tf.broadcast_to(x, _sizes(shape))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return tf.reshape(x, _sizes(shape))

    def slice(self, x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
        if x.shape[axis] is None:
            # TFLite holds bounds in 32 bits, and adds the step to them.
            start, end, step = (n and max(min(n, 2**30), -(2**30)) for n in (start, end, step))  # type: ignore[assignment]
        return x[(slice(None),) * axis + (slice(start, end, step),)]

    def flip(self, x: Tensor, axis: int) -> Tensor:
        return tf.reverse(x, [axis])

    def select(self, x: Tensor, axis: int, index: int) -> Tensor:
        return x[(slice(None),) * axis + (index,)]

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        return (_gather_half if x.dtype in (tf.float16, tf.bfloat16) else _gather)(x, index, axis)

    def scatter(self, size: Size, index: Tensor, values: Tensor) -> Tensor:
        return tf.scatter_nd(tf.expand_dims(tf.cast(index, tf.int32), 1), values, _sizes([size]))

    def where(self, keep: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
        return tf.where(keep, x, tf.convert_to_tensor(other, x.dtype))

    def quotient(self, x: Tensor, divisor: Tensor | int) -> Tensor:
        # TFLite divides no int64.
        return tf.cast(tf.cast(x, tf.int32) // tf.cast(divisor, tf.int32), tf.int64)

    def isnan(self, x: Tensor) -> Tensor:
        return tf.not_equal(x, x)

    unsqueeze = staticmethod(tf.expand_dims)
    transpose = staticmethod(tf.transpose)
    concat = staticmethod(tf.concat)
    cumsum = staticmethod(tf.cumsum)
    sum = staticmethod(tf.reduce_sum)
    max = staticmethod(tf.reduce_max)
    multiply = staticmethod(operator.mul)
    floor = staticmethod(tf.floor)
    ceil = staticmethod(tf.math.ceil)
    round = staticmethod(tf.round)
    softmax = staticmethod(tf.nn.softmax)
    matmul = staticmethod(tf.matmul)
