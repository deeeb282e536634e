"""`interop.to`, and the questions that go with it."""

import collections
import dataclasses
import gc
import re

import equinox as eqx
import jax
import numpy as np
import pytest
from harness import ROOT, native
from harness.native import BFLOAT16, values
from support import DTYPES, assert_close, assert_same, layouts, random_bits, tensor

from interop._memory import aligned_copy
from xops import interop

pytestmark = pytest.mark.filterwarnings("ignore:JAX holds this")


def documented_sharing():
    """The docs' table: for each layout, the frameworks that share it."""
    text = (ROOT / "docs" / "interop.md").read_text().split("## When a copy happens")[1]
    lines = [line for line in text.split("\n## ")[0].splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {
        word: {name.lower() for name, cell in zip(header, row, strict=True) if cell == "shares"}
        for row in rows
        for word in re.findall(r"\*(.+?)\*", row[0])
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_table_of_copies_holds_for_every_pair(source, target, dtype):
    if source == target:
        x = tensor(source, np.ones(3, dtype))
        assert interop.shares_memory(x, interop.to(x, target, copy=False))
        return
    array = (np.arange(45).reshape(3, 5, 3) % 7 + 1).astype(dtype)
    made, table = layouts(source, array), documented_sharing()
    if source == "numpy":
        made["plain"] = aligned_copy(array)
        made["offset"] = aligned_copy(np.concatenate([array[:1], array]))[1:]
        if dtype.itemsize == 1:
            del made["unaligned"], made["big-endian"]
    for layout, x in made.items():
        shared, copied = interop.to(x, target), interop.to(x, target, copy=True)
        assert native.name_of(shared) == native.name_of(copied) == target
        assert values(shared).dtype == dtype
        assert_close(shared, array, 0)
        assert_close(copied, array, 0)
        assert not interop.shares_memory(x, copied)
        assert interop.shares_memory(x, shared) == (target in table[layout]), layout
        if target in table[layout]:
            assert interop.shares_memory(x, interop.to(x, target, copy=False))
        else:
            with pytest.raises(ValueError, match=f"{target} cannot share this tensor: it"):
                interop.to(x, target, copy=False)


@pytest.mark.host_only
def test_bits_survive_on_either_path(source, target, path):
    for dtype in DTYPES:
        for shape in [(), (0, 3), (1, 70, 1)]:
            array = random_bits(np.random.default_rng(0), shape, dtype)
            assert_same(interop.to(tensor(source, array), target), array, target)


def test_dlpack_takes_every_layout(source, target, device_path):
    array = np.arange(1, 61, dtype="f4").reshape(3, 4, 5)
    for x in layouts(source, array).values():
        assert_close(interop.to(x, target), array, 0)


def test_sharing_is_real_and_a_copy_is_too(mutable, target):
    array = aligned_copy(np.zeros(64, "f4"))
    x = array if mutable == "numpy" else tensor(mutable, array)
    shared, copied = interop.to(x, target, copy=False), interop.to(x, target, copy=True)
    x[3] = 7
    assert (values(shared)[3], values(copied)[3]) == (7, 0)


def test_shared_memory_outlives_its_source(source, target):
    moved = interop.to(tensor(source, np.full(1 << 16, 3, "f4")), target)
    gc.collect()
    others = [tensor(source, np.zeros(1 << 16, "f4")) for _ in range(4)]
    assert (values(moved) == 3).all()
    assert len(others) == 4


def test_broadcast_memory(mutable, target):
    row = tensor(mutable, np.arange(3, dtype="f4"))
    if mutable == "numpy":
        x = np.lib.stride_tricks.as_strided(row, (2, 3), (0, 4))
    else:
        x = native.load(mutable).as_strided(row, (2, 3), (0, 1))
    moved = interop.to(x, target)
    assert values(moved).tolist() == [[0, 1, 2]] * 2
    assert interop.shares_memory(x, moved) == (target in documented_sharing()["broadcast"])


def test_numpy_sees_immutable_memory_as_read_only(framework):
    array = interop.to(tensor(framework, np.ones(3, "f4")), "numpy")
    assert array.flags.writeable == (framework not in ("jax", "tensorflow"))


def test_nests_keep_their_types_and_dtype_spares_indices(framework):
    Pair = collections.namedtuple("Pair", "ids mask")
    batch = collections.OrderedDict(
        z=[np.ones(2), "text", None, 1.5], a=Pair(np.arange(2), (np.array([True]),))
    )
    spelt = tensor(framework, np.ones(1, BFLOAT16)).dtype
    moved = interop.to(batch, framework, dtype=spelt)
    assert (type(moved), list(moved)) == (collections.OrderedDict, ["z", "a"])
    assert moved["z"][1:] == ["text", None, 1.5]
    assert_same(moved["z"][0], np.ones(2, BFLOAT16), framework)
    assert_same(moved["a"].ids, np.arange(2), framework)
    assert_same(moved["a"].mask[0], [True], framework)
    assert_same(interop.to(moved["z"][0], dtype="float32"), np.ones(2, "f4"), framework)
    assert isinstance(batch["z"][0], np.ndarray)
    assert interop.synchronize(moved) is moved


def test_each_frameworks_spelling_of_the_cpu(framework):
    x = tensor(framework, np.ones(2, "f4"))
    own = x.place if framework == "paddle" else x.device
    for device in (own, "cpu", "/CPU:0", "cpu:0"):
        assert interop.device_of(interop.to(np.ones(2, "f4"), framework, device=device)) == "cpu"
    assert interop.framework_of(x) == framework
    expected = "cuda:0" if native.reaches(framework, "gpu") else "cpu"
    assert interop.device_of(interop.to(x, device="auto")) == expected


@pytest.mark.parametrize("device", ["cuda:99", "gpu:99", "/GPU:99", "/device:GPU:99"])
def test_a_gpu_that_is_not_there(framework, device):
    with pytest.raises(ValueError, match=r"sees \d GPUs.*auto"):
        interop.to(np.ones(2), framework, device=device)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"framework": "pytorch"}, ValueError, "numpy, jax, torch"),
        ({"device": "disk"}, ValueError, "device is 'disk'"),
        ({"device": 0}, TypeError, "device is 0"),
        ({"dtype": "int32"}, ValueError, "floating-point leaves"),
        ({"dtype": "flaot"}, TypeError, "flaot"),
        ({"dtype": "float16", "copy": False}, ValueError, "copy is False"),
        ({"copy": "yes"}, TypeError, "copy"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        interop.to(np.ones(2), **options)


def test_wide_data_keeps_its_bits_in_jax_with_a_warning():
    wide = np.array([2**40 + 1])
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        assert_same(interop.to(wide, "jax"), wide)


def test_gradients_do_not_cross(frameworks):
    if "torch" in frameworks:
        x = tensor("torch", [1.0]).requires_grad_()
        assert not interop.to(x).requires_grad
        assert interop.to(x, "numpy").tolist() == [1]
    with pytest.raises(TypeError, match="tracer"):
        jax.grad(lambda x: interop.to(x, "numpy"))(1.0)


def test_what_is_no_tensor():
    with pytest.raises(TypeError, match="x is a str"):
        interop.framework_of("text")
    with pytest.raises(TypeError, match="mask"):
        interop.to(np.ma.masked_array([1.0], [True]), "jax")


def test_another_kind_of_mapping_is_left_as_it_was():
    original = collections.ChainMap({}, {"a": np.ones(2, "f4")})
    assert interop.framework_of(interop.to(original, "jax")["a"]) == "jax"
    assert interop.framework_of(original["a"]) == "numpy"


@pytest.mark.needs("torch", "paddle")
@pytest.mark.host_only
def test_a_dtype_that_the_target_lacks_is_refused_on_either_path(path):
    with pytest.raises(TypeError, match="uint16"):
        interop.to(tensor("torch", np.ones(3, "u2")), "paddle")


def test_dataclasses_and_pytrees_are_entered(target):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Batch:
        parts: dict
        model: eqx.Module
        name: str = "a"

    layer = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    batch = Batch({"x": np.ones(2, "f4")}, layer)
    moved = interop.synchronize(interop.to([batch], target, dtype="float16"))[0]
    assert (type(moved), moved.name, moved.model.in_features) == (Batch, "a", 2)
    assert_same(moved.parts["x"], np.ones(2, "f2"), target)
    assert_same(moved.model.weight, np.asarray(layer.weight, "f2"), target)
    assert batch.parts["x"].dtype == layer.weight.dtype == np.float32
