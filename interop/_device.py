"""The device path: plans a call, or finds its plan again, and has its one program run."""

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
from interop._op import Buffer, Call, Op, Route, Spec, Tensor
from interop._streams import not_capturable, would_wait
from interop._trees import first_jax_array

runs: collections.Counter[str] = collections.Counter()
"""How many programs the "launcher" and "XLA" have each run, for the benchmark to report."""

_capturable: dict[Hashable, DeviceProgram] = {}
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
    if is_jax:
        target = target_of(*first_jax_array(values).sharding.device_set)
    else:
        target = _target(backend.NAME, device)
    arguments = [v if type(v) in PLAIN else _argument(v, backend, device, target) for v in values]
    buffers = [argument for argument in arguments if type(argument) is Buffer]
    # Other frameworks' tensors have streams of their own, which XLA's path orders by events.
    for_launcher = (
        stream is not None
        and launcher.is_wanted
        and all(buffer.adapter is backend for buffer in buffers)
    )
    narrows = is_jax and not jax.enable_x64.value
    mode = Mode(target, backend.is_deterministic(), for_launcher, narrows)

    remembered = _remembered_plan(op, mode, arguments)
    if remembered:
        plan = remembered[0]
    else:
        for buffer in buffers if for_launcher else ():
            buffer.reader = functools.partial(_read, device, target)
        plan = _plan(op, mode, arguments, buffers, backend, device)
        if plan.check is None and not any(buffer.was_used for buffer in buffers):
            remembered.append(plan)

    program = _program(plan.program_key, backend, device)
    if program.kernels is not None and stream is not None:
        runs["launcher"] += 1
        return launcher.run(program.kernels, program, plan, buffers, backend, device, stream)
    adapters = {backend, *(buffer.adapter for buffer in buffers)}
    if any(adapter.in_cuda_graph(device) for adapter in adapters):
        action = f"run on XLA's own stream, since {program.refusal}"
        raise not_capturable(action, "Make it outside the capture.")
    runs["XLA"] += 1
    with backend.keeping_current_gpu():
        return xla.run(program, plan, buffers, backend, device, target)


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
        mode = Mode(_target(backend.NAME, device), backend.is_deterministic(), True, False)
        plan = _plan(op, mode, arguments, [], backend, device)
    except (RuntimeError, TypeError, ValueError, IndexError, MemoryError):
        return False  # If the fault is the arguments', the call itself will say so.
    program = _program(plan.program_key, backend, device)
    if plan.check is not None or program.kernels is None:
        return False
    _capturable[plan.program_key] = program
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


def _plan(
    op: Op,
    mode: Mode,
    arguments: Sequence[Any],
    buffers: list[Buffer],
    backend: Adapter,
    device: str,
) -> Plan:
    call = op.plan(op.arguments(*arguments), Route.DEVICE)
    assert isinstance(call, Call)
    if call.check is not None and backend.in_cuda_graph(device):
        raise would_wait()
    kernel = call.deterministic if mode.deterministic and call.deterministic else call.kernel
    signature, operands, host_values = lay_out(call.arrays, buffers, mode.target.alignment)
    has_status, has_branches = call.check is not None, call.tuning.branches
    key = (kernel, call.static, signature, op.x64, op.indices, has_status, has_branches, mode)
    results = []
    for i, output in enumerate(_program(key, backend, device).results):
        if call.results:
            shape, dtype = call.results[i]
            dtype = output.dtype if mode.narrows_indices and i in op.indices else dtype
            results.append(Result(shape, dtype, nbytes(output) // dtype.itemsize))
        else:
            results.append(Result(output.shape, output.dtype, None))
    return Plan(key, operands, host_values, results, call.check)


def _program(key: tuple[Hashable, ...], backend: Adapter, device: str) -> DeviceProgram:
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
def _plans_for(*key: Hashable) -> list[Plan]:
    return []


def _remembered_plan(op: Op, mode: Mode, arguments: Sequence[Any]) -> list[Plan]:
    """A list that holds, or is to hold, the plan of all calls like this one."""
    try:
        return _plans_for(op, mode, *map(_key_of, arguments))
    except _NoKeyError:
        return []
