"""The device path: plans a call, or finds its plan again, and has its programs run."""

import collections
import functools
import struct
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from interop import _programs, _runtime
from interop._cache import bounded
from interop._compile import nbytes, raise_if_out_of_memory
from interop._frameworks import PLAIN, Adapter, adapter_named, adapter_of_type, two_accelerators
from interop._jax_devices import Target, target_of
from interop._launch import launcher, xla
from interop._launch.plan import Plan, Result, lay_out
from interop._launch.program import DeviceProgram, Mode
from interop._memory import ALIGNMENT
from interop._op import Buffer, Call, Op, Output, Retry, Route, Spec, Tensor, stages
from interop._streams import not_capturable, would_wait
from interop._trees import first_jax_array

runs: collections.Counter[str] = collections.Counter()
"""How many programs the "launcher" and "XLA" have each run, for the benchmark to report."""

_capturable: dict[tuple[Hashable, ...], DeviceProgram] = {}
"""Programs that a framework's compiler may capture at any time, when they could not be compiled."""

_EXACT_TYPES = frozenset((type(None), bool, int, str, Op, Spec))
_LONGEST_LIST = 32


def run(backend: Adapter, device: str, op: Op, values: Sequence[Any]) -> Sequence[Tensor]:
    _runtime.refuse_if_forked()
    try:
        return _run(backend, device, op, values)
    except (RuntimeError, ValueError) as error:
        raise_if_out_of_memory(error)
        raise


def _run(backend: Adapter, device: str, op: Op, values: Sequence[Any]) -> Sequence[Tensor]:
    is_jax = backend.NAME == "jax"
    stream = None if is_jax else backend.stream(device).handle
    target = _target_of(backend, device, first_jax_array(values) if is_jax else None)
    arguments = [v if type(v) in PLAIN else _argument(v, backend, device, target) for v in values]
    buffers = [argument for argument in arguments if type(argument) is Buffer]
    # Other frameworks' tensors have streams of their own, which XLA's path orders by events.
    mode = _mode(backend, target, stream is not None and all(b.adapter is backend for b in buffers))

    remembered = _remembered_plans(op, mode, arguments)
    if remembered:
        return _launch(remembered[0], buffers, backend, device, stream)
    for buffer in buffers if mode.for_launcher else ():
        buffer.reader = functools.partial(_read, device, target)
    plans = _plans(op, _call(op, arguments), mode, buffers, backend, device)
    if plans[-1].check is None and not any(buffer.was_used for buffer in buffers):
        remembered.append(plans)
    try:
        return _launch(plans, buffers, backend, device, stream)
    except Retry as retry:
        plans = _plans(op, retry.plan(), mode, buffers, backend, device)
    return _launch(plans, buffers, backend, device, stream)


def _launch(
    plans: Sequence[Plan], buffers: list[Buffer], backend: Adapter, device: str, stream: int | None
) -> Sequence[Tensor]:
    for plan in plans:
        program = program_for(plan.program_key, backend, device)
        if program.kernels is not None and stream is not None:
            runs["launcher"] += 1
            results = launcher.run(program.kernels, program, plan, buffers, backend, device, stream)
        else:
            adapters = {backend, *(buffer.adapter for buffer in buffers)}
            if any(adapter.in_cuda_graph(device) for adapter in adapters):
                action = f"run on XLA's own stream, since {program.refusal}"
                raise not_capturable(action, "Make it outside the capture.")
            runs["XLA"] += 1
            with backend.keeping_current_gpu():
                results = xla.run(program, plan, buffers, backend, device, program.target)
        for index, position in plan.feeds:
            # A remembered plan's positions follow on from the call's own buffers.
            buffers[position : position + 1] = [backend.buffer(results[index])]
    return results


def _mode(backend: Adapter, target: Target, has_one_stream: bool) -> Mode:
    narrows = backend.NAME == "jax" and not jax.enable_x64.value
    return Mode(target, backend.is_deterministic(), has_one_stream and launcher.is_wanted, narrows)


def _target_of(backend: Adapter, device: str, data: Tensor) -> Target:
    if backend.NAME == "jax":
        return target_of(*data.sharding.device_set)
    return _target(backend.NAME, device)


def _call(op: Op, arguments: Sequence[Any]) -> Call:
    call = op.plan(op.arguments(*arguments), Route.DEVICE)
    assert isinstance(call, Call)
    return call


def keys_of(
    op: Op, call: Call, backend: Adapter, device: str, data: Tensor
) -> list[tuple[Hashable, ...]]:
    """The programs that `call` would run, for an op on `data`."""
    has_stream = backend.NAME != "jax" and backend.stream(device).handle is not None
    mode = _mode(backend, _target_of(backend, device, data), has_stream)
    return [plan.program_key for plan, _ in _laid_out(op, call, mode, [], backend)]


def can_be_captured(backend: Adapter, device: str, op: Op, values: Sequence[Any]) -> bool:
    """Whether a call with `values`, in which tensors may hold no data, would only queue kernels."""

    def refuse(buffer: Buffer) -> np.ndarray:
        raise would_wait()

    def stand_in(x: Tensor) -> Buffer:
        spec = backend.spec(x)
        return Buffer(backend, x, 0, spec.shape, spec.dtype, spec.ndim, reader=refuse)

    if not launcher.is_wanted:
        return False
    arguments = [stand_in(v) if adapter_of_type(type(v)) is backend else v for v in values]
    try:
        mode = _mode(backend, _target(backend.NAME, device), has_one_stream=True)
        plans = _plans(op, _call(op, arguments), mode, [], backend, device)
    except (RuntimeError, TypeError, ValueError, IndexError, MemoryError):
        return False  # If the fault is the arguments', the call itself will say so.
    programs = {plan.program_key: program_for(plan.program_key, backend, device) for plan in plans}
    if plans[-1].check is not None or any(p.kernels is None for p in programs.values()):
        return False
    _capturable.update(programs)
    return True


