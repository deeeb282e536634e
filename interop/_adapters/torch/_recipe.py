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
from interop._op import Op, Spec
from interop._stored import argument_names, restored
from interop._trees import fetch, refuse_listed

VERSION = 3
"""Version 2 adds floats that come as tensors, and version 3 the names of the op's arguments."""


class _Encoder:
    # A recursive closure would be a reference cycle, and keep the tensors until a collection.
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.sizes: list[Any] = []

    def entry(self, arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            self.tensors.append(arg)
            return {"tensor": len(self.tensors) - 1}
        if isinstance(arg, torch.SymInt):
            self.sizes.append(arg)
            return {"size": len(self.sizes) - 1}
        if isinstance(arg, torch.SymFloat):
            # To read it would fix the graph to this value. Arithmetic keeps it an input.
            self.tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * arg)
            return {"float": len(self.tensors) - 1}
        if isinstance(arg, torch.SymBool):
            return bool(arg)
        if adapter_of(arg) is not None:
            array = fetch(arg)
            return {"array": [array.dtype.name, array.shape, array.tobytes().hex()]}
        if isinstance(arg, list | tuple | range):
            refuse_listed(list(arg))
            return [self.entry(item) for item in arg]
        if isinstance(arg, Spec):
            return {"spec": [arg.dtype.name, self.entry(arg.shape)]}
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


def encode(op: Op, args: Sequence[Any]) -> tuple[list[torch.Tensor], list[Any], str]:
    encoder = _Encoder()
    call = {"op": encoder.entry(op), "args": list(map(encoder.entry, args))}
    recipe = {"version": VERSION, **call, "names": argument_names(op, args)}
    return encoder.tensors, encoder.sizes, json.dumps(recipe)


@bounded(1024)
def _parse(recipe: str) -> Any:
    parsed = json.loads(recipe)
    if parsed["version"] > VERSION:
        raise ValueError("This graph was exported by a newer xops. Upgrade xops to run it.")
    return parsed


def _value(tensors: Sequence[Any], sizes: Sequence[Any], entry: Any) -> Any:
    if isinstance(entry, list):
        return tuple(_value(tensors, sizes, item) for item in entry)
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
        return Spec(_value(tensors, sizes, body[1]), DTYPES[body[0]])
    return body if kind == "op" else complex(*body)


def decode(tensors: Sequence[Any], sizes: Sequence[Any], recipe: str) -> tuple[Op, Sequence[Any]]:
    parsed = _parse(recipe)
    args = _value(tensors, sizes, parsed["args"])
    return restored(parsed["op"]["op"], args, parsed.get("names"))
