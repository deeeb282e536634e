"""TensorFlow: its tensors, gradient tapes and graphs."""

from interop._adapters.tensorflow._modes import apply as apply
from interop._adapters.tensorflow._modes import call_opaque as call_opaque
from interop._adapters.tensorflow._modes import is_recorded as is_recorded
from interop._adapters.tensorflow._tensors import *  # noqa: F403
from interop._adapters.tensorflow._vjp import vjp as vjp
