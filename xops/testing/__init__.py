"""Checks your own implementation of an op against `xops.reference`."""

from xops.testing._crosscheck import crosscheck

__all__ = ["crosscheck"]
