"""Most of the tests' time is LLVM's, spent on programs that run once on a few numbers.

Before JAX 0.11 XLA's older emitters are used too, which plan memory differently. A test of
memory therefore compiles with `USUAL`, or is marked `optimised`.
"""

import os
import tempfile

import jax

import xops
from interop._compile import Program

# name: (quick, usual)
_OPTIONS = {
    "xla_backend_optimization_level": (0, 3),
    "xla_cpu_parallel_codegen_split_count": (1, 32),
}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = (False, True)

USUAL = {name: value for name, (_, value) in _OPTIONS.items()}

_FOR_CHILDREN = {}
_is_suspended = False


def turn_on():
    """For this process and its children, before JAX starts. Returns what cleans up."""
    flags = [f"--{name}={str(quick).lower()}" for name, (quick, _) in _OPTIONS.items()]
    given = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = _FOR_CHILDREN["XLA_FLAGS"] = " ".join([*flags, given])
    jax.devices()
    # JAX has read them now. TensorFlow's XLA reads them too, and aborts on any but the first.
    os.environ["XLA_FLAGS"] = " ".join([flags[0], given])
    folder = tempfile.TemporaryDirectory()
    cache = {
        "jax_compilation_cache_dir": jax.config.jax_compilation_cache_dir or folder.name,
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    for name, value in cache.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
    return folder.cleanup


def for_child():
    """What to add to the environment of a process that does not use TensorFlow's XLA."""
    return {} if _is_suspended else _FOR_CHILDREN


def suspend(monkeypatch):
    """For one test and its child processes, xops compiles as it does for users."""
    global _is_suspended
    if not _is_suspended:
        xops.clear_cache()
    _is_suspended, build = True, Program.build
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setattr(
        Program, "build", lambda self, device, options, *a: build(self, device, USUAL | options, *a)
    )


def resume():
    global _is_suspended
    _is_suspended = False
