"""The `copy` argument: a view, a copy, or a view where there is one."""

from typing import Any

from interop._frameworks import Adapter, adapter_of
from interop._op import Tensor
from interop._spelling import read_copy

NO_MEMORY = "a list has no memory to share"


def viewer(x: Tensor, copy: Any) -> Adapter | None:
    """The adapter to ask for a view, if one is wanted."""
    adapter = None if read_copy(copy) else adapter_of(x)
    if adapter is None and not copy:
        granted(NO_MEMORY, copy)
    return adapter


def granted(view: Tensor | str, copy: Any) -> bool:
    """Whether an adapter gave a view. Raises if it gave a reason, and only a view would do."""
    if not isinstance(view, str):
        return True
    if copy is None:
        return False
    raise ValueError(f"copy is False, but {view}. Pass copy=None for a view where there is one.")
