"""Keys from torch's generators."""

import sys
from typing import Any

import torch

from interop._adapters.torch._tensors import PLAIN_TYPES, is_distributed


def random_key(like: torch.Tensor) -> torch.Tensor:
    # On the data's device, so that nothing waits, and as a torch op, so that a graph repeats it.
    return torch.randint(1 << 32, (2,), device=like.device)


def key_from(generator: Any) -> Any:
    if not isinstance(generator, torch.Generator):
        return None
    return torch.randint(1 << 32, (2,), generator=generator, device=generator.device)


def share_between_ranks(key: torch.Tensor, like: Any) -> torch.Tensor:
    """For a DTensor, every rank takes the first one's key."""
    if type(like) in PLAIN_TYPES or not is_distributed(like):
        return key
    return sys.modules["torch.distributed.tensor"].distribute_tensor(key, like.device_mesh)
