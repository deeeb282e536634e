"""Reads the kernels of an executable that XLA has compiled for a GPU, and the order they run in.

This is the one home of XLA's private serialised format. It fails closed: a field that is not
listed here makes the executable, or that step of it, one that only XLA's runtime may run.

Field numbers are those of XLA's gpu_executable.proto, thunk.proto and kernel_spec.proto,
and for the values of constants, of hlo.proto and xla_data.proto.
"""

import dataclasses
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np


class UnreadableError(Exception):
    """The executable has a part that this reader does not know."""


class Slice(NamedTuple):
    """The `size` bytes from `offset` on, in the allocation with this index."""

    allocation: int
    offset: int
    size: int


class Kernel(NamedTuple):
    name: str
    cubin: bytes
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[Slice, ...]


class Copy(NamedTuple):
    target: Slice
    source: Slice
    size: int


class Fill(NamedTuple):
    """Repeats `value`, an unsigned integer of `width` bytes."""

    target: Slice
    value: int
    width: int


class Loop(NamedTuple):
    trips: int
    body: tuple["Step", ...]


class Foreign(NamedTuple):
    """A step that only XLA's runtime can take, such as a library's call or a branch."""

    reason: str
    waits: bool = False
    """Whether the host must first read a value from the device."""


Step = Kernel | Copy | Fill | Loop | Foreign


class Allocation(NamedTuple):
    kind: Literal["argument", "result", "constant", "scratch", "inlined"]
    """An inlined value lives in a kernel's registers, and has no address."""
    size: int
    position: int = 0
    """Among the program's arguments, results or constants."""


class Constant(NamedTuple):
    symbol: bytes
    """Its memory, in the executable's `constants_cubin`."""
    content: bytes


@dataclasses.dataclass(frozen=True)
class Executable:
    steps: tuple[Step, ...]
    allocations: tuple[Allocation, ...]
    constants: tuple[Constant, ...]
    constants_cubin: bytes

    def sizes(self, kind: str) -> list[int]:
        """In bytes, and in the order of their positions."""
        chosen = [allocation for allocation in self.allocations if allocation.kind == kind]
        return [allocation.size for allocation in sorted(chosen, key=lambda a: a.position)]

    def walk(self) -> Iterator[tuple[Step, int]]:
        """Each step but the loops themselves, and how many times it runs."""
        pending = [(step, 1) for step in reversed(self.steps)]
        while pending:
            step, times = pending.pop()
            if isinstance(step, Loop):
                pending.extend((inner, times * step.trips) for inner in reversed(step.body))
            else:
                yield step, times

    def refusal(self) -> str | None:
        """Why only XLA's runtime can run this, if that is so."""
        for step, _ in self.walk():
            if isinstance(step, Foreign):
                return step.reason
            for index, offset, size in slices_of(step):
                found = self.allocations[index : index + 1]
                if not found or found[0].kind == "inlined" or offset + size > found[0].size:
                    return "a step reaches outside the program's allocations"
        return None


def slices_of(step: Step) -> Sequence[Slice]:
    """The memory whose addresses a step takes, in order."""
    if isinstance(step, Kernel):
        return step.arguments
    return [part for part in step if isinstance(part, Slice)]


def read(serialized: bytes) -> Executable:
    """Reads the bytes of `compiled.runtime_executable().serialize()`."""
    import cramjam
    from google.protobuf.message import DecodeError

    undecodable = (DecodeError, cramjam.DecompressionError, struct.error)
    try:
        return _executable(_unwrap(serialized))
    except (*undecodable, LookupError, TypeError, ValueError) as error:
        raise UnreadableError(f"the executable has an unknown format ({error!r})") from error


class _Message:
    """A protobuf message, which may have only the `known` fields. None allows any."""

    def __init__(self, data: bytes, known: Collection[int] | None) -> None:
        from google.protobuf import empty_pb2, unknown_fields

        self.fields: dict[int, list[Any]] = {}
        for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data)):
            if known is not None and field.field_number not in known:
                raise UnreadableError(f"field {field.field_number} is not among {tuple(known)}")
            self.fields.setdefault(field.field_number, []).append(field.data)

    def _last(self, number: int, default: Any) -> Any:
        value = self.fields.get(number, [default])[-1]
        if type(value) is not type(default):
            raise UnreadableError(f"field {number} has an unexpected type")
        return value

    def integer(self, number: int) -> int:
        return self._last(number, 0)

    def data(self, number: int) -> bytes:
        return self._last(number, b"")

    def child(self, number: int, known: Collection[int] | None) -> "_Message":
        # By protobuf's rules, several values of one message field are merged.
        return _Message(b"".join(self.fields.get(number, ())), known)

    def children(self, number: int, known: Collection[int] | None) -> list["_Message"]:
        return [_Message(data, known) for data in self.fields.get(number, ())]


# The container: Riegeli files, each of which holds one message that was split into records.

