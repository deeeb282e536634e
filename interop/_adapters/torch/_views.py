"""Views of torch tensors, made by torch's own operators."""

from collections.abc import Sequence

import torch

from interop._adapters.torch._graph import is_capturing
from interop._frameworks import NOT_CONTIGUOUS
from interop._memory import extent


def slice_view(x: torch.Tensor, index: tuple[int | slice, ...]) -> torch.Tensor | str:
    for entry in index:
        if isinstance(entry, slice) and entry.step is not None and entry.step < 0:
            return "torch has no negative strides"
    return x[index]


def strided_view(
    x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor | str:
    if any(stride < 0 for stride in strides):
        return "torch has no negative strides"
    if not x.is_contiguous():
        return NOT_CONTIGUOUS
    if is_capturing():
        return _unfolded(x, shape, strides, offset)
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def _unfolded(
    x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    """The same view for a graph, in which `as_strided` would keep its example's offset and layout.

    Where large strides overlap, its gradient takes far more memory.
    """
    if 0 in shape:
        return x.reshape(-1)[:0].view(shape)
    moving = [axis for axis, stride in enumerate(strides) if stride]
    order = sorted(moving, key=lambda axis: -strides[axis])
    reach = 1 + extent(shape, strides)[1]
    view = x.reshape(-1).narrow(0, offset, reach)
    for axis in order:
        reach = reach - (shape[axis] - 1) * strides[axis]
        view = view.unfold(-1, reach, strides[axis])
    view = view[..., 0].permute([order.index(axis) for axis in moving])
    return view[tuple([slice(None) if stride else None for stride in strides])].expand(shape)