@functools.cache
def _target(framework: str, device: str) -> Target:
    """The first call for a GPU starts JAX."""
    backend = adapter_named(framework)
    _refuse_to_compile_in_a_graph(backend, device)
    with backend.keeping_current_gpu():
        return target_of(device)


def _refuse_to_compile_in_a_graph(backend: Adapter, device: str) -> None:
    if backend.in_cuda_graph(device):
        raise not_capturable("compile a program", "Make the same call once before the capture.")


def _argument(value: Any, backend: Adapter, device: str, target: Target) -> Any:
    """A tensor on the device as a `Buffer`, any other as a NumPy array, and the rest as it is."""
    adapter = adapter_of_type(type(value))
    if adapter is None:
        return value
    if adapter.NAME == "numpy":
        # NumPy's memory counts as the device's only in NumPy's own calls: XOPS_PATH=device.
        is_here = adapter is backend and value.ndim > 0
    else:
        where = adapter.device(value)
        is_here = where == device
        if adapter.NAME == "jax":
            is_here = value.sharding.device_set == {target.device}
        if not is_here:
            _refuse_second_accelerator(device, where, value)
    return adapter.buffer(value) if is_here else adapter.to_host(value)


def _refuse_second_accelerator(device: str, where: str, x: Tensor) -> None:
    is_movable = isinstance(x, jax.Array) and (not x.committed or device in where.split(","))
    if "cpu" not in (device, where) and not is_movable:
        raise two_accelerators(device, where)


def _read(device: str, target: Target, buffer: Buffer) -> np.ndarray:
    """A buffer's values by way of pinned memory. A framework's own copy waits twice."""
    if buffer.adapter.in_cuda_graph(device):
        raise would_wait()
    with buffer.adapter.keeping_current_gpu():
        gpu = launcher.trusted_gpu(target.device)
    stream = buffer.adapter.stream(device).handle
    if gpu is None or stream is None:
        return buffer.adapter.to_host(buffer.tensor)
    source = buffer if buffer.strides is None else buffer.row_major_copy()
    return gpu.read(stream, source.address, source.shape, source.dtype)


def _laid_out(
    op: Op, call: Call, mode: Mode, buffers: list[Buffer], backend: Adapter
) -> list[tuple[Plan, Call]]:
    """A plan for each stage, but for its results. Buffers that they need join `buffers`."""
    calls, awaited = stages(call), {}
    outputs = [array for stage in calls for array in stage.arrays if type(array) is Output]
    feeds: dict[int, list[tuple[int, int]]] = {id(stage): [] for stage in calls}
    for stage in calls:
        for index, output in {o.index: o for o in outputs if o.call is stage}.items():
            feeds[id(stage)].append((index, len(buffers)))
            buffers.append(Buffer(backend, None, 0, output.shape, output.dtype, output.ndim))
            awaited[id(stage), index] = buffers[-1]
    found = []
    for stage in calls:
        arrays = [awaited[id(a.call), a.index] if type(a) is Output else a for a in stage.arrays]
        signature, operands, host_values = lay_out(arrays, buffers, mode.target.alignment)
        kernel = stage.deterministic if mode.deterministic and stage.deterministic else stage.kernel
        indices, has_status = op.indices if stage is call else (), stage.check is not None
        key = (kernel, stage.static, signature, op.x64, indices, has_status, mode)
        found.append((Plan(key, operands, host_values, [], stage.check, feeds[id(stage)]), stage))
    return found


def _plans(
    op: Op, call: Call, mode: Mode, buffers: list[Buffer], backend: Adapter, device: str
) -> list[Plan]:
    if call.check is not None and backend.in_cuda_graph(device):
        raise would_wait()
    plans = []
    for plan, stage in _laid_out(op, call, mode, buffers, backend):
        for i, output in enumerate(program_for(plan.program_key, backend, device).results):
            if stage.results:
                shape, dtype = stage.results[i]
                dtype = output.dtype if mode.narrows_indices and i in op.indices else dtype
                plan.results.append(Result(shape, dtype, nbytes(output) // dtype.itemsize))
            else:
                plan.results.append(Result(output.shape, output.dtype, None))
        plans.append(plan)
    return plans


def program_for(key: tuple[Hashable, ...], backend: Adapter, device: str) -> DeviceProgram:
    program = _programs.find(DeviceProgram, key) or _capturable.get(key)
    if program is None:
        _refuse_to_compile_in_a_graph(backend, device)
        with backend.keeping_current_gpu():
            program = _programs.add(DeviceProgram, key)
    return program


class _NoKeyError(Exception):
    """An argument is large or mutable, so it cannot be part of a key."""


def _key_of(value: Any) -> Hashable:
    """All that a plan can learn of an argument without reading the device."""
    kind = type(value)
    if kind in _EXACT_TYPES:
        return kind.__name__, value
    if kind is Buffer:
        return value.shape, value.dtype, value.strides, value.address % ALIGNMENT
    if kind is float:
        return struct.pack("d", value)  # 0.0 and -0.0 are equal, and NaN equals nothing.
    if kind in (list, tuple) and len(value) <= _LONGEST_LIST:
        return kind.__name__, *map(_key_of, value)
    raise _NoKeyError


@bounded(1024)
def _plans_for(*key: Hashable) -> list[list[Plan]]:
    return []


def _remembered_plans(op: Op, mode: Mode, arguments: Sequence[Any]) -> list[list[Plan]]:
    """A list that holds, or is to hold, the plans of all calls like this one."""
    try:
        return _plans_for(op, mode, *map(_key_of, arguments))
    except _NoKeyError:
        return []
