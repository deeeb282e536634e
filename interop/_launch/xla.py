"""Runs a program by XLA's own runtime: DLPack in, and a copy into the caller's memory.

XLA's stream waits for the caller's before the program, and the caller's waits for XLA's after it.
So any tensor may be dropped or overwritten at once on the caller's stream.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from interop import _dlpack, _private_jax, _streams
from interop._compile import Program, apart_from_caller, nbytes
from interop._frameworks import Adapter
from interop._jax_devices import Target
from interop._launch.plan import HOST, Operand, Plan, Result
from interop._op import Buffer, Tensor
from interop._streams import Stream


@dataclasses.dataclass
class _Producer:
    """`capsule(stream)` gives a capsule, and makes the consumer's `stream` wait for its data."""

    target: Target
    capsule: Callable[[int | None], Any]

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.target.dlpack

    def __dlpack__(self, stream: int | None = None, **options: Any) -> Any:
        return self.capsule(stream)


def _view(
    array: Tensor, offset: int, shape: Sequence[int], dtype: np.dtype, target: Target
) -> jax.Array:
    """A part of a JAX array's memory. To slice it would compile a program for each shape."""
    if (array.shape, array.dtype) == (shape, dtype):
        return array
    layout = _dlpack.layout(shape, dtype, target.dlpack)
    return jax.dlpack.from_dlpack(
        _Producer(target, lambda stream: layout.impose(array.__dlpack__(stream=stream), offset))
    )


def _imported(operand: Operand, buffer: Buffer, theirs: Stream | None, target: Target) -> jax.Array:
    if theirs is None:
        return _view(buffer.tensor, operand.offset, operand.shape, operand.dtype, target)
    layout = _dlpack.layout(operand.shape, operand.dtype, target.dlpack)

    def capsule(stream: int | None) -> Any:
        theirs.precede(stream)
        return layout.capsule(buffer.address + operand.offset)

    return jax.dlpack.from_dlpack(_Producer(target, capsule))


def _arguments(
    plan: Plan, buffers: Sequence[Buffer], streams: dict[Adapter, Stream], target: Target
) -> list[Any]:
    arrays: dict[Operand, Any] = {}
    for operand in set(plan.operands):
        source, offset, shape, dtype = operand
        if source == HOST:
            values = np.frombuffer(plan.host_values, dtype, math.prod(shape), offset)
            arrays[operand] = values.reshape(shape)
        else:
            buffer = buffers[source]
            arrays[operand] = _imported(operand, buffer, streams.get(buffer.adapter), target)
    return [arrays[operand] for operand in plan.operands]


def _copied(
    output: Tensor, result: Result, backend: Adapter, device: str, stream: Stream, target: Target
) -> Tensor:
    if 0 in result.shape:
        return backend.empty(result.shape, result.dtype, device)[0]
    layout = _dlpack.layout(result.shape, result.dtype, target.dlpack)
    tensor = backend.compact(backend.adopt(layout.impose(output.__dlpack__(stream=stream.handle))))
    # XLA would reuse its memory at once, while the copy is still queued.
    event = stream.record()
    if event is not None:
        _streams.hold(output, nbytes(output), event)
    return tensor


def run(
    program: Program,
    plan: Plan,
    buffers: Sequence[Buffer],
    backend: Adapter,
    device: str,
    target: Target,
) -> list[Tensor]:
    _streams.release()
    # What a later stage awaits has no tensor yet.
    present = [buffer for buffer in buffers if buffer.tensor is not None]
    # JAX's own arrays need no ordering: XLA's stream and allocator are theirs.
    adapters = dict.fromkeys([backend, *(buffer.adapter for buffer in buffers)])
    streams = {adapter: adapter.stream(device) for adapter in adapters if adapter.NAME != "jax"}
    try:
        with apart_from_caller(x64=True):
            outputs: Sequence[Tensor] = program.launch(_arguments(plan, buffers, streams, target))
        for stream in streams.values():
            for output in outputs[:1]:
                output.__dlpack__(stream=stream.handle)  # An export makes the stream wait.
    except BaseException:
        # After an interrupt no stream may be waiting, and yet the operands are about to be freed.
        for buffer in present:
            buffer.adapter.synchronize(buffer.tensor)
        raise

    pairs = list(zip(outputs[: len(plan.results)], plan.results, strict=True))
    if backend.NAME == "jax":
        with apart_from_caller(x64=True):
            tensors = [_view(y, 0, result.shape, result.dtype, target) for y, result in pairs]
        if not any(buffer.adapter is backend and buffer.tensor.committed for buffer in present):
            tensors = list(map(_private_jax.uncommitted, tensors))
    else:
        stream = streams[backend]
        tensors = [_copied(y, result, backend, device, stream, target) for y, result in pairs]
    if plan.check is not None:
        plan.check(np.asarray(outputs[-1]))
    return tensors
