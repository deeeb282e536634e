"""The reader, on what this JAX compiles for a GPU that is not there."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import h100
from harness.native import BFLOAT16

import xops
from interop._compile import Program
from interop._derivatives import VJP, vjp_arguments
from interop._dispatch import apply
from interop._launch import executable, launcher
from interop._launch.executable import Copy, Fill, Foreign, Kernel, Slice, UnreadableError
from xops._durations.expand import EXPAND, ExpandArgs

pytestmark = pytest.mark.compiler

X, DURATIONS = np.ones((3, 50, 96), "f4"), np.full((3, 50), 2)
FRAMES, LOGITS = np.ones((3, 100, 96), "f4"), np.zeros((6, 5000), "f4")
FORWARD = ExpandArgs(X, DURATIONS, None, None, 0, False, True)

HEADLINES = {
    "expand": lambda: xops.expand(X, DURATIONS, max_len=100, check=False),
    "its gradient": lambda: apply(VJP, vjp_arguments(EXPAND, FORWARD, [0], [FRAMES])),
    "pool": lambda: xops.pool_by_duration(FRAMES, DURATIONS),
    "select": lambda: xops.select(X, 1, 7),
    "strided_slice": lambda: xops.strided_slice(X, [1], [None], [None], [-2]),
    "categorical": lambda: xops.categorical(logits=LOGITS, seed=1),
}


def built(fn, *arrays):
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    program = Program(fn, specs, True, h100.device())
    return program, program.build(h100.device(), launcher.OPTIONS)


def kernels_of(found):
    return [step for step, _ in found.walk() if isinstance(step, Kernel)]


@pytest.mark.parametrize(
    ("name", "capability"),
    [*((name, (9, 0)) for name in HEADLINES), *(("expand", c) for c in ((8, 0), (8, 9), (10, 0)))],
    ids=str,
)
def test_no_headline_op_falls_back(device_path, name, capability):
    with h100.programs_run() as programs:
        HEADLINES[name]()
    (program,) = programs
    found = launcher.read(program, program.build(h100.device(capability), launcher.OPTIONS))
    assert kernels_of(found)
    for kernel in kernels_of(found):
        assert kernel.cubin.startswith(b"\x7fELF") and kernel.name.encode() in kernel.cubin
        assert np.prod(kernel.block) <= 1024 and kernel.arguments


def test_the_trial_has_all_that_it_is_to_try():
    found = launcher.read(*built(launcher.trial, *np.zeros((2, 64), "i4")))
    assert {(type(step), times) for step, times in found.walk()} >= {
        (Copy, 1),
        (Kernel, 64),
        (Copy, 64),
    }
    assert (np.arange(64, dtype="i4") ** 2).tobytes() in [c.content for c in found.constants]


def test_a_kernel_takes_its_argument_and_then_its_result():
    found = launcher.read(*built(lambda unused, x: (x[::2] + 1,), X, DURATIONS))
    (kernel,) = kernels_of(found)
    taken = [found.allocations[part.allocation] for part in kernel.arguments]
    assert taken == [("argument", DURATIONS.nbytes, 1), ("result", DURATIONS[::2].nbytes, 0)]


def test_constants_of_every_type_keep_their_bits():
    types = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
    types += [BFLOAT16, jnp.float8_e4m3fn, jnp.float8_e5m2]
    # JAX may pass one of over 1,024 bytes as an argument.
    tables = [np.random.default_rng(0).integers(-99, 99, 60).astype(dtype) for dtype in types]
    found = launcher.read(*built(lambda i: tuple(jnp.asarray(t)[i] for t in tables), DURATIONS))
    assert {c.content for c in found.constants} >= {table.tobytes() for table in tables}


def test_a_large_constant_is_read_whole_or_left_to_xla():
    table = np.random.default_rng(0).random(50_000, "f4")
    program, compiled = built(lambda i: (jnp.asarray(table)[i],), DURATIONS)
    found = executable.read(compiled.runtime_executable().serialize())
    if table.nbytes in found.sizes("argument"):
        with pytest.raises(UnreadableError, match="not the function's own"):
            launcher.read(program, compiled)
    else:
        assert [constant.content for constant in found.constants] == [table.tobytes()]


def test_a_branch_is_left_to_xla():
    branching = built(lambda x: (jax.lax.cond(x[0, 0, 0] > 0, jnp.cumsum, jnp.ravel, x),), X)
    with pytest.raises(UnreadableError, match="depends on a value on the device"):
        launcher.read(*branching)


def test_a_damaged_executable_is_refused():
    whole = built(lambda x: (x + 1,), X)[1].runtime_executable().serialize()
    for damaged in (b"", whole[: len(whole) // 2], whole[1:], whole.replace(b"\x83\xafp", b"abc")):
        with pytest.raises(UnreadableError):
            executable.read(damaged)


def message(**fields):
    """Protobuf for small integers and short strings. `f3=` is field 3."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    return b"".join(
        varint(int(name[1:]) << 3) + varint(value)
        if isinstance(value, int)
        else varint(int(name[1:]) << 3 | 2) + varint(len(value)) + value
        for name, value in fields.items()
    )


def step_of(**thunk):
    (step,) = executable._steps([executable._Message(message(**thunk), None)])
    return step


PART = message(f1=16, f2=8, f3=2)


def kernel_thunk(thunk=None, kernel=None, packing=None):
    packing = packing or message(f1=message(f1=1))
    spec = message(f2=message(f1=b"cubin"), f3=1, f4=b"name", f5=message(f1=packing))
    grid, block = message(f2=message(f1=5, f2=1, f3=1)), message(f1=message(f1=32, f2=2, f3=1))
    body = message(f2=spec, f3=grid, f4=block, f6=64, **kernel or {})
    return message(f1=message(f1=PART), f3=body, **thunk or {})


def test_fills_and_kernels():
    part = Slice(2, 16, 8)
    assert step_of(f19=message(f1=message(f1=PART))) == Fill(part, 0, 1)
    assert step_of(f28=message(f1=PART, f2=7)) == Fill(part, 7, 4)
    assert step_of(f36=kernel_thunk()) == Kernel(
        "name", b"cubin", (5, 1, 1), (32, 2, 1), 64, (part,)
    )


@pytest.mark.parametrize(
    "thunk",
    [
        {"f99": b""},
        {"f28": message(f1=PART, f2=7, f3=1)},
        {"f36": kernel_thunk(thunk={"f4": 1})},
        {"f36": kernel_thunk(thunk={"f5": b"\0"})},
        {"f36": kernel_thunk(thunk={"f6": message(f1=b"")})},
        {"f36": kernel_thunk(kernel={"f5": message(f1=2)})},
        {"f36": kernel_thunk(packing=message(f2=b"1234"))},
        {"f36": kernel_thunk(packing=message(f1=message(f1=2)))},
    ],
    ids=["thunk", "field", "PDL", "zeroed", "TMA", "cluster", "scalar", "relocation"],
)
def test_whatever_is_unknown_is_left_to_xla(thunk):
    assert isinstance(step_of(**thunk), Foreign)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_the_assembler_takes_the_kernel_that_stores_host_values(tmp_path, architecture):
    from interop._launch.cuda import STORE_PTX

    (tmp_path / "store.ptx").write_bytes(STORE_PTX)
    subprocess.run(["ptxas", f"-arch={architecture}", "store.ptx"], cwd=tmp_path, check=True)
