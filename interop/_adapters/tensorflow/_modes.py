"""Picks how a call on TensorFlow tensors runs: directly, recorded on a tape, or into a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from interop._adapters.tensorflow import _graph, _standard
from interop._adapters.tensorflow._tensors import NAME, dense, owns, spec
from interop._derivatives import VJP, vjp_arguments
from interop._dispatch import run
from interop._frameworks import PLAIN, adapter_named
from interop._memory import is_inexact
from interop._op import Op
from interop._standard import decompose
from interop._trees import map_leaves, snapshot

try:
    from tensorflow.python.eager.record import could_possibly_record as _may_record
except ImportError:  # Only a shortcut: custom_gradient costs 300 us, tape or no tape.

    def _may_record() -> bool:
        return True


def is_recorded(x: Any) -> bool:
    return _may_record() or not tf.executing_eagerly()


def _compute(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    if tf.executing_eagerly():
        return run(adapter_named(NAME), op, args)
    return _graph.call(op, args)


def _record(op: Op, args: Sequence[Any], wanted: Sequence[int]) -> Sequence[Any]:
    @tf.custom_gradient
    def recorded(*varied: Any) -> tuple[Any, Callable[..., Any]]:
        values = list(args)
        for i, tensor in zip(wanted, varied, strict=True):
            values[i] = tensor
        results = list(_compute(op, values))
        kept = map_leaves(lambda arg: dense(arg) if owns(type(arg)) else snapshot(arg), values)

        def gradients(*cotangents: Any) -> Sequence[Any]:
            live = [
                tf.zeros_like(result) if cotangent is None else dense(cotangent)
                for cotangent, result in zip(cotangents, results, strict=True)
                if is_inexact(spec(result).dtype)
            ]
            if not live:
                return [None] * len(wanted)
            return list(apply(VJP, vjp_arguments(op, kept, wanted, live)))

        return results, gradients

    return recorded(*(args[i] for i in wanted))


@tf.autograph.experimental.do_not_convert
def apply(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    # Reading a variable here, and not inside custom_gradient, is what a tape records.
    args = [dense(arg) if type(arg) not in PLAIN and owns(type(arg)) else arg for arg in args]
    if is_recorded(None):
        # Any graph may be saved or converted later on, without being traced again.
        if op.decomposition is not None and not tf.executing_eagerly():
            return decompose(_standard.Ops(), op, args)
        wanted = [
            i
            for i in op.differentiable(args)
            if isinstance(args[i], tf.Tensor) and is_inexact(spec(args[i]).dtype)
        ]
        if wanted:
            return _record(op, args, wanted)
    return _compute(op, args)


def call_opaque(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)
