"""Programs that are kept on disk."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest
from harness.machine import compiles
from support import assert_same, run_code, tensor

import xops
from interop import _compile, _disk
from xops import interop

X, DURATIONS = np.arange(6, dtype="f4").reshape(2, 3), np.array([[2, 0, 1], [1, 1, 0]])
EXPECTED = xops.reference.expand(X, DURATIONS)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XOPS_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"


def compiles_of_a_first_call(name="numpy"):
    xops.clear_cache()
    with compiles() as seen:
        assert_same(xops.expand(tensor(name, X), DURATIONS), EXPECTED)
    return len(seen)


def test_a_stored_program_is_neither_traced_nor_compiled(frameworks, path, folder, monkeypatch):
    name = "torch" if "torch" in frameworks else frameworks[-1]
    assert compiles_of_a_first_call(name) >= 1
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    monkeypatch.setattr(_compile.jax, "jit", lambda *args, **options: None)
    assert compiles_of_a_first_call(name) == 0


def test_by_default_a_later_process_finds_it_in_the_users_cache(tmp_path):
    code = """
        import os, jax, numpy as np
        del os.environ["XOPS_CACHE_DIR"]
        settings, seen = dict(jax.config.values), []
        jax.monitoring.register_event_duration_secs_listener(lambda name, *a, **k: seen.append(name))
        import xops
        print(xops.categorical(logits=np.arange(9.0), seed=0), len(seen) > 0)
        assert settings == dict(jax.config.values)
    """
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    first, second = (run_code(code, **home).split() for _ in "ab")
    assert (first[1:], second) == (["True"], [first[0], "False"])
    assert len(list(tmp_path.rglob("*.xla"))) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + bytes(9)]
)
def test_a_damaged_entry_costs_one_compile(folder, damage):
    compiles_of_a_first_call()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles_of_a_first_call(), compiles_of_a_first_call()] == [1, 0]


def test_a_full_disk_or_a_folder_that_cannot_be_made_costs_only_time(folder, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        assert compiles_of_a_first_call() == 1
    assert not list(folder.iterdir())
    (folder / "file").touch()
    monkeypatch.setenv("XOPS_CACHE_DIR", str(folder / "file"))
    assert compiles_of_a_first_call() == 1
    monkeypatch.setenv("XOPS_CACHE_DIR", "~no-such-user/cache")
    assert compiles_of_a_first_call() == 1


def test_a_folder_that_others_can_write_to_is_not_used(folder):
    compiles_of_a_first_call()
    folder.chmod(0o777)
    assert compiles_of_a_first_call() == 1


def test_an_entry_is_tied_to_the_source_and_to_xlas_flags(folder, monkeypatch):
    compiles_of_a_first_call()
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    assert compiles_of_a_first_call() == 1
    monkeypatch.setitem(_disk._sources, "xops", "another source")
    assert compiles_of_a_first_call() == 1


def test_a_wrapped_function_is_not_stored_since_its_source_may_change(folder):
    assert_same(interop.wrap(lambda x: x + 1)(X), X + 1)
    assert not list(folder.iterdir())


def test_the_folder_is_bounded_and_keeps_what_was_used_last(folder, monkeypatch):
    compiles_of_a_first_call()
    (used,) = folder.iterdir()
    (folder / "stale.xla").write_bytes(bytes(1 << 20))
    os.utime(used, (0, 0))
    compiles_of_a_first_call()
    monkeypatch.setattr(_disk, "MOST_BYTES", 1 << 20)
    xops.select(X, 0, 0)
    assert used.exists() and len(list(folder.iterdir())) == 2


def test_the_source_that_counts_is_the_one_that_was_imported(folder, monkeypatch):
    compiles_of_a_first_call()
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.suffix == ".py"))
    assert compiles_of_a_first_call() == 0
