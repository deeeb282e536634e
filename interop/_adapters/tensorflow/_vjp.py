"""The gradients of a function that is written in TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def vjp(fn: Callable[..., Any], inputs: Sequence[Any], cotangent: Any) -> Sequence[Any]:
    with tf.GradientTape() as tape:
        tape.watch(list(inputs))
        result = fn(*inputs)
    found = tape.gradient(result, list(inputs), cotangent)
    return [None if g is None else tf.convert_to_tensor(g) for g in found]
