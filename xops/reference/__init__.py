"""The ops in slow, obvious NumPy: the same signatures and meanings, and no code in common.

Draws follow the same distribution as xops's, but not the same random stream.
"""

from xops.reference._decoding import adjust_logits, next_token, verify_draft
from xops.reference._durations import (
    alignment,
    expand,
    gaussian_expand,
    monotonic_durations,
    pool_by_duration,
    scale_durations,
)
from xops.reference._sampling import categorical, filter_logits, logprobs
from xops.reference._slicing import as_strided, select, strided_slice

__all__ = [
    "adjust_logits",
    "alignment",
    "as_strided",
    "categorical",
    "expand",
    "filter_logits",
    "gaussian_expand",
    "logprobs",
    "monotonic_durations",
    "next_token",
    "pool_by_duration",
    "scale_durations",
    "select",
    "strided_slice",
    "verify_draft",
]