_RIEGELI = b"\x83\xafp\xd1"
_BLOCK, _BLOCK_HEADER = 1 << 16, 24
# A chunk's header, without its hashes and counts: the size of its data, and its type.
_CHUNK = struct.Struct("<8xQ8xc15x")


def _varint(data: bytes, start: int = 0) -> tuple[int, int]:
    """The value at `start`, and where it ends."""
    end = start
    while data[end] & 0x80:
        end += 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(data[start : end + 1])), end + 1


def _varints(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data):
        value, at = _varint(data, at)
        yield value


def _decompress(codec: bytes, data: bytes) -> bytes:
    import cramjam

    if codec == b"\0":
        return data
    if codec != b"s":
        raise UnreadableError(f"compression {codec!r} is unknown")
    return bytes(cramjam.snappy.decompress_raw(data[_varint(data)[1] :]))


def _records(file: bytes) -> Iterator[bytes]:
    data = b"".join(file[at + _BLOCK_HEADER : at + _BLOCK] for at in range(0, len(file), _BLOCK))
    end = 0
    while end < len(data):
        size, kind = _CHUNK.unpack_from(data, end)
        start, end = end + _CHUNK.size, end + _CHUNK.size + size
        if kind == b"s":  # The file's signature.
            continue
        if kind != b"r" or end > len(data):
            raise UnreadableError(f"a chunk of type {kind!r} is unknown or cut short")
        codec, (length, at) = data[start : start + 1], _varint(data, start + 1)
        values, used = _decompress(codec, data[at + length : end]), 0
        for size in _varints(_decompress(codec, data[at : at + length])):
            yield values[used : used + size]
            used += size


def _joined(data: bytes, known: Collection[int] | None) -> _Message:
    """A message, whether it is stored whole or split into a Riegeli file."""
    if not data.startswith(_RIEGELI):
        return _Message(data, known)
    # The first record says of each other whether it is a part of the message, or one large field.
    manifest, *records = _records(data)
    parts, large_fields = [], {}
    for entry, record in zip(_Message(manifest, (1, 2)).children(2, (2, 3)), records, strict=True):
        if 3 in entry.fields:
            (field,) = entry.child(3, (1, 2)).children(1, (1,))
            large_fields[field.integer(1)] = [record]
        else:
            parts.append(record)
    message = _Message(b"".join(parts), known)
    if known is not None and not set(large_fields) <= set(known):
        raise UnreadableError(f"a field of {tuple(large_fields)} is not among {tuple(known)}")
    message.fields |= large_fields
    return message


def _unwrap(serialized: bytes) -> _Message:
    """The `GpuExecutableProto`, from inside JAX's header and PJRT's message."""
    size, start = _varint(serialized)
    with_options = _joined(serialized[start + size :], None)
    # These describe the program and its compiler, and have no bearing on a launch.
    descriptive = (2, 3, 6, 8, 9, 14, 15, 16, 17)
    return _joined(with_options.data(1), (1, 4, 10, 11, 12, 13, *descriptive))


# The program.


def _executable(program: _Message) -> Executable:
    entries = program.children(12, (1, 3))
    allocations = tuple(_allocations(program, [entry.integer(3) for entry in entries]))
    literals = dict(_literals(program)) if entries else {}
    constants = [Constant(entry.data(1), _content(literals[entry.data(1)])) for entry in entries]
    executable = Executable(
        _steps(program.children(13, None)), allocations, tuple(constants), program.data(4)
    )
    if executable.sizes("constant") != [len(constant.content) for constant in constants]:
        raise UnreadableError("a constant's values do not fill its memory")
    return executable


def _literals(program: _Message) -> Iterator[tuple[bytes, bytes]]:
    """Each constant's symbol and `LiteralProto`. XLA stores the values once, in the HLO module."""
    for computation in program.child(1, None).child(1, None).children(3, None):
        for data in computation.fields.get(2, ()):
            if b"constant" in data and (instruction := _Message(data, None)).data(2) == b"constant":
                name = re.sub(rb"[.;-]", b"_", instruction.data(1))
                yield b"buffer_for_" + name, instruction.data(8)


# The fields of a literal's values: those that hold raw bytes, and each other's size of integer.
_RAW_VALUES = (3, 8, 9, 11, 12, 13, 15, 16, 17, 18, 19, 20)
_INTEGER_VALUES = {2: 1, 4: 4, 5: 8, 6: 4, 7: 8}


def _content(literal: bytes) -> bytes:
    fields = _Message(literal, (1, *_RAW_VALUES, *_INTEGER_VALUES)).fields
    content = b"".join(part for number in _RAW_VALUES for part in fields.get(number, ()))
    for number, size in _INTEGER_VALUES.items():
        values = _varints(b"".join(fields.get(number, ())))
        content += np.fromiter(values, np.uint64).astype(f"u{size}").tobytes()
    return content


