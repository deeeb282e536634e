"""Keys from torch's global generator."""

import functools
import sys
from typing import Any

import torch
import torch._functorch.config
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from interop._adapters.torch._tensors import PLAIN_TYPES, is_distributed


def _always_save(*args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE


_saving = functools.partial(create_selective_checkpoint_contexts, _always_save)


def draw_key(like: torch.Tensor) -> Any:
    def draw() -> torch.Tensor:
        # On the data's device, so that nothing waits, and a torch op, so that a graph repeats it.
        return torch.randint(1 << 32, (2,), device=like.device)

    # Not `is_exporting()`, which torch 2.11 answers with True in any compile.
    if torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag:
        # Short of memory, a compiled backward pass would draw a new key. A budget of 0 saves
        # nothing at all, but a plain checkpoint then replays the generator's state.
        saves_nothing = torch._functorch.config.activation_memory_budget == 0
        if saves_nothing and like.requires_grad and torch.is_grad_enabled():
            return checkpoint(draw, use_reentrant=False)
        return checkpoint(draw, use_reentrant=False, context_fn=_saving)
    if type(like) not in PLAIN_TYPES and is_distributed(like):
        # Every rank takes the first one's key.
        return sys.modules["torch.distributed.tensor"].distribute_tensor(draw(), like.device_mesh)
    return draw()
