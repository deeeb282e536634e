"""Paddle: its tensors, autograd and static graphs."""

from interop._adapters.paddle._modes import apply as apply
from interop._adapters.paddle._modes import call_opaque as call_opaque
from interop._adapters.paddle._modes import is_recorded as is_recorded
from interop._adapters.paddle._stream import stream as stream
from interop._adapters.paddle._tensors import *  # noqa: F403
from interop._adapters.paddle._vjp import vjp as vjp
