"""The one call that torch.compile records instead of reading xops's Python."""

from typing import Any

import torch

from interop._adapters.torch._modes import in_current_mode
from interop._op import published


@torch.compiler.allow_in_graph
def opaque_apply(name: str, *args: Any) -> tuple[torch.Tensor, ...]:
    return tuple(in_current_mode(published(name), args))
