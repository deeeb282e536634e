"""The soak's parts. Each gives findings: what was measured, and whether it is acceptable."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

from interop import _dispatch

PATHS = ("cpu", "device")


def on_path(path: str) -> AbstractContextManager[Any]:
    """For all threads at once."""
    return mock.patch.object(_dispatch, "device_path_on_cpu", path == "device")


class Finding(NamedTuple):
    what: str
    measured: str
    passed: bool
