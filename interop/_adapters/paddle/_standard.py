"""`StandardOps` in the Paddle operators that a saved program can hold."""

import math
import string
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle.static.nn.control_flow import Assert

from interop._adapters.paddle._tensors import PADDLE_DTYPE, is_symbolic, spec
from interop._memory import is_float, is_inexact
from interop._op import Shape, Spec, Tensor
from interop._standard import Size

_INT64 = np.dtype(np.int64)
_FUSED_WITH_SCALE = {
    f"pd_op.{name}" for name in ("add", "subtract", "multiply", "divide", "matmul")
}
_BRIEFLY = {f"print_tensor_{part}": False for part in ("name", "type", "shape", "layout", "lod")}


def _served(dtype: np.dtype) -> np.dtype:
    """On the CPU, most operators or their gradients lack narrow and unsigned types."""
    if is_float(dtype):
        return np.dtype(np.float32) if dtype.itemsize < 4 else dtype
    return _INT64 if dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4) else dtype


def _finite(array: np.ndarray) -> Tensor:
    """Not `paddle.assign`, which narrows float64."""
    if array.dtype == _INT64 and ((array > 2**53) | (array < -(2**53))).any():
        # The values pass through doubles.
        high, low, word = map(np.asarray, (array >> 32, array & 0xFFFFFFFF, 1 << 32))
        return _finite(high) * _finite(word) + _finite(low)
    made = paddle._C_ops.assign_value(
        list(array.shape),
        PADDLE_DTYPE[array.dtype],
        array.ravel().tolist(),
        paddle.base.core.Place(),
    )
    made.stop_gradient = True
    return made


def _fenced(x: Tensor) -> Tensor:
    """A copy that none of the predictor's passes looks through, where they would.

    With no open axis but the first, Paddle 3.3 lets an operator work in place on a result of oneDNN
    that is still needed. It also fuses a transpose with a reshape, and then fails to load them.
    """
    if -1 in x.shape[1:] or _served(spec(x).dtype) != spec(x).dtype:
        return x
    return paddle._C_ops.tile(x, [1] * x.ndim)


