"""An op in a static Paddle graph: its standard form, or else a Python operator."""

import contextlib
import functools
import itertools
import os
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from interop._adapters.paddle import _standard
from interop._adapters.paddle._tensors import NAME, PADDLE_DTYPE, is_symbolic, spec
from interop._derivatives import VJP, vjp_arguments
from interop._dispatch import run
from interop._frameworks import adapter_named
from interop._memory import is_inexact
from interop._op import Op
from interop._standard import decompose, no_standard_form
from interop._template import Template, describe_arguments

# Paddle tells operators apart by a hash of their constants, in which -1 and -2 collide.
_serial = itertools.count()
_one_at_a_time = threading.RLock()


@functools.cache
def _make_first_predictor() -> None:
    """Paddle 3.3 aborts in a process's first `create_predictor` if any Python operator exists.

    That step comes before the model is read, so a predictor of no model gets it over with.
    """
    config = paddle.inference.Config()
    config.set_prog_file(os.devnull)
    with contextlib.suppress(Exception):
        paddle.inference.create_predictor(config)


def _operator(op: Op, args: Sequence[Any]) -> list[Any]:
    _make_first_predictor()
    template = Template(args, is_symbolic)
    results = op.result_specs(describe_arguments(args, is_symbolic))
    metas = [
        paddle.static.MetaTensor(
            shape=[-1 if n is None else n for n in r.shape], dtype=PADDLE_DTYPE[r.dtype]
        )
        for r in results
    ]

    def one_or_many(items: Sequence[Any]) -> Any:
        return items[0] if len(items) == 1 else tuple(items)

    def compute(*values: Any) -> Any:
        # The guard swaps globals, and Paddle runs independent operators in several threads.
        with _one_at_a_time, paddle.base.dygraph.base.guard():
            return one_or_many(run(adapter_named(NAME), op, template.fill(values)))

    # Not `register_op`, which is this call for functions with a fixed number of parameters.
    return paddle._C_ops._run_python_op(
        *template.tensors,
        name=f"xops_{next(_serial)}",
        input_names=[f"in{i}" for i in range(len(template.tensors))],
        output_names=[f"out{i}" for i in range(len(results))],
        attrs={"infer_meta_fn_ptr": lambda *_: one_or_many(metas), "fn_ptr": compute},
        inplace_map={},
    )


def _without_gradients(values: list[Any]) -> list[Any]:
    for value in values:
        value.stop_gradient = True
    return values


def _is_saving() -> bool:
    """Paddle sets no flag for this, and its own complaint comes later and is "Unknown Attr"."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("paddle.jit.api", "save")
        for frame, _ in traceback.walk_stack(None)
    )


def record(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    # Parameters and captured tensors enter the graph through an operator of Paddle's own.
    args = [paddle.assign(arg) if isinstance(arg, paddle.Tensor) else arg for arg in args]
    # Any graph may be saved later on, without being traced again.
    if op.decomposition is not None:
        # Mixed precision would round the durations.
        with paddle.amp.auto_cast(enable=False):
            return decompose(_standard.Ops(), op, args)
    if _is_saving():
        raise NotImplementedError(no_standard_form(op, "Paddle"))
    wanted = [
        i
        for i in op.differentiable(args)
        if is_symbolic(args[i]) and not args[i].stop_gradient and is_inexact(spec(args[i]).dtype)
    ]
    if not wanted:
        return _without_gradients(_operator(op, args))
    template, ctx = Template(args, is_symbolic), StaticPyLayerContext()
    inputs = template.fill(itertools.count())
    inexact = [is_inexact(r.dtype) for r in op.result_specs(describe_arguments(args, is_symbolic))]

    def forward(*values: Any) -> Any:
        results = _operator(op, template.fill(values))
        ctx.save_for_backward(*values)
        return results

    def backward(*cotangents: Any) -> Any:
        live = list(itertools.compress(cotangents, inexact))
        packed = vjp_arguments(op, template.fill(ctx.saved_tensor()), wanted, live)
        found = dict(zip((inputs[i] for i in wanted), _operator(VJP, packed), strict=True))
        return [found.get(number) for number in range(len(template.tensors))]

    results = paddle.static.nn.static_pylayer(forward, template.tensors, backward)
    results = results if isinstance(results, list | tuple) else [results]
    _without_gradients([r for r, varies in zip(results, inexact, strict=True) if not varies])
    return results
