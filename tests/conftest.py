import gc

import harness  # noqa: F401  Sets the environment that frameworks read as they are imported.
import hypothesis
import jax
import pytest
import quick_compiles
import support
from harness import native

from interop import _dispatch

jax.config.update("jax_num_cpu_devices", 8)

# With five frameworks loaded, a full collection takes a second.
gc.set_threshold(100_000, 20, 100)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--frameworks",
        help="Test only these, as in numpy,jax. By default a missing package is a failure.",
    )
    parser.addoption(
        "--rehearse-gpu", action="store_true", help="Lets the CPU stand in for the GPU of -m gpu."
    )
    parser.addoption(
        "--quick-compiles",
        action="store_true",
        help="Spares LLVM's optimiser, but for tests marked `optimised`, and shares all compiles.",
    )


def pytest_configure(config):
    if config.getoption("quick_compiles"):
        config.add_cleanup(quick_compiles.turn_on())


def chosen(config):
    given = config.getoption("frameworks")
    return given.split(",") if given else list(native.NAMES)


def pytest_ignore_collect(collection_path, config):
    for name in set(native.NAMES) - set(chosen(config)):
        if collection_path.name.startswith(f"test_{name}"):
            return True
    return None


def pytest_generate_tests(metafunc):
    names = chosen(metafunc.config)
    kinds = {
        "framework": names,
        "source": names,
        "target": names,
        "differentiable": [n for n in names if n != "numpy"],
        "mutable": [n for n in names if n not in ("jax", "tensorflow")],
        "foreign": [n for n in names if n not in ("numpy", "jax")],
    }
    for argument, options in kinds.items():
        if argument in metafunc.fixturenames:
            metafunc.parametrize(argument, options)

    # A test that names `path` runs on both of the CPU's. Those and the op suites run on a GPU too.
    test = metafunc.definition
    paths = ["cpu", "device"] if "path" in metafunc.fixturenames else ["cpu"]
    if (paths[1:] or test.path.parent.name == "ops") and not test.get_closest_marker("host_only"):
        paths.append(pytest.param("gpu", marks=pytest.mark.gpu))
    if paths[1:]:
        metafunc.parametrize("placement", paths, indirect=True)


def pytest_collection_modifyitems(config, items):
    # Unless they were asked for, over a thousand skips would hide those that matter.
    for mark in ["compiler", "slow", *([] if native.reaches("jax", "gpu") else ["gpu"])]:
        if mark not in config.getoption("markexpr"):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(mark)])
            items[:] = [item for item in items if not item.get_closest_marker(mark)]


def pytest_runtest_setup(item):
    # Frozen garbage stays for good, and Paddle's makes its later graphs crash: see docs/interop.md.
    gc.collect()
    gc.freeze()
    partial = item.config.getoption("frameworks")
    for mark in item.iter_markers("needs"):
        for name in mark.args:
            if name in native.NAMES and name not in chosen(item.config):
                pytest.skip(f"--frameworks leaves out {name}")
            if partial and not native.is_installed(name):
                pytest.skip(f"{name} is not installed")
    on_a_stand_in = item.config.getoption("rehearse_gpu") and hasattr(item, "callspec")
    on_a_stand_in = on_a_stand_in and item.callspec.params.get("placement") == "gpu"
    if item.get_closest_marker("gpu") and not (on_a_stand_in or native.reaches("jax", "gpu")):
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def placement(request, monkeypatch):
    """Where a test's tensors lie, and which way they go: "cpu", "device" or "gpu"."""
    name = getattr(request, "param", "cpu")
    stands_in = name == "gpu" and request.config.getoption("rehearse_gpu")
    monkeypatch.setattr(_dispatch, "device_path_on_cpu", name == "device" or stands_in)
    support.use_gpu_branches_on_the_device_path(monkeypatch)
    if name == "gpu":
        support.move_to(monkeypatch, "cpu" if stands_in else "gpu", chosen(request.config))
    return name


@pytest.fixture(autouse=True)
def optimised(request, monkeypatch):
    if request.config.getoption("quick_compiles") and request.node.get_closest_marker("optimised"):
        quick_compiles.suspend(monkeypatch)
    else:
        quick_compiles.resume()


@pytest.fixture
def path(placement):
    return placement


@pytest.fixture
def device_path(placement, monkeypatch):
    monkeypatch.setattr(_dispatch, "device_path_on_cpu", True)


@pytest.fixture
def frameworks(request, placement):
    return [n for n in chosen(request.config) if n == "numpy" or native.reaches(n, support.device)]