class Ops:
    def describe(self, value: object) -> Spec | None:
        return spec(value) if is_symbolic(value) else None

    def constant(self, value: np.ndarray | Size) -> Tensor:
        if is_symbolic(value):
            return value
        value = np.asarray(value)
        if value.dtype.kind == "c":
            return paddle.complex(self.constant(value.real), self.constant(value.imag))
        served = value.astype(_served(value.dtype))
        made = _finite(np.nan_to_num(served, posinf=0, neginf=0))
        # Paddle cannot load a saved NaN, nor an infinity in a list of values.
        if not np.isfinite(served).all():
            high, low = (paddle.full([], n, made.dtype) for n in (math.inf, -math.inf))
            made = self.where(_finite(served != math.inf), made, high)
            made = self.where(_finite(served != -math.inf), made, low)
            made = self.where(_finite(~np.isnan(served)), made, paddle.abs(high + low))
        return made if served.dtype == value.dtype else self.cast(made, value.dtype)

    def shape(self, x: Tensor) -> list[Size]:
        sizes = paddle.shape(x) if -1 in x.shape else x.shape
        return [sizes[axis] if n < 0 else n for axis, n in enumerate(x.shape)]

    def as_size(self, scalar: Tensor) -> Size:
        return scalar

    def as_result(self, x: Tensor, shape: Shape) -> Tensor:
        # The caller's `x * 2` would be fused with our arithmetic, and lost: see `multiply`.
        if spec(x).dtype != np.float32 and x.get_defining_op().name() in _FUSED_WITH_SCALE:
            x = paddle._C_ops.tile(x, [1] * x.ndim)
        return self._with_shape(x, shape)

    def _with_shape(self, x: Tensor, shape: Shape) -> Tensor:
        if all(n in (None, found) for n, found in zip(shape, x.shape, strict=True)):
            return x
        pairs = zip(shape, self.shape(x), strict=True)
        return paddle.reshape(x, [found if n is None else n for n, found in pairs])

    def require(self, holds: Callable[[], Tensor], complaint: str, x: Tensor) -> Tensor:
        """Saving prunes an assertion, which has no result, unless it lies in a branch that has."""
        fine = paddle.all(holds())

        def true() -> Tensor:
            return paddle.ones([], "bool")

        def fail() -> Tensor:
            # An assertion has no message of its own.
            said = paddle.static.Print(paddle.zeros([], "int32"), message=complaint, **_BRIEFLY)
            Assert(paddle.cast(said, "bool"))
            return true()

        return self.where(paddle.static.nn.cond(fine, true, fail), x, 0)

    def insist(
        self, holds: Callable[[], Tensor], complaint: str, x: Tensor, of_sizes: bool = False
    ) -> Tensor:
        return self.require(holds, complaint, x)

    def measure(self, x: Tensor, axis: int) -> Tensor:
        return self.constant(self.shape(x)[axis])

    def open_axes_broadcast(self) -> bool:
        return True

    def arange(self, size: Size) -> Tensor:
        return paddle.arange(size, dtype="int64")

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        if x.dtype != PADDLE_DTYPE[dtype]:
            x = paddle.cast(x, PADDLE_DTYPE[dtype])
            x.stop_gradient = x.stop_gradient or not is_inexact(dtype)
        # A cast, the caller's too, may be oneDNN's, and arithmetic in any other dtype is not.
        return x if dtype == np.float32 else _fenced(x)

    def movable(self, x: Tensor) -> Tensor:
        return self.cast(x, _served(spec(x).dtype))

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return paddle.expand(x, list(shape))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return paddle.reshape(x, list(shape))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if not is_inexact(spec(x).dtype) or -1 not in x.shape:
            return _fenced(paddle.transpose(x, order))
        # The predictor hands a transpose to oneDNN, which fails if there are no frames.
        axes = string.ascii_lowercase[: x.ndim]
        return paddle.einsum(f"{axes}->{''.join(axes[axis] for axis in order)}", x)

    def slice(self, x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
        # The predictor hands a slice of floats to oneDNN, which fails if the result is empty.
        size = self.shape(x)[axis]
        if type(size) is int:
            return self.take(x, _finite(np.arange(size)[start:end:step]), axis)

        def clamped(bound: int) -> Tensor:
            at = self.constant(bound)
            return paddle.maximum(at + size, self.constant(0)) if bound < 0 else at.minimum(size)

        low, high = clamped(start or 0), size if end is None else clamped(end)
        count = self.quotient(
            (high - low).maximum(self.constant(0)) + self.constant(step - 1), step
        )
        return self.take(x, low + self.arange(count) * self.constant(step), axis)

    def select(self, x: Tensor, axis: int, index: int) -> Tensor:
        position = self.constant(np.array([index]))
        position = position + self.shape(x)[axis] if index < 0 else position
        # Not `squeeze`, which oneDNN fails on if the entry is empty.
        return paddle.unbind(self.take(x, position, axis), axis)[0]

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        # Not `gather`: if its result is empty, the shape is wrong, and oneDNN cannot reshape it.
        if axis:
            return paddle.index_select(x, index, axis)
        return paddle.gather_nd(x, paddle.unsqueeze(index, -1))

    def scatter(self, size: Size, index: Tensor, values: Tensor) -> Tensor:
        return paddle.scatter(paddle.zeros([size], values.dtype), index, values)

    def where(self, keep: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
        # `paddle.where` would broadcast by adding zeros, and not at all between open sizes.
        if not is_symbolic(other):
            other = self.constant(np.asarray(other, spec(x).dtype))
        shape, keep.stop_gradient = paddle.shape(x), True
        keep, other = (paddle.expand(y, shape) if x.ndim else y for y in (keep, other))
        return self._with_shape(paddle._C_ops.where(keep, _fenced(x), other), spec(x).shape)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return paddle.cumsum(_fenced(x), axis)

    def floor(self, x: Tensor) -> Tensor:
        return paddle.floor(_fenced(x))

    def ceil(self, x: Tensor) -> Tensor:
        return paddle.ceil(_fenced(x))

    def multiply(self, a: Tensor | Size, b: Tensor | Size) -> Tensor | Size:
        """`a * 2` is a `scale`. After a sum or a product of any dtype but float32, the predictor
        of Paddle 3.3 folds that into a oneDNN kernel which it then does not use."""
        if not (is_symbolic(a) or is_symbolic(b)):
            return a * b
        dtype = spec(a if is_symbolic(a) else b).dtype
        a, b = (x if is_symbolic(x) else self.constant(np.asarray(x, dtype)) for x in (a, b))
        return paddle.multiply(a, b)

    def quotient(self, x: Tensor, divisor: Tensor | int) -> Tensor:
        return paddle.floor_divide(x, self.constant(divisor))

    unsqueeze = staticmethod(paddle.unsqueeze)
    concat = staticmethod(paddle.concat)
    flip = staticmethod(paddle.flip)
    sum = staticmethod(paddle.sum)
    max = staticmethod(paddle.max)
    round = staticmethod(paddle.round)
    isnan = staticmethod(paddle.isnan)
    softmax = staticmethod(paddle.nn.functional.softmax)
    matmul = staticmethod(paddle.matmul)
