"""The calls that torch.compile records instead of reading xops's Python."""

from typing import Any

import torch
import torch._functorch.config
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from interop._adapters.torch._modes import in_current_mode
from interop._adapters.torch._random import random_key
from interop._op import published


@torch.compiler.allow_in_graph
def opaque_apply(name: str, *args: Any) -> tuple[torch.Tensor, ...]:
    return tuple(in_current_mode(published(name), args))


@torch.compiler.allow_in_graph
def _saved_key(like: torch.Tensor) -> torch.Tensor:
    # The mark that a selective checkpoint would set, without the warning that it prints.
    with torch.fx.traceback.preserve_node_meta():
        torch.fx.traceback.get_current_meta()["recompute"] = CheckpointPolicy.MUST_SAVE
        return random_key(like)


# Inductor would replace a plain `randint`, and with it the replay.
@torch.library.custom_op("xops::key", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _replayed_key(like: torch.Tensor) -> torch.Tensor:
    return random_key(like)


_replayed_key.register_fake(lambda like: like.new_empty(2, dtype=torch.int64))


def lasting_key(like: torch.Tensor) -> torch.Tensor:
    """A key that stays the same when a backward pass, short of memory, computes the draw again."""
    # A budget of 0 saves nothing at all, but a checkpoint then replays the generator's state.
    # Where no gradient is taken, torch refuses a checkpoint that draws.
    if (
        torch._functorch.config.activation_memory_budget == 0
        and like.requires_grad
        and torch.is_grad_enabled()
    ):
        return checkpoint(_replayed_key, like.detach(), use_reentrant=False)
    return _saved_key(like)
