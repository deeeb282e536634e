"""Where a call enters torch's adapter. torch.compile reads this far, and no further."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from interop._adapters.torch._modes import in_current_mode
from interop._adapters.torch._random import random_key, share_between_ranks
from interop._op import Op


def apply(op: Op, args: Sequence[Any]) -> Sequence[torch.Tensor]:
    if torch.compiler.is_dynamo_compiling():
        # Imported here because it loads torch's compiler, which eager callers need not wait for.
        from interop._adapters.torch._dynamo import opaque_apply

        return opaque_apply(op.name, *args)
    return in_current_mode(op, args)


def draw_key(like: torch.Tensor) -> Any:
    # Not `is_exporting()`, which torch 2.11 answers with True in any compile.
    if torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag:
        from interop._adapters.torch._dynamo import lasting_key

        return lasting_key(like)
    return share_between_ranks(random_key(like), like)


def call_opaque(fn: Callable[..., Any], *args: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch._dynamo.nonstrict_trace(fn)(*args)
    return fn(*args)
