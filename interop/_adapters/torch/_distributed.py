"""Ops on DTensors: each rank runs the op on its own rows of the data."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from interop._adapters.torch._tensors import is_distributed, whole
from interop._dispatch import apply
from interop._op import Op, first_row


def _refuse(op: Op, data: Any) -> ValueError:
    return ValueError(
        f"{op.name} got a DTensor placed as {data.placements}; expected Replicate(), or Shard(0) "
        "on a batch axis that the op keeps. Call x.redistribute(placements=...) with those first."
    )


@contextlib.contextmanager
def _raising_together(data: Any, start: int) -> Iterator[None]:
    """If any rank raises inside, all raise the first rank's error. It takes one collective."""
    errors: list[tuple[int, Exception]] = []
    token = first_row.set(start)
    try:
        yield
    except (TypeError, ValueError, IndexError, MemoryError) as error:
        errors.append((start, error))
    finally:
        first_row.reset(token)
    groups = [data.device_mesh.get_group(i) for i, p in enumerate(data.placements) if p.is_shard()]
    failures = torch.tensor(len(errors), device=data.device)
    for group in groups:
        torch.distributed.all_reduce(failures, group=group)
    if not failures:
        return
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(gathered, errors, group)
        errors = sorted((e for part in gathered for e in part), key=lambda pair: pair[0])[:1]
    raise errors[0][1]


def apply_to_shards(op: Op, values: Sequence[Any]) -> Sequence[torch.Tensor]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    data = values[0]
    if not is_distributed(data):
        return apply(op, list(map(whole, values)))
    mesh, placements = data.device_mesh, data.placements
    if not set(placements) <= {Replicate(), Shard(0)}:
        raise _refuse(op, data)

    def gathered(value: Any) -> Any:
        """Auxiliary tensors are small. Each rank's gradient of one is a part of a sum."""
        if isinstance(value, torch.Tensor) and value.requires_grad and not is_distributed(value):
            value = DTensor.from_local(value, mesh)
        if not is_distributed(value):
            return value
        return value.full_tensor(
            grad_placements=[Partial() if p.is_shard() else p for p in placements]
        )

    rest = list(map(gathered, values[1:]))
    if Shard(0) not in placements:
        return [
            DTensor.from_local(r, mesh, placements) for r in apply(op, (data.to_local(), *rest))
        ]

    numbers = torch.arange(len(data), device=data.device)
    own = distribute_tensor(numbers, mesh, placements, src_data_rank=None).to_local()
    start, count = int(own[0]) if len(own) else 0, len(own)

    def local(value: Any) -> Any:
        if len(value) not in (1, len(data)):
            raise ValueError(f"An argument has {len(value)} rows; expected the data's {len(data)}.")
        return value[start : start + count] if len(value) == len(data) else value

    found = op.on_rows and op.on_rows(op.arguments(data, *rest), local, start)
    if not found:
        raise _refuse(op, data)
    local_op, local_args, may_raise = found
    agreeing = may_raise and not is_fake(data.to_local())
    with _raising_together(data, start) if agreeing else contextlib.nullcontext():
        parts = apply(local_op, (data.to_local(), *local_args[1:]))
    results = []
    for part in parts:
        like = torch.empty((len(data), *part.shape[1:]), device="meta")
        results.append(
            DTensor.from_local(part, mesh, placements, shape=like.shape, stride=like.stride())
        )
    return results
