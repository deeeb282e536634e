"""Results with named parts, which the ops and their references share."""

from typing import Any, NamedTuple


class NextToken(NamedTuple):
    """What `next_token` gives. With `logprobs=None`, all but `token` are None."""

    token: Any
    logprob: Any = None
    rank: Any = None
    """1 plus the number of classes that are strictly likelier than `token`."""
    top_tokens: Any = None
    """`(*batch, top_logprobs)`: the likeliest first, and among ties the lower id."""
    top_logprobs: Any = None
