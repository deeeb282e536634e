"""In deterministic mode, no program that is compiled for a GPU adds floats with atomics."""

import numpy as np
import pytest
from harness import h100

from interop._adapters import numpy as numpy_adapter
from interop._derivatives import VJP, vjp_arguments
from interop._dispatch import apply
from xops._durations.expand import EXPAND, ExpandArgs
from xops._durations.gaussian import GAUSSIAN, GaussianArgs
from xops._durations.pool import POOL, PoolArgs
from xops._slicing.as_strided import AS_STRIDED, AsStridedArgs

pytestmark = pytest.mark.compiler

X, DURATIONS = np.ones((8, 64, 48), "f4"), np.full((8, 64), 3)
ONE_LONG_TOKEN = np.tile([49] + [1] * 15, (8, 1))

# name: (op, arguments, whether it has atomics outside that mode)
CASES = {
    "expand": (EXPAND, ExpandArgs(X, DURATIONS, None, None, 0, False, True), True),
    "pool": (POOL, PoolArgs(X, ONE_LONG_TOKEN, None, "mean", None, True), True),
    "gaussian": (GAUSSIAN, GaussianArgs(X, DURATIONS, 0.1, None, None, None, True, False), False),
    "as_strided": (AS_STRIDED, AsStridedArgs(X, (999, 64), (1, 1), 0), True),
}


def atomics(op, args):
    with h100.programs_run() as programs:
        apply(VJP, vjp_arguments(op, args, [0], apply(op, args)))
    assert len(programs) == 2
    return sum(
        h100.count(lambda options, p=p: p.build(h100.device(), p.options | options)).atomics
        for p in programs
    )


@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward(device_path, monkeypatch, name):
    op, args, usually_has_some = CASES[name]
    if usually_has_some:
        assert atomics(op, args)
    monkeypatch.setattr(numpy_adapter, "is_deterministic", lambda: True)
    assert not atomics(op, args)
