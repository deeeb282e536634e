import contextlib
import gc

import harness  # noqa: F401  Sets the environment that frameworks read as they are imported.
import hypothesis
import jax
import pytest
from harness import native

from interop._dispatch import general_route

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
    }
    for argument, options in kinds.items():
        if argument in metafunc.fixturenames:
            metafunc.parametrize(argument, options)


def pytest_runtest_setup(item):
    gc.freeze()
    partial = item.config.getoption("frameworks")
    for mark in item.iter_markers("needs"):
        for name in mark.args:
            if name in native.NAMES and name not in chosen(item.config):
                pytest.skip(f"--frameworks leaves out {name}")
            if partial and not native.is_installed(name):
                pytest.skip(f"{name} is not installed")
    if item.get_closest_marker("gpu") and not native.reaches("jax", "gpu"):
        pytest.skip("no GPU")


@pytest.fixture(params=["host", "general"])
def route(request):
    """The CPU's shortcut, and the way that a GPU's tensors take."""
    with general_route() if request.param == "general" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def frameworks(request):
    return chosen(request.config)
