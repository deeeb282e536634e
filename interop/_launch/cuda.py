"""Loads an executable's kernels and launches them on a caller's stream, through NVIDIA's driver."""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from interop._launch.executable import Copy, Executable, Fill, Kernel, Loop, Step, slices_of
from interop._memory import XLA_ALIGNMENT, address_of, array_at, round_up

DEFAULT_STREAM = 1
"""`CU_STREAM_LEGACY`. A handle of 0 may instead mean each thread's own default stream."""

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

_MOST_UNUSED = 128
# A program of this many launches keeps a graph for each of its last few sets of addresses.
_GRAPH_SIZES, _MOST_GRAPHS = range(32, 4096), 4
_CALLS_BEFORE_A_GRAPH = 3
_STAGING_BYTES = 1 << 20
_STORE_BYTES = 2048
# A graph would read a copy's source again at each replay, but it keeps a kernel's parameters.
# This kernel's parameter is an address followed by words, and thread i stores word i there.
STORE_PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry xops_store(.param .align 8 .b8 block[%d])
{
    .reg .b32 %%r<2>;
    .reg .b64 %%rd<6>;
    mov.u32 %%r0, %%tid.x;
    mul.wide.u32 %%rd0, %%r0, 4;
    mov.b64 %%rd1, block;
    add.s64 %%rd2, %%rd1, %%rd0;
    ld.param.u32 %%r1, [%%rd2+8];
    ld.param.u64 %%rd3, [block];
    cvta.to.global.u64 %%rd4, %%rd3;
    add.s64 %%rd5, %%rd4, %%rd0;
    st.global.u32 [%%rd5], %%r1;
    ret;
}
""" % (8 + _STORE_BYTES)


_Prepared = tuple[Step, Any, int]
"""A step, what the driver needs for it, and where its addresses start in a program's table."""


class _Resources(NamedTuple):
    """What a program holds in the driver."""

    modules: list[driver.CUmodule]
    graphs: dict[tuple[int, ...], driver.CUgraphExec]


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


def _checked(returned: tuple[Any, ...]) -> Any:
    """The first value that a driver call returned after its status."""
    if returned[0] != _SUCCESS:
        meaning = driver.cuGetErrorString(returned[0])[1] or b"unknown"
        raise DriverError(f"The CUDA driver answered {returned[0].name}: {meaning.decode()}.")
    return returned[1] if len(returned) > 1 else None


class _Parameters(threading.local):
    """`count` kernel parameters of `words` 64-bit words each, for this thread alone.

    The driver takes an array of pointers to them, and has copied them when a launch returns.
    """

    def __init__(self, count: int, words: int = 1) -> None:
        self.values = np.zeros(count * words, np.int64)
        self.bytes = self.values.data.cast("B")
        self._pointers = address_of(self.values) + 8 * words * np.arange(count, dtype=np.int64)
        self.pointers = address_of(self._pointers)


