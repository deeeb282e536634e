"""Finds the programs that calls would need, and compiles them, without making the calls."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from interop import _cpu, _device, _dispatch
from interop._derivatives import VJP, vjp_arguments
from interop._frameworks import adapter_named, adapter_of
from interop._memory import ALIGNMENT, address_of, is_inexact
from interop._op import Array, Buffer, Call, Op, Route, Shape, Tensor
from interop._trees import fetch

ProgramKey = tuple[Any, ...]


class Rehearsal:
    """For calls whose data lies where `data` does."""

    def __init__(self, data: Tensor) -> None:
        self._data, self._backend = data, adapter_of(data) or adapter_named("numpy")
        self._device = self._backend.device(data)
        self._on_host = _dispatch.choose_path(self._device) is _cpu.run
        self._scratch = np.zeros(0, np.uint8)

    def is_on_device(self, value: Any) -> bool:
        adapter = adapter_of(value)
        if self._on_host or adapter is None:
            return False
        is_apart = adapter.NAME == "numpy" and (adapter is not self._backend or not value.ndim)
        return not is_apart and adapter.device(value) == self._device

    def stand_in(self, like: Any, values: np.ndarray) -> Array:
        """What a plan would see of a tensor that has `values`, and lies where `like` does."""
        if not self.is_on_device(like):
            return values
        shape, dtype = values.shape, values.dtype
        return Buffer(self._backend, like, 0, shape, dtype, len(shape), reader=lambda _: values)

    def zeros(self, like: Any, shape: Shape, dtype: np.dtype) -> Array:
        """The same for zeros, which all share their memory."""
        size = math.prod(shape) * dtype.itemsize
        if len(self._scratch) < size:
            # Zeros from the system take no memory until they are written to.
            memory = np.zeros(2 * size + ALIGNMENT, np.uint8)
            self._scratch = memory[-address_of(memory) % ALIGNMENT :]
        return self.stand_in(like, np.ndarray(shape, dtype, self._scratch))

    def check(self, op: Op, args: Any) -> None:
        """Raises if a call would, before it runs."""
        values = [fetch(value) for value in args]
        stand_ins = [
            self.stand_in(like, value) if isinstance(value, np.ndarray) else value
            for like, value in zip(args, values, strict=True)
        ]
        self._of_one_call(op, op.arguments(*stand_ins))

    def programs(self, op: Op, args: Any, wanted: Sequence[int] = ()) -> frozenset[ProgramKey]:
        """Those of a call, and of the gradients of the arguments at `wanted`."""
        found = set(self._of_one_call(op, args))
        if wanted:
            results = [spec for spec in op.result_specs(args) if is_inexact(spec.dtype)]
            cotangents = [self.zeros(self._data, spec.shape, spec.dtype) for spec in results]
            packed = vjp_arguments(op, args, wanted, cotangents)
            found.update(self._of_one_call(VJP, VJP.arguments(*packed)) if results else ())
        return frozenset(found)

    def _of_one_call(self, op: Op, args: Any) -> list[ProgramKey]:
        if self._on_host:
            return _cpu.keys_of(op, args)
        call = op.plan(args, Route.DEVICE)
        assert isinstance(call, Call)
        return _device.keys_of(op, call, self._backend, self._device, self._data)

    def compile(self, programs: Iterable[ProgramKey]) -> Iterator[None]:
        """Yields as each becomes ready."""

        def make_ready(program: ProgramKey) -> None:
            if self._on_host:
                _cpu.program(*program)
            else:
                _device.program_for(program, self._backend, self._device)

        # XLA releases the GIL while it compiles, but tracing holds it, so more threads gain little.
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
        try:
            yield from pool.map(make_ready, programs)
        finally:
            pool.shutdown(cancel_futures=True)
