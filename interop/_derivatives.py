"""Derivatives of any op, as ops themselves, so that they nest to any order in any framework."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from interop._memory import is_inexact
from interop._op import Array, Call, Kernel, Op, Spec, publish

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
    slots: Positions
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
            chosen = dict(zip(self.slots, varied, strict=True))
            results = self.kernel(*(chosen.get(i, a) for i, a in enumerate(arrays)), *self.static)
            return tuple(r for r in results if is_inexact(r.dtype))

        return self.apply(
            inexact_results, tuple(arrays[i] for i in self.slots), tuple(operands[:count])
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
    slots: Positions,
    vectors: Sequence[Array],
    x64: bool,
) -> Call:
    unsaved = tuple(a if isinstance(a, Spec) else None for a in call.arrays)
    arrays = tuple(None if isinstance(a, Spec) else a for a in call.arrays)

    def derived(kernel: Kernel) -> Kernel:
        return _Kernel(apply, kernel, call.static, unsaved, slots, x64)

    deterministic = derived(call.deterministic) if call.deterministic else None
    return Call(derived(call.kernel), (*vectors, *arrays), deterministic=deterministic)


def pull_back(call: Call, slots: Positions, cotangents: Sequence[Array]) -> Call:
    """The gradients of the arrays of `call` at `slots`. Its own begin with the cotangents."""
    return _derive(_pull_back, call, slots, cotangents, x64=True)


def _plan(apply: Callable[..., tuple[Any, ...]], args: Derivative) -> Call:
    op, positions = args.op, args.op.differentiable(args.values)
    forward = op.arguments(*args.values)
    if apply is _pull_back and op.given_results is not None:
        forward = op.given_results(forward, args.vectors)
    call = op.plan(forward)
    return _derive(apply, call, tuple(map(positions.index, args.wanted)), args.vectors, op.x64)


def _wrt(args: Derivative) -> Positions:
    count = len(args.vectors)
    return (*range(count), *(count + i for i in args.op.differentiable(args.values)))


def _by_hook(hook: Callable[..., Any] | None, args: Derivative) -> Any:
    if hook is None:
        return None
    arguments = args.op.arguments
    names = [arguments._fields[position] for position in args.wanted]
    return hook(arguments(*args.values), names, args.vectors)


VJP = publish(
    Op(
        "vjp",
        _unpack,
        lambda args: _plan(_pull_back, args),
        lambda args: [args.values[position] for position in args.wanted],
        _wrt,
        eager=lambda args: _by_hook(args.op.eager_vjp, args),
        cpu=lambda args: _by_hook(args.op.cpu_vjp, args),
    )
)
JVP = publish(
    Op(
        "jvp",
        _unpack,
        lambda args: _plan(_push_forward, args),
        lambda args: [s for s in args.op.result_specs(args.values) if is_inexact(s.dtype)],
        _wrt,
    )
)
