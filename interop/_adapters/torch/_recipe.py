"""A call as what a torch graph can hold: tensors, symbolic sizes, and JSON for the rest.

Users store this JSON inside exported programs, so every version of it must stay readable.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from interop._cache import bounded
from interop._frameworks import adapter_of
from interop._memory import DTYPES
from interop._op import Op, Spec, published
from interop._trees import fetch, refuse_listed

VERSION = 2
"""Version 2 adds floats that come as tensors. A recipe without one is still written as 1."""


def encode(op: Op, args: Sequence[Any]) -> tuple[list[torch.Tensor], list[Any], str]:
    tensors: list[torch.Tensor] = []
    sizes: list[Any] = []
    versions = [1]

    def entry(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            tensors.append(arg)
            return {"tensor": len(tensors) - 1}
        if isinstance(arg, torch.SymInt):
            sizes.append(arg)
            return {"size": len(sizes) - 1}
        if isinstance(arg, torch.SymFloat):
            # To read it would fix the graph to this value. Arithmetic keeps it an input.
            tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * arg)
            versions.append(2)
            return {"float": len(tensors) - 1}
        if isinstance(arg, torch.SymBool):
            return bool(arg)
        if adapter_of(arg) is not None:
            array = fetch(arg)
            return {"array": [array.dtype.name, array.shape, array.tobytes().hex()]}
        if isinstance(arg, list | tuple | range):
            refuse_listed(list(arg))
            return [entry(item) for item in arg]
        if isinstance(arg, Spec):
            return {"spec": [arg.dtype.name, entry(arg.shape)]}
        if isinstance(arg, Op):
            return {"op": arg.name}
        if isinstance(arg, complex):
            return {"complex": [arg.real, arg.imag]}
        if arg is None or isinstance(arg, int | float | str):
            return arg
        raise TypeError(
            f"A torch graph cannot hold a {type(arg).__name__}; expected a tensor, a number, a "
            "string or a list of them."
        )

    call = {"op": entry(op), "args": list(map(entry, args))}
    return tensors, sizes, json.dumps({"version": max(versions), **call})


@bounded(1024)
def _parse(recipe: str) -> Any:
    parsed = json.loads(recipe)
    if parsed["version"] > VERSION:
        raise ValueError("This graph was exported by a newer xops. Upgrade xops to run it.")
    return parsed


def decode(tensors: Sequence[Any], sizes: Sequence[Any], recipe: str) -> tuple[Op, Sequence[Any]]:
    def value(entry: Any) -> Any:
        if isinstance(entry, list):
            return tuple(map(value, entry))
        if not isinstance(entry, dict):
            return entry
        ((kind, body),) = entry.items()
        if kind == "tensor":
            return tensors[body]
        if kind == "float":
            is_real = type(tensors[body]) is torch.Tensor
            return tensors[body].item() if is_real else tensors[body]
        if kind == "size":
            return sizes[body]
        if kind == "array":
            return np.frombuffer(bytes.fromhex(body[2]), DTYPES[body[0]]).reshape(body[1])
        if kind == "spec":
            return Spec(value(body[1]), DTYPES[body[0]])
        return published(body) if kind == "op" else complex(*body)

    parsed = _parse(recipe)
    return value(parsed["op"]), value(parsed["args"])
