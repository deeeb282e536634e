"""Any op inside a TensorFlow graph: as StableHLO where its sizes allow, and else as Python."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import tensorflow as tf
from jax.experimental import jax2tf

from interop import _process
from interop._adapters.tensorflow._tensors import NAME, TF_DTYPE
from interop._device import run_traced
from interop._frameworks import adapter_named
from interop._op import Op, Spec
from interop._run import run
from interop._template import Template, describe_arguments


def _in_graph(arg: Any) -> bool:
    return isinstance(arg, tf.Tensor)


def _compiled(op: Op, template: Template, shared: int) -> Sequence[Any]:
    """The kernel itself, which `jit_compile` and a SavedModel can hold.

    Open sizes on the first `shared` axes count as equal in all tensors, and are checked to be.
    """
    complaints = []

    def traced(*arrays: Any) -> tuple[Any, Any]:
        args = template.fill(arrays)
        results = run_traced(op.plan(*args))
        check = None if op.sound is None else op.sound(results, *args)
        complaints.extend(check[1:] if check else ())
        return results, check[:1] if check else ()

    shapes = [
        ",".join(
            "_" if n is not None else f"n{axis}" if axis < shared else f"n{i}_{axis}"
            for axis, n in enumerate(tensor.shape)
        )
        for i, tensor in enumerate(template.tensors)
    ]
    _process.start()
    with jax.enable_x64(op.x64):
        results, truths = jax2tf.convert(
            traced,
            polymorphic_shapes=shapes,
            with_gradient=False,
            native_serialization_platforms=("cpu", "cuda"),
        )(*template.tensors)
    with tf.control_dependencies([tf.debugging.Assert(t, complaints[:1]) for t in truths]):
        return [tf.identity(result) for result in results]


def _in_python(op: Op, template: Template, specs: Sequence[Spec]) -> Sequence[Any]:
    @tf.autograph.experimental.do_not_convert
    def compute(*tensors: Any) -> Sequence[Any]:
        return run(adapter_named(NAME), op, template.fill(tensors))

    return tf.py_function(compute, template.tensors, [TF_DTYPE[spec.dtype] for spec in specs])


def call(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    template = Template(args, _in_graph)
    specs = op.results(*describe_arguments(args, _in_graph))
    results = None
    if all(tensor.shape.is_fully_defined() for tensor in template.tensors):
        if all(None not in spec.shape for spec in specs):
            results = _compiled(op, template, 0)
    else:
        for shared in range(3):
            # A kernel that needs a size which the graph leaves open can fail in any way.
            with contextlib.suppress(Exception):
                results = results or _compiled(op, template, shared)
    results = results or _in_python(op, template, specs)
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return results
