"""Import this, before or after torch, to load a stored torch program that calls xops.

`import torch, xops`, in that order, does the same.
"""

from interop._extend import adapter_named as _adapter_named

_adapter_named("torch")
