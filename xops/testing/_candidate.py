"""Calls the function under test on one framework's tensors, and reads what it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from interop._extend import adapter_named, adapter_of, shares_memory, to
from xops._kernels import index_dtype
from xops.testing._case import parameters
from xops.testing._outcome import Mismatch

LAYOUTS = ("transposed", "stepped", "offset")


def instance_of(candidate: Any) -> Any:
    """A module's class stands for a module."""
    try:
        return candidate() if inspect.isclass(candidate) else candidate
    except TypeError as error:
        raise TypeError(
            f"candidate is a class that takes arguments ({error}); expected one that takes none. "
            "Pass an instance."
        ) from None


def read_signature(op: str, fn: Any) -> dict[str, Any]:
    """The options of `op` that `fn` names, each with its default or `Parameter.empty`."""
    if not callable(fn):
        raise TypeError(f"candidate is a {type(fn).__name__}; expected a function.")
    positional, options = parameters(op)
    try:
        # A module's own __call__ takes anything.
        signature = inspect.signature(getattr(fn, "forward", getattr(fn, "call", fn)))
    except ValueError:  # A built-in has none.
        return {}
    every = list(signature.parameters.values())
    taken = [p.name for p in every if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(positional)]
    named = {
        p.name: p.default
        for p in every
        if p.name in options
        and p.name not in taken
        and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    try:
        signature.bind(*positional, **named)
    except TypeError as error:
        raise TypeError(
            f"candidate takes ({', '.join(signature.parameters)}); expected a function that can be "
            f"called as candidate({', '.join(positional)}): {error}. Wrap it in one."
        ) from None
    return named


class Candidate:
    def __init__(self, op: str, fn: Callable[..., Any], framework: str, device: Any) -> None:
        self.op, self.fn, self.framework = op, instance_of(fn), framework
        name = getattr(fn, "__name__", "")
        self.name = name + "()" * inspect.isclass(fn) if name.isidentifier() else "candidate"
        self.named = read_signature(op, self.fn)
        self.has_views = framework in ("numpy", "torch", "paddle")
        self.returned_several = False
        self.layout: str | None = None
        """That of the tensors that it is given."""
        defaults = parameters(op)[1]
        self.always = {
            name
            for name, default in self.named.items()
            if name in ("seed", "key")
            or not (np.isscalar(default) or default is None)
            or default != defaults[name]
        }
        """The options that are never left out, since the candidate has another default or none."""
        self.required = {
            name: defaults[name] for name, d in self.named.items() if d is inspect.Parameter.empty
        }
        self._adapter = adapter_named(framework)
        self.device = self._adapter.device(to(np.zeros(1, "f4"), framework, device=device))
        self.index = np.dtype(index_dtype() if framework == "jax" else np.int64)

    def indexed(self, array: Any) -> np.ndarray:
        """`array`, with the framework's integers for NumPy's."""
        array = np.asarray(array)
        return array.astype(self.index) if array.dtype == np.int64 else array

    def tensor(self, array: np.ndarray, layout: str | None = None) -> Any:
        if layout == "transposed":
            turned, axes = self.tensor(array.T), list(range(array.ndim))[::-1]
            return turned.permute(axes) if self.framework == "torch" else turned.transpose(axes)
        if layout == "stepped":
            doubled = np.stack([np.ones_like(array), array], -1)
            return self.tensor(doubled.reshape(*array.shape[:-1], 2 * array.shape[-1]))[..., 1::2]
        if layout == "offset":
            return self.tensor(np.concatenate([np.ones_like(array[:1]), array]))[1:]
        own = np.array(self.indexed(array), order="C")
        return to(to(own, self.framework, device=self.device), copy=True)

    def _argument(self, name: str, value: Any) -> Any:
        if name == "key":
            return jax.random.key(value)
        if isinstance(value, np.dtype):
            return self.tensor(np.zeros(1, value)).dtype
        if isinstance(value, np.ndarray):
            return self.tensor(value, self.layout if value.size else None)
        return list(value) if isinstance(value, list) else value

    def run(self, arguments: Mapping[str, Any], **tensors: Any) -> Any:
        """Every call gets new copies, so the candidate may write to them."""
        given = {
            k: tensors[k] if k in tensors else self._argument(k, v) for k, v in arguments.items()
        }
        args = [given.pop(name) for name in parameters(self.op)[0]]
        result = self.fn(*args, **(self.required | given))
        self.returned_several = isinstance(result, tuple | list)
        return result

    def __call__(self, arguments: Mapping[str, Any], **tensors: Any) -> Any:
        try:
            return self.run(arguments, **tensors)
        except Exception as error:
            raise _raised("the call", error) from error

    def array(self, name: str, result: Any) -> np.ndarray:
        result = np.asarray(result) if isinstance(result, np.generic) else result
        if adapter_of(result) is not self._adapter:
            came = getattr(adapter_of(result), "NAME", "Python")
            detail = f"a {came} {type(result).__name__}; expected a {self.framework} tensor"
            raise Mismatch(f"wrong type of {name}", detail)
        if (device := self._adapter.device(result)) != self.device:
            raise Mismatch(f"wrong device of {name}", f"{device}; expected {self.device}")
        return np.array(self._adapter.to_host(result))

    def is_view(self, result: Any, of: Any) -> bool:
        return self.has_views and not np.isscalar(result) and shares_memory(result, of)

    def arrays(self, names: Sequence[str], result: Any) -> list[np.ndarray]:
        """One name stands for a bare tensor, and several for a tuple."""
        if len(names) == 1:
            return [self.array(names[0], result)]
        if not isinstance(result, tuple | list) or len(result) != len(names):
            detail = f"a {type(result).__name__}; expected ({', '.join(names)})"
            raise Mismatch("wrong type of the result", detail)
        return [self.array(name, part) for name, part in zip(names, result, strict=True)]

    def gradients(
        self, arguments: Mapping[str, Any], names: Sequence[str], cotangent: np.ndarray, which: int
    ) -> list[np.ndarray]:
        """Of one result, with zeros for an input that autograd does not reach."""

        def chosen(*inputs: Any) -> Any:
            result = self.run(arguments, **dict(zip(names, inputs, strict=True)))
            return result[which] if isinstance(result, tuple | list) else result

        inputs = [self.tensor(arguments[name]) for name in names]
        try:
            found = self._adapter.vjp(chosen, inputs, self.tensor(cotangent))
        except Exception as error:
            raise _raised("the gradient", error) from error
        return [
            np.zeros_like(arguments[name]) if g is None else self.array("the gradient", g)
            for name, g in zip(names, found, strict=True)
        ]


def _raised(what: str, error: Exception) -> Mismatch:
    return Mismatch(f"{what} raised {type(error).__name__}", " ".join(str(error).split())[:300])
