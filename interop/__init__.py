"""Moves tensors between frameworks, and runs any JAX function on any framework's tensors.

Import it as `from xops import interop`.
"""

from interop._convert import to
from interop._inspect import device_of, framework_of, shares_memory, synchronize
from interop._wrap import wrap

__all__ = ["device_of", "framework_of", "shares_memory", "synchronize", "to", "wrap"]
