"""The device path: one program, which reads and writes the caller's own memory.

The caller's framework allocates each result, and XLA is given that memory to write into. XLA's
stream waits for the caller's before the program, and the caller's waits for XLA's after it. So any
tensor may be dropped or overwritten at once on the caller's stream, as after its own operators.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from interop import _dlpack, _private_jax, _streams
from interop._compile import nbytes, raise_if_out_of_memory
from interop._frameworks import Adapter, adapter_of_type, two_accelerators
from interop._op import Buffer, Call, Op, Shape, Tensor
from interop._operands import lay_out, program
from interop._places import Place, place_of
from interop._streams import Stream
from interop._trees import first_jax_array

Result = tuple[Shape, np.dtype]


def run(backend: Adapter, device: str, op: Op, values: Sequence[Any]) -> Sequence[Tensor]:
    # JAX's own arrays need no ordering and no copy: XLA's stream and allocator are theirs.
    if backend.NAME == "jax":
        place, streams = place_of(*first_jax_array(values).sharding.device_set), {}
    else:
        place, streams = place_of(device), {backend: backend.stream(device)}
    given = list(values)
    for i, value in enumerate(values):
        adapter = adapter_of_type(type(value))
        if adapter is None:
            continue
        if adapter.NAME == "numpy":
            # NumPy's memory counts as the device's only in NumPy's own calls: XOPS_PATH=device.
            is_here = adapter is backend and value.ndim > 0
        else:
            where = adapter.device(value)
            is_here = where == device
            if adapter.NAME == "jax":
                is_here = value.sharding.device_set == {place.device}
            if not is_here:
                _refuse_second_accelerator(device, where, value)
        given[i] = adapter.buffer(value) if is_here else adapter.to_host(value)
        if is_here and adapter not in streams and adapter.NAME != "jax":
            streams[adapter] = adapter.stream(device)
    args = op.arguments(*given)
    call = (op.eager and op.eager(args)) or op.plan(args)
    try:
        return _run_call(call, op, backend, device, place, streams)
    except (RuntimeError, ValueError) as error:
        raise_if_out_of_memory(error)
        raise


def _refuse_second_accelerator(device: str, where: str, x: Tensor) -> None:
    is_movable = isinstance(x, jax.Array) and (not x.committed or device in where.split(","))
    if "cpu" not in (device, where) and not is_movable:
        raise two_accelerators(device, where)


def _run_call(
    call: Call, op: Op, backend: Adapter, device: str, place: Place, streams: dict[Adapter, Stream]
) -> Sequence[Tensor]:
    is_jax, has_status = backend.NAME == "jax", call.check is not None
    narrowed = op.indices if is_jax and not jax.enable_x64.value else ()
    deterministic = backend.is_deterministic()
    kernel = call.deterministic if deterministic and call.deterministic else call.kernel
    signature, operands = lay_out(call.arrays, place)
    modes = (deterministic, has_status, narrowed, is_jax, call.tuning.branches)
    compiled = program(kernel, call.static, signature, op.x64, place, *modes)
    results = call.results or compiled.results
    if is_jax:
        outputs = _launch(compiled, operands, place, streams)[0]
        tensors = _for_jax(outputs, results, narrowed, place, call)
        if call.check is not None:
            call.check(np.asarray(outputs[-1]))
        return tensors

    # The caller allocates each result, as a vector if it is a bucket, for XLA to write into.
    targets: list[Buffer] = []
    for (shape, dtype), size, (_, wanted) in zip(
        compiled.results, compiled.nbytes, results, strict=True
    ):
        allocated = (size // wanted.itemsize,) if call.results else shape
        tensor, address = backend.empty(allocated, wanted, device)
        targets += [Buffer(backend, tensor, address, shape, dtype, 0)]
        operands += targets[-1:] if size else ()
    outputs, capsules = _launch(compiled, operands, place, streams)

    tensors = []
    for target, output, capsule, result in zip(targets, outputs, capsules, results):  # noqa: B905
        if 0 in target.shape or _dlpack.header(capsule).data == target.address:
            tensor = target.tensor
            tensors += [backend.leading(tensor, result[0]) if call.results else tensor]
        else:
            tensors += [_copy_out(backend, streams[backend], place, output, capsule, result)]
    if call.check is not None:
        # The call's one wait. Through JAX it takes 110 us on an H100, and through torch 30.
        call.check(backend.to_host(backend.adopt(capsules[len(outputs) - 1])))
    return tensors


def _launch(
    compiled: Any, operands: Sequence[Any], place: Place, streams: dict[Adapter, Stream]
) -> tuple[Sequence[jax.Array], list[Any]]:
    """Runs the program between the streams' waits. Gives its outputs, and their capsules."""
    if _streams.held:
        _streams.release()
    for adapter in streams:
        streams[adapter].precede(place.stream)
    arrays = list(operands)
    for i, operand in enumerate(operands):
        if type(operand) is not Buffer:
            continue
        layout = _dlpack.layout(operand.shape, operand.dtype, place.dlpack)
        if i and operand is operands[i - 1]:  # Two windows that coincide share one import.
            arrays[i] = arrays[i - 1]
        elif operand.adapter.NAME == "jax":
            arrays[i] = _from_jax(operand, layout, place)
        else:
            arrays[i] = place.adopt(layout.capsule(operand.address))
    capsules: list[Any] = []
    try:
        outputs = compiled.launch(arrays)
        # An export makes its stream wait. The output backend's comes first, and gets every output.
        for adapter in streams:
            for output in outputs[:1] if capsules else outputs:
                capsules += [place.export(output, streams[adapter].handle)]
    except BaseException:
        # After an interrupt no stream may be waiting, and yet the operands are about to be freed.
        for operand in operands:
            if type(operand) is Buffer:
                operand.adapter.synchronize(operand.tensor)
        raise
    return outputs, capsules


def _from_jax(buffer: Buffer, layout: _dlpack.Layout, place: Place) -> jax.Array:
    whole = buffer.tensor
    if (buffer.shape, buffer.dtype) == (whole.shape, whole.dtype):
        return whole
    return place.adopt(layout.impose(place.export(whole, place.stream), buffer.address))


def _copy_out(
    backend: Adapter, stream: Stream, place: Place, output: jax.Array, capsule: Any, result: Result
) -> Tensor:
    """XLA declined the caller's memory, as its CPU client always does, and wrote to its own."""
    layout = _dlpack.layout(*result, place.dlpack)
    tensor = backend.compact(backend.adopt(layout.impose(capsule)))
    event = stream.record()
    if event is not None:
        _streams.hold(output, nbytes(output), event)
    return tensor


def _for_jax(
    outputs: Sequence[jax.Array],
    results: Sequence[Result],
    narrowed: Sequence[int],
    place: Place,
    call: Call,
) -> list[jax.Array]:
    """The outputs, or their leading parts: to slice them would compile for each shape."""
    arrays = []
    for i, (output, (shape, dtype)) in enumerate(zip(outputs, results)):  # noqa: B905
        layout = _dlpack.layout(shape, output.dtype if i in narrowed else dtype, place.dlpack)
        if call.results:
            output = place.adopt(layout.impose(place.export(output, place.stream)))
        arrays.append(output)
    buffers = [a for a in call.arrays if type(a) is Buffer and a.adapter.NAME == "jax"]
    if any(buffer.tensor.committed for buffer in buffers):
        return arrays
    return list(map(_private_jax.uncommitted, arrays))