def _allocations(program: _Message, constants: Sequence[int]) -> Iterator[Allocation]:
    results, outputs = {}, program.children(11, (1, 2))
    for entry in outputs:
        # Several results form a flat tuple. The empty path is that tuple, or else the only result.
        path = tuple(_varints(entry.child(1, (1,)).data(1)))
        if path or len(outputs) == 1:
            (results[entry.child(2, (1,)).integer(1)],) = path or (0,)
    fields = (1, 2, 3, 5, 6, 7, 9, 11, 12)
    for index, allocation in enumerate(program.child(10, (1,)).children(1, fields)):
        size, is_argument = allocation.integer(2), allocation.integer(5)
        if allocation.integer(1) != index:
            raise UnreadableError("the allocations are out of order")
        if is_argument:
            yield Allocation("argument", size, allocation.integer(6))
        elif index in constants:
            yield Allocation("constant", size, constants.index(index))
        elif allocation.integer(3) or allocation.integer(12):
            yield Allocation("inlined", size)
        elif index in results:
            yield Allocation("result", size, results[index])
        else:
            yield Allocation("scratch", size)


_SEQUENCE, _BRANCH, _LOOP, _COPY, _ZERO, _FILL, _KERNEL = 2, 6, 7, 13, 19, 28, 36


def _steps(thunks: Iterable[_Message]) -> tuple[Step, ...]:
    steps: list[Step] = []
    for thunk in thunks:
        name = thunk.child(1, None).data(1).decode(errors="replace")
        try:
            steps.extend(_steps_of(thunk, name))
        except UnreadableError as error:
            steps.append(Foreign(f"{name}: {error}"))
    return tuple(steps)


def _steps_of(thunk: _Message, name: str) -> Sequence[Step]:
    """None for an empty copy or fill, whose addresses may be null."""
    (kind,) = set(thunk.fields) - {1}
    if kind == _KERNEL:
        return [_kernel(thunk.child(kind, (1, 2, 3, 6)))]
    if kind == _SEQUENCE:
        return _steps(thunk.child(kind, (1,)).children(1, None))
    if kind == _COPY:
        copy = thunk.child(kind, (1,)).child(1, (1, 2, 3))
        source, target = (_shaped_slice(copy.data(side)) for side in (1, 2))
        return [Copy(target, source, copy.integer(3))] if copy.integer(3) else []
    if kind == _ZERO:
        target = _shaped_slice(thunk.child(kind, (1,)).data(1))
        return [Fill(target, 0, 1)] if target.size else []
    if kind == _FILL:
        fill = thunk.child(kind, (1, 2))
        target = _slice(fill.data(1))
        return [Fill(target, fill.integer(2), 4)] if target.size else []
    if kind == _LOOP and 4 in (loop := thunk.child(kind, (1, 2, 3, 4))).fields:
        # With the trips counted, XLA's runtime does not evaluate the condition either.
        return [Loop(loop.integer(4), _steps(loop.child(3, (1,)).children(1, None)))]
    if kind in (_BRANCH, _LOOP):
        return [Foreign(f"{name} depends on a value on the device", waits=True)]
    return [Foreign(f"{name} is a step of kind {kind}, such as a library's call")]


def _slice(data: bytes) -> Slice:
    found = _Message(data, (1, 2, 3, 4))
    return Slice(found.integer(3), found.integer(1), found.integer(2))


def _shaped_slice(data: bytes) -> Slice:
    return _slice(_Message(data, (1, 2)).data(1))


def _kernel(thunk: _Message) -> Kernel:
    """Dependent launches, clusters and outputs to be zeroed first are fields not listed here."""
    if thunk.data(6):
        raise UnreadableError("the kernel takes TMA descriptors")
    kernel = thunk.child(3, (1, 2, 3, 4, 6))
    spec = kernel.child(2, (2, 3, 4, 5))
    buffers = [_shaped_slice(data) for data in thunk.fields.get(1, ())]
    arguments = []
    for packing in spec.child(5, (1,)).children(1, (1,)):
        pointers = packing.children(1, (1, 2))
        if [pointer.integer(1) for pointer in pointers] != [1]:
            raise UnreadableError("an argument is not the address of one buffer")
        arguments.append(buffers[pointers[0].integer(2)])
    grid, block = (
        tuple(map(sizes.integer, (1, 2, 3)))
        for sizes in (
            kernel.child(3, (2,)).child(2, (1, 2, 3)),
            kernel.child(4, (1,)).child(1, (1, 2, 3)),
        )
    )
    cubin = spec.child(2, (1,)).data(1)
    if not cubin or len(arguments) != spec.integer(3) or 0 in (*grid, *block):
        raise UnreadableError("the kernel lacks its cubin, an argument or a size")
    return Kernel(spec.data(4).decode(), cubin, grid, block, kernel.integer(6), tuple(arguments))
