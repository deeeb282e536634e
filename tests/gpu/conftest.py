import pytest

from interop._launch import launcher


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("torch cannot reach the GPU")
    # A test's own use of JAX may have left another card current.
    module.cuda.set_device(0)
    return module


@pytest.fixture(params=["launcher", "XLA"])
def runtime(request, monkeypatch):
    """Runs a test in both ways, the second as XOPS_LAUNCH=xla does."""
    monkeypatch.setattr(launcher, "is_wanted", request.param == "launcher")
    return request.param
