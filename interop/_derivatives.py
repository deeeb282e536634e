"""Derivatives of any op, as ops themselves, so that they nest to any order in any framework."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from interop._memory import is_inexact
from interop._op import Array, Call, Op, Spec, publish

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


def _unpack(packed: Sequence[Any]) -> tuple[Op, Sequence[Any], Positions, Sequence[Array]]:
    op, wanted, count = packed[-3:]
    return op, packed[count:-3], wanted, packed[:count]


@dataclasses.dataclass(frozen=True)
class _Derivative:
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


def _plan(apply: Callable[..., tuple[Any, ...]], packed: Sequence[Any]) -> Call:
    op, args, wanted, vectors = _unpack(packed)
    call = op.plan(*args)
    slot_of = {id(array): slot for slot, array in enumerate(call.arrays)}
    slots = tuple(slot_of[id(args[position])] for position in wanted)
    unsaved = tuple(a if isinstance(a, Spec) else None for a in call.arrays)
    arrays = tuple(None if isinstance(a, Spec) else a for a in call.arrays)
    kernel = _Derivative(apply, call.kernel, call.static, unsaved, slots, op.x64)
    return Call(kernel, (*vectors, *arrays))


def _wrt(*packed: Any) -> Positions:
    op, args, _, vectors = _unpack(packed)
    return (*range(len(vectors)), *(len(vectors) + position for position in op.wrt(*args)))


def _gradient_specs(*packed: Any) -> list[Spec]:
    _, args, wanted, _ = _unpack(packed)
    return [args[position] for position in wanted]


def _tangent_specs(*packed: Any) -> list[Spec]:
    op, args, _, _ = _unpack(packed)
    return [spec for spec in op.abstract_eval(*args) if is_inexact(spec.dtype)]


def _host_gradients(*packed: Any) -> Sequence[np.ndarray] | None:
    op, args, wanted, cotangents = _unpack(packed)
    return None if op.cpu_vjp is None else op.cpu_vjp(wanted, cotangents, *args)


VJP = publish(
    Op("vjp", lambda *p: _plan(_pull_back, p), _gradient_specs, _wrt, cpu=_host_gradients)
)
JVP = publish(Op("jvp", lambda *p: _plan(_push_forward, p), _tangent_specs, _wrt))
