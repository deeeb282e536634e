"""What a comparison finds, and the comparison of two arrays."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from interop._extend import is_float


class Mismatch(Exception):
    """`subject` says what differs, and stays the same while a case shrinks."""

    cotangent: np.ndarray | None = None

    def __init__(
        self,
        subject: str,
        detail: str,
        expected: Any = None,
        got: Any = None,
        error: float = np.inf,
    ) -> None:
        super().__init__(f"{subject}: {detail}")
        self.subject, self.expected, self.got, self.error = subject, expected, got, error


class Outcome(NamedTuple):
    error: float | None = None
    gradient_error: float | None = None
    p_value: float | None = None
    mismatch: Mismatch | None = None


def tolerance(dtype: np.dtype) -> float:
    """For arithmetic: many roundings in float32, or a few in half precision."""
    return max(2e-5, 2 * float(jnp.finfo(dtype).eps))


def check_form(name: str, got: np.ndarray, expected: np.ndarray) -> None:
    for what in ("shape", "dtype"):
        ours, theirs = getattr(expected, what), getattr(got, what)
        if ours != theirs:
            raise Mismatch(f"wrong {what} of {name}", f"{theirs}; expected {ours}", expected, got)


def check_close(
    name: str, got: np.ndarray, expected: np.ndarray, allowed: float = 0, scale: Any = 1
) -> float:
    """The largest error, relative to the expected value or to `scale`, whichever is greater.

    An infinite `scale` accepts any value in that place.
    """
    check_form(name, got, expected)
    ours, theirs = expected.astype(np.float64), got.astype(np.float64)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | np.isinf(scale)
    errors = np.abs(theirs - ours) / np.maximum(np.abs(ours), scale)
    errors = np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))
    worst = float(errors.max(initial=0))
    if worst > (allowed if is_float(expected.dtype) else 0):
        at = np.unravel_index(errors.argmax(), errors.shape)
        detail = f"{got[at]!s} at {list(map(int, at))}; expected {expected[at]!s}"
        raise Mismatch(f"wrong values in {name}", detail, expected, got, worst)
    return worst
