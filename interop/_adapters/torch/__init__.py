"""PyTorch: its tensors, autograd and graphs."""

from interop._adapters.torch._entry import apply as apply
from interop._adapters.torch._entry import call_opaque as call_opaque
from interop._adapters.torch._entry import draw_key as draw_key
from interop._adapters.torch._modes import is_recorded as is_recorded
from interop._adapters.torch._random import key_from as key_from
from interop._adapters.torch._stream import stream as stream
from interop._adapters.torch._tensors import *  # noqa: F403
from interop._adapters.torch._views import slice_view as slice_view
from interop._adapters.torch._views import strided_view as strided_view
from interop._adapters.torch._vjp import vjp as vjp
