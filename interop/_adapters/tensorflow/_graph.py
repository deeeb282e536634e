"""An op with no standard form in a graph: as StableHLO where its sizes allow, or else as Python."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf
from jax.experimental import jax2tf

from interop import _runtime
from interop._adapters.tensorflow._tensors import NAME, TF_DTYPE, spec
from interop._derivatives import VJP
from interop._dispatch import run
from interop._frameworks import adapter_named
from interop._jit import trace
from interop._memory import is_inexact
from interop._op import Op, Spec
from interop._standard import no_standard_form
from interop._template import Template, describe_arguments


def _in_graph(arg: Any) -> bool:
    return isinstance(arg, tf.Tensor)


def _trace(op: Op, args: Any) -> Sequence[Any]:
    return trace(adapter_named(NAME), op.traced(args))


def _symbolic_shapes(op: Op, template: Template) -> list[str] | None:
    """Names for the open sizes under which the kernel traces, or None if there are none."""
    names = [
        [f"n{axis}" if n is None else str(n) for axis, n in enumerate(tensor.shape)]
        for tensor in template.tensors
    ]
    # A cotangent's sizes are those of a result, and may be any function of the others.
    cotangents = len(op.arguments(*template.fill(names)).vectors) if op is VJP else 0

    def shapes_of(fn: Callable[[Any], Sequence[Any]]) -> Sequence[Any] | None:
        scope = jax.export.SymbolicScope()
        specs = [
            jax.ShapeDtypeStruct(
                jax.export.symbolic_shape(",".join(sizes), scope=scope), spec(tensor).dtype
            )
            for sizes, tensor in zip(names, template.tensors, strict=True)
        ]
        try:
            return jax.eval_shape(lambda *arrays: fn(op.arguments(*template.fill(arrays))), *specs)
        except Exception:  # A kernel that needs a size which is open can fail in any way.
            return None

    def traces() -> bool:
        if cotangents:
            results = shapes_of(lambda args: _trace(args.op, args.op.arguments(*args.values)))
            for i, result in enumerate(r for r in results or () if is_inexact(r.dtype)):
                names[i] = list(map(str, result.shape))
        return shapes_of(functools.partial(_trace, op)) is not None

    if not traces():
        return None
    # Sizes that share a name are asserted to be equal, so each gets its own where it can.
    for i, sizes in enumerate(names[cotangents:]):
        for axis, shared in enumerate(sizes):
            if not shared.isdigit() and sum(shared in other for other in names[cotangents:]) > 1:
                sizes[axis] = f"{shared}_{i}"
                sizes[axis] = sizes[axis] if traces() else shared
    return [",".join(sizes) for sizes in names] if not cotangents or traces() else None


def _compiled(op: Op, template: Template, shapes: list[str] | None) -> Sequence[Any]:
    """The kernel itself, which `jit_compile` and a SavedModel can hold."""
    complaints: list[str] = []

    def traced(*arrays: Any) -> tuple[Any, Any]:
        args = op.arguments(*template.fill(arrays))
        results = _trace(op, args)
        check = None if op.runtime_assert is None else op.runtime_assert(args, results)
        complaints.extend(check[1:] if check else ())
        return results, check[:1] if check else ()

    results, conditions = jax2tf.convert(
        traced,
        polymorphic_shapes=shapes,
        with_gradient=False,
        native_serialization_platforms=("cpu", "cuda"),
    )(*template.tensors)
    with tf.control_dependencies([tf.debugging.Assert(t, complaints[:1]) for t in conditions]):
        return [tf.identity(result) for result in results]


def _in_python(op: Op, template: Template, specs: Sequence[Spec]) -> Sequence[Any]:
    @tf.autograph.experimental.do_not_convert
    def compute(*tensors: Any) -> Sequence[Any]:
        return run(adapter_named(NAME), op, template.fill(tensors))

    graph = tf.compat.v1.get_default_graph()
    if graph.building_function:
        remedy = " Or fix its sizes in the input signature."
        graph.mark_as_unsaveable(no_standard_form(op, "TensorFlow") + remedy)
    return tf.py_function(compute, template.tensors, [TF_DTYPE[s.dtype] for s in specs])


def call(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    template = Template(args, _in_graph)
    specs = op.result_specs(describe_arguments(args, _in_graph))
    fixed = all(tensor.shape.is_fully_defined() for tensor in template.tensors)
    _runtime.start()
    with jax.enable_x64(op.x64):
        shapes = None if fixed else _symbolic_shapes(op, template)
        if shapes or (fixed and all(None not in result.shape for result in specs)):
            results = _compiled(op, template, shapes)
        else:
            results = _in_python(op, template, specs)
    for result, expected in zip(results, specs, strict=True):
        result.set_shape(expected.shape)
    return results
