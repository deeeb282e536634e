"""Exact, fast tensor operations for NumPy, JAX, PyTorch, Paddle and TensorFlow.

>>> xops.expand(np.array([10, 20, 30]), [2, 0, 1])
array([10, 10, 30])
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

import interop
from interop._extend import clear_cache
from interop._extend import include_package as _include_package
from xops import _stored, export, reference  # noqa: F401  _stored registers its migration.
from xops._durations.alignment import alignment
from xops._durations.expand import expand
from xops._durations.gaussian import gaussian_expand
from xops._durations.pool import pool_by_duration
from xops._durations.scale import scale_durations
from xops._durations.search import monotonic_durations
from xops._sampling.adjust import adjust_logits
from xops._sampling.api import categorical, filter_logits
from xops._sampling.decode import next_token
from xops._sampling.draft import verify_draft
from xops._sampling.logprobs import logprobs
from xops._slicing.as_strided import as_strided
from xops._slicing.select import select
from xops._slicing.strided_slice import strided_slice
from xops._warm_up import warm_up

if _typing.TYPE_CHECKING:
    from xops import nn, testing

__version__ = "0.1.0"

__all__ = [
    "adjust_logits",
    "alignment",
    "as_strided",
    "categorical",
    "clear_cache",
    "expand",
    "export",
    "filter_logits",
    "gaussian_expand",
    "interop",
    "logprobs",
    "monotonic_durations",
    "next_token",
    "nn",
    "pool_by_duration",
    "reference",
    "scale_durations",
    "select",
    "strided_slice",
    "testing",
    "verify_draft",
    "warm_up",
]

_include_package(__name__)

# As `os.path` does, so that `from xops.interop import to` works too.
_sys.modules["xops.interop"] = interop

if "torch" in _sys.modules:
    # Registers the operator that stored programs call.
    _importlib.import_module("xops.torch")


def __getattr__(name: str) -> _typing.Any:
    # Equinox is slow to import, and only `nn` needs it. Few programs need `testing`.
    # Transformers may be missing, so `import *` must not name its module.
    if name in ("nn", "testing", "transformers"):
        return _importlib.import_module(f"xops.{name}")
    raise AttributeError(f"module 'xops' has no attribute {name!r}")
