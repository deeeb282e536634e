"""The soak's parts. Each gives findings: what was measured, and whether it is acceptable."""

from typing import NamedTuple


class Finding(NamedTuple):
    what: str
    measured: str
    passed: bool
