"""Derivatives of any op, as ops themselves, so that they nest to any order in any framework."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from interop._memory import is_inexact
from interop._op import Array, Call, Kernel, Op, Planned, Route, Spec, publish

Positions = tuple[int, ...]


def vjp_arguments(
    op: Op, args: Sequence[Any], wanted: Sequence[int], cotangents: Sequence[Any]
) -> tuple[Any, ...]:
    """Arguments for `VJP`: one cotangent per inexact result gives one gradient per `wanted`."""
    return (*cotangents, *args, op, tuple(wanted), len(cotangents))


def jvp_arguments(
    op: Op, args: Sequence[Any], wanted: Sequence[int], tangents: Sequence[Any]
) -> tuple[Any, ...]:
    """Arguments for `JVP`: one tangent per `wanted` gives one per inexact result."""
    return (*tangents, *args, op, tuple(wanted), len(tangents))


class Derivative(NamedTuple):
    """The arguments of `VJP` and `JVP`."""

    vectors: Sequence[Array]
    values: Sequence[Any]
    """The arguments of `op`."""
    op: Op
    wanted: Positions


def _unpack(*packed: Any) -> Derivative:
    op, wanted, count = packed[-3:]
    return Derivative(packed[:count], packed[count:-3], op, wanted)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """The kernel of a derivative. It takes the vectors, then the arrays of the original call."""

    apply: Callable[..., tuple[Any, ...]]
    kernel: Callable[..., tuple[Any, ...]]
    static: tuple[Hashable, ...]
    unsaved: tuple[Spec | None, ...]
    varied_at: Positions
    x64: bool

    def __call__(self, *operands: Any) -> tuple[Any, ...]:
        with contextlib.nullcontext() if self.x64 else jax.enable_x64(False):
            return self._derive(operands)

    def _derive(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        count = len(operands) - len(self.unsaved)
        arrays = [
            array if spec is None else jnp.zeros(spec.shape, spec.dtype)
            for array, spec in zip(operands[count:], self.unsaved, strict=True)
        ]

        def inexact_results(*varied: Any) -> tuple[Any, ...]:
            chosen = dict(zip(self.varied_at, varied, strict=True))
            results = self.kernel(*(chosen.get(i, a) for i, a in enumerate(arrays)), *self.static)
            return tuple(r for r in results if is_inexact(r.dtype))

        return self.apply(
            inexact_results, tuple(arrays[i] for i in self.varied_at), tuple(operands[:count])
        )


def _pull_back(fn: Callable[..., Any], primals: Any, cotangents: Any) -> tuple[Any, ...]:
    # The other frameworks' complex gradients are the conjugates of JAX's.
    gradients = jax.vjp(fn, *primals)[1](tuple(jnp.conj(c) for c in cotangents))
    return tuple(jnp.conj(g) for g in gradients)


def _push_forward(fn: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, ...]:
    return jax.jvp(fn, primals, tangents)[1]


def _derive(
    apply: Callable[..., tuple[Any, ...]],
    call: Call,
    varied_at: Positions,
    vectors: Sequence[Array],
    x64: bool,
) -> Call:
    unsaved = tuple(a if isinstance(a, Spec) else None for a in call.arrays)
    arrays = tuple(None if isinstance(a, Spec) else a for a in call.arrays)

    def derived(kernel: Kernel) -> Kernel:
        return _Kernel(apply, kernel, call.static, unsaved, varied_at, x64)

    deterministic = derived(call.deterministic) if call.deterministic else None
    return Call(derived(call.kernel), (*vectors, *arrays), deterministic=deterministic)


def pull_back(call: Call, varied_at: Positions, cotangents: Sequence[Array]) -> Call:
    """The gradients of the arrays of `call` at `varied_at`. Its own begin with the cotangents."""
    return _derive(_pull_back, call, varied_at, cotangents, x64=True)


def _differentiate(apply: Callable[..., tuple[Any, ...]], args: Derivative) -> Call:
    op, positions = args.op, args.op.differentiable(args.values)
    call = op.traced(op.arguments(*args.values))
    return _derive(apply, call, tuple(map(positions.index, args.wanted)), args.vectors, op.x64)


def _plan_vjp(args: Derivative, route: Route) -> Planned:
    op, planned = args.op, None
    if op.vjp is not None:
        names = [op.arguments._fields[position] for position in args.wanted]
        planned = op.vjp(op.arguments(*args.values), names, args.vectors, route)
    return _differentiate(_pull_back, args) if planned is None else planned


class _DerivativeOp(Op):
    def differentiable(self, values: Sequence[Any]) -> Positions:
        """The vectors, and whatever is differentiable in the original call."""
        args = _unpack(*values)
        count = len(args.vectors)
        return (*range(count), *(count + i for i in args.op.differentiable(args.values)))


VJP = publish(
    _DerivativeOp(
        "vjp", _unpack, _plan_vjp, lambda args: [args.values[position] for position in args.wanted]
    )
)
JVP = publish(
    _DerivativeOp(
        "jvp",
        _unpack,
        lambda args, route: _differentiate(_push_forward, args),
        lambda args: [s for s in args.op.result_specs(args.values) if is_inexact(s.dtype)],
    )
)