class Gpu:
    """A GPU's primary context, which every framework shares. `with gpu:` makes it current."""

    def __init__(self, number: int) -> None:
        _checked(driver.cuInit(0))
        device = _checked(driver.cuDeviceGet(number))
        self.context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        with self:
            module = _checked(driver.cuModuleLoadData(STORE_PTX))
            self._store = _checked(driver.cuModuleGetFunction(module, b"xops_store"))
        self._store_parameter = _Parameters(1, 1 + _STORE_BYTES // 8)
        self._idle_staging: list[int] = []
        self._lock = threading.RLock()
        self._loaded: list[tuple[weakref.ref[Kernels], _Resources]] = []
        self.captured: set[Kernels] = set()
        """The programs in callers' CUDA graphs. Nothing tells us when a graph is destroyed."""

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self.context))

    def __exit__(self, *error: object) -> None:
        _checked(driver.cuCtxPopCurrent())

    def load(self, executable: Executable) -> "Kernels":
        # Unloading waits for the whole GPU, which spoils another thread's capture. So it is rare.
        if sum(owner() is None for owner, _ in self._loaded) >= _MOST_UNUSED:
            self.unload_unused()
        kept = (kernels for kernels in list(self.captured) if kernels.executable == executable)
        return next(kept, None) or Kernels(self, executable)

    def resources_of(self, owner: "Kernels") -> _Resources:
        """For `owner` to fill. They are released some time after it is gone."""
        resources = _Resources([], {})
        with self._lock:
            self._loaded.append((weakref.ref(owner), resources))
        return resources

    def unload_unused(self) -> None:
        with self._lock, self:
            unused = [resources for owner, resources in self._loaded if owner() is None]
            if any(map(any, unused)):
                # Their last launches may still be queued, on any stream.
                _checked(driver.cuCtxSynchronize())
            for modules, graphs in unused:
                while graphs:
                    _checked(driver.cuGraphExecDestroy(graphs.popitem()[1]))
                while modules:
                    _checked(driver.cuModuleUnload(modules.pop()))
            self._loaded = [entry for entry in self._loaded if entry[0]() or any(entry[1])]

    @contextlib.contextmanager
    def allocation(self, size: int) -> Iterator[int]:
        """Memory that is no framework's. Wait for the work that uses it before leaving."""
        with self:
            address = _checked(driver.cuMemAlloc(size))
            try:
                yield int(address)
            finally:
                _checked(driver.cuMemFree(address))

    def upload(
        self, stream: driver.CUstream, address: int, data: bytes, is_capturing: bool
    ) -> None:
        """Queues a copy of `data`, in whole 32-bit words. The context must be current."""
        if len(data) > _STORE_BYTES and not is_capturing:
            # The driver has read memory that is not pinned by the time that this returns.
            _checked(driver.cuMemcpyHtoDAsync(address, data, len(data), stream))
            return
        parameter = self._store_parameter
        for start in range(0, len(data), _STORE_BYTES):
            part = data[start : start + _STORE_BYTES]
            parameter.values[0] = address + start
            parameter.bytes[8 : 8 + len(part)] = part
            sizes = (1, 1, 1, len(part) // 4, 1, 1)
            _checked(driver.cuLaunchKernel(self._store, *sizes, 0, stream, parameter.pointers, 0))

    def read(self, stream: int, address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """A row-major array from the device, once the work that is queued on `stream` is done."""
        array = np.empty(shape, dtype)
        flat = array.reshape(-1).view(np.uint8)
        with self:
            staging = self._pinned_memory()
            for start in range(0, flat.size, _STAGING_BYTES):
                part = flat[start : start + _STAGING_BYTES]
                _checked(driver.cuMemcpyDtoHAsync(staging, address + start, part.size, stream))
                _checked(driver.cuStreamSynchronize(stream))
                part[:] = array_at(staging, part.shape, part.dtype, None)
            # Not after an interrupt, when a copy into it may still be queued.
            self._idle_staging.append(staging)
        return array

    def _pinned_memory(self) -> int:
        try:
            return self._idle_staging.pop()
        except IndexError:
            return int(_checked(driver.cuMemHostAlloc(_STAGING_BYTES, 0)))


class Kernels:
    """An executable that the launcher supports, loaded on a GPU. Threads may share it."""

    def __init__(self, gpu: Gpu, executable: Executable) -> None:
        self.gpu, self.executable = gpu, executable
        self._modules, self._graphs = gpu.resources_of(self)
        self._functions: dict[tuple[bytes, str, int], driver.CUfunction] = {}
        self.scratch_bytes = 0
        # The addresses that all steps take form one table. Each is a base that a launch is given,
        # plus an offset.
        self._bases: dict[int, tuple[int, int]] = {}
        self._table: list[tuple[int, int]] = []
        self._arguments, self._results = (len(executable.sizes(k)) for k in ("argument", "result"))
        with gpu:
            self._steps = self._prepare(executable.steps)
        self._base_of, self._offsets = np.array(self._table, np.int64).reshape(-1, 2).T.copy()
        self._parameters = _Parameters(len(self._table))
        counted = list(executable.walk())
        self._can_replay = sum(times for _, times in counted) in _GRAPH_SIZES and all(
            type(step) in (Kernel, Copy) for step, _ in counted
        )
        self._recent_addresses: collections.deque[tuple[int, ...]] = collections.deque(maxlen=16)
        self._lock = threading.Lock()

    def _prepare(self, steps: Sequence[Step]) -> list[_Prepared]:
        prepared = []
        for step in steps:
            first = len(self._table)
            for part in slices_of(step):
                if part.allocation not in self._bases:
                    self._bases[part.allocation] = self._locate(part.allocation)
                base, offset = self._bases[part.allocation]
                self._table.append((base, offset + part.offset))
            details: Any = None
            if isinstance(step, Kernel):
                details = (self._function(step), *step.grid, *step.block, step.shared_bytes)
            elif isinstance(step, Loop):
                details = self._prepare(step.body)
            prepared.append((step, details, first))
        return prepared

    def _locate(self, index: int) -> tuple[int, int]:
        """An allocation's base and offset. The bases are the arguments, results, scratch and 0."""
        kind, size, position = self.executable.allocations[index]
        scratch = self._arguments + self._results
        if kind == "scratch":
            offset = self.scratch_bytes
            self.scratch_bytes += round_up(size, XLA_ALIGNMENT)
            return scratch, offset
        if kind == "constant":
            return scratch + 1, self._constant(position)
        return position + (self._arguments if kind == "result" else 0), 0

    def _load(self, cubin: bytes) -> driver.CUmodule:
        self._modules.append(_checked(driver.cuModuleLoadData(cubin)))
        return self._modules[-1]

    @functools.cached_property
    def _constants_module(self) -> driver.CUmodule:
        return self._load(self.executable.constants_cubin)

    def _constant(self, position: int) -> int:
        symbol, content = self.executable.constants[position]
        address = int(_checked(driver.cuModuleGetGlobal(self._constants_module, symbol)))
        if content:
            _checked(driver.cuMemcpyHtoDAsync(address, content, len(content), DEFAULT_STREAM))
            # Any stream may launch the program next.
            _checked(driver.cuStreamSynchronize(DEFAULT_STREAM))
        return address

    def _function(self, kernel: Kernel) -> driver.CUfunction:
        key = (kernel.cubin, kernel.name, kernel.shared_bytes)
        if key not in self._functions:
            module = self._load(kernel.cubin)
            function = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
            if kernel.shared_bytes:
                # Without this, a kernel's static and dynamic shared memory are held to 48 KB.
                _checked(driver.cuFuncSetAttribute(function, _SHARED_LIMIT, kernel.shared_bytes))
            self._functions[key] = function
        return self._functions[key]

    def launch(self, handle: int, bases: Sequence[int], host_values: bytes, target: int) -> None:
        """Queues a copy of `host_values` to the address `target`, and then the program.

        `bases` are the addresses of its arguments, of its results, and of `scratch_bytes` bytes.
        """
        stream, parameters = driver.CUstream(handle), self._parameters
        np.add(np.array((*bases, 0), np.int64)[self._base_of], self._offsets, out=parameters.values)
        with self.gpu:
            is_capturing = _checked(driver.cuStreamIsCapturing(stream)) != _NOT_CAPTURING
            if is_capturing:
                self.gpu.captured.add(self)
            self.gpu.upload(stream, target, host_values, is_capturing)
            if is_capturing or not (self._can_replay and self._replay(tuple(bases), stream)):
                self._queue(self._steps, stream, is_capturing)

    def _queue(
        self, steps: Sequence[_Prepared], stream: driver.CUstream, is_capturing: bool
    ) -> None:
        addresses, pointers = self._parameters.values, self._parameters.pointers
        for step, details, first in steps:
            if type(step) is Kernel:
                _checked(driver.cuLaunchKernel(*details, stream, pointers + 8 * first, 0))
            elif type(step) is Copy:
                target, source = addresses[first : first + 2].tolist()
                _checked(driver.cuMemcpyDtoDAsync(target, source, step.size, stream))
            elif type(step) is Fill:
                fill = driver.cuMemsetD8Async if step.width == 1 else driver.cuMemsetD32Async
                count = step.target.size // step.width
                _checked(fill(addresses.item(first), step.value, count, stream))
            elif type(step) is Loop and _repays_a_graph(step) and not is_capturing:
                self._repeat_as_graph(details, step.trips, stream)
            elif type(step) is Loop:
                for _ in range(step.trips):
                    self._queue(details, stream, is_capturing)

    def _repeat_as_graph(
        self, body: Sequence[_Prepared], trips: int, stream: driver.CUstream
    ) -> None:
        """One launch for each trip. The driver frees a destroyed graph after its last launch."""
        graph = self._instantiate(body)
        try:
            for _ in range(trips):
                _checked(driver.cuGraphLaunch(graph, stream))
        finally:
            _checked(driver.cuGraphExecDestroy(graph))

    def _replay(self, bases: tuple[int, ...], stream: driver.CUstream) -> bool:
        """Queues the whole program as one graph, if these addresses keep coming back."""
        with self._lock:
            graph = self._graphs.pop(bases, None)
            if graph is None:
                self._recent_addresses.append(bases)
                if self._recent_addresses.count(bases) < _CALLS_BEFORE_A_GRAPH:
                    return False
                self._recent_addresses.clear()
                if len(self._graphs) == _MOST_GRAPHS:
                    _checked(driver.cuGraphExecDestroy(self._graphs.pop(next(iter(self._graphs)))))
                try:
                    graph = self._instantiate(list(_unrolled(self._steps)))
                except DriverError:  # The driver may have no memory for it.
                    return False
            # The graph that was used longest ago stays first.
            self._graphs[bases] = graph
            _checked(driver.cuGraphLaunch(graph, stream))
            return True

    def _instantiate(self, steps: Sequence[_Prepared]) -> driver.CUgraphExec:
        graph = _checked(driver.cuGraphCreate(0))
        try:
            before: list[driver.CUgraphNode] = []
            for step in steps:
                before = [self._add_node(graph, before, *step)]
            return _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            _checked(driver.cuGraphDestroy(graph))

    def _add_node(
        self,
        graph: driver.CUgraph,
        before: list[driver.CUgraphNode],
        step: Step,
        details: Any,
        first: int,
    ) -> driver.CUgraphNode:
        if isinstance(step, Copy):
            copy = driver.CUDA_MEMCPY3D()
            copy.dstMemoryType = copy.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
            copy.dstDevice, copy.srcDevice = self._parameters.values[first : first + 2].tolist()
            copy.WidthInBytes, copy.Height, copy.Depth = step.size, 1, 1
            context = self.gpu.context
            return _checked(driver.cuGraphAddMemcpyNode(graph, before, len(before), copy, context))
        node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.gridDimX, node.gridDimY, node.gridDimZ = details[:4]
        node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = details[4:]
        node.kernelParams = self._parameters.pointers + 8 * first
        return _checked(driver.cuGraphAddKernelNode(graph, before, len(before), node))


def _unrolled(steps: Sequence[_Prepared]) -> Iterator[_Prepared]:
    for step, details, first in steps:
        if isinstance(step, Loop):
            for _ in range(step.trips):
                yield from _unrolled(details)
        else:
            yield step, details, first


def _repays_a_graph(loop: Loop) -> bool:
    """To make a graph of a loop's body costs about as much as several trips' launches."""
    is_long = loop.trips >= 8 and len(loop.body) > 1 and loop.trips * len(loop.body) >= 128
    return is_long and all(type(step) in (Kernel, Copy) for step in loop.body)
