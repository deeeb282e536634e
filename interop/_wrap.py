"""`wrap`: any JAX function as an op."""

import contextlib
import dataclasses
import functools
import operator
import sys
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from interop import _runtime, _trees
from interop._adapters.marks import entry_point
from interop._cache import bounded
from interop._frameworks import Adapter, adapter_named, adapter_of
from interop._integers import call_with_wide_integers
from interop._memory import WIDE, is_inexact
from interop._op import Call, Op, Spec, Tensor, publish
from interop._programs import MOST_PROGRAMS
from interop._trees import is_key
from interop._weak import WeakRegistry

# Stands in for a size that a graph leaves open, where the function cannot take a symbol.
_TRIAL_SIZE = 48


@dataclasses.dataclass(frozen=True)
class _ArrayLeaf:
    """Stands for an array among the leaves. A JAX key crosses as uint32, and `impl` restores it."""

    impl: Any = None

    def fill(self, array: Any) -> Any:
        return array if self.impl is None else jax.random.wrap_key_data(array, impl=self.impl)


_ARRAY = _ArrayLeaf()


def _rebuild(tree: Any, leaves: Sequence[Any], arrays: Sequence[Any]) -> Any:
    remaining = iter(arrays)
    return tree.unflatten([x.fill(next(remaining)) if type(x) is _ArrayLeaf else x for x in leaves])


class _Function:
    """Stands for `fn` in caches, by identity: an Equinox module with arrays has no hash."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.name = f"{getattr(fn, '__name__', 'wrapped')}-{uuid.uuid4().hex}"
        # A compiled graph calls its op by name, also after `clear_cache`.
        self.in_graphs: list[Op] = []
        _FUNCTIONS.add(self.name, self)


_FUNCTIONS: WeakRegistry[_Function] = WeakRegistry()


class _Flat:
    """`fn` for one structure, signature and mode, as a kernel from arrays to arrays."""

    def __init__(
        self,
        function: _Function,
        tree: Any,
        keys: tuple[Any, ...],
        specs: tuple[Any, ...],
        x64: bool,
    ) -> None:
        self._fn, self._tree = function.fn, tree
        self._leaves = [_ARRAY if key is None else key[0] for key in keys]
        self._x64 = x64 or any(dtype in WIDE for _, dtype in specs)
        wide = [dtype for _, dtype in specs if dtype in WIDE]
        self._has_only_wide_integers = not x64 and bool(wide) and not any(map(is_inexact, wide))
        self._specs = specs
        op = Op(
            f"{function.name}-{uuid.uuid4().hex[:8]}",
            lambda *arrays: arrays,
            plan=lambda arrays, route: Call(self, arrays),
            inline=True,
            x64=self._x64,
            abstract_eval=lambda arrays: self.result_specs,
            wrt=None,
        )
        self.op = publish(op)

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        # A caller's own trace has already narrowed them.
        if self._has_only_wide_integers and any(array.dtype in WIDE for array in arrays):
            return call_with_wide_integers(self._apply, arrays)
        return self._apply(*arrays)

    def _apply(self, *arrays: Any) -> tuple[Any, ...]:
        args, kwargs = _rebuild(self._tree, self._leaves, arrays)
        leaves, tree = jax.tree_util.tree_flatten(self._fn(*args, **kwargs))
        output_leaves, results = [], []
        for leaf in leaves:
            if adapter_of(leaf) is not None:
                output_leaves.append(
                    _ArrayLeaf(jax.random.key_impl(leaf)) if is_key(leaf) else _ARRAY
                )
                results.append(jax.random.key_data(leaf) if is_key(leaf) else leaf)
            else:
                output_leaves.append(leaf)
        # The results' structure shows only in a trace, which comes before any run.
        self.output = (tree, output_leaves)
        return tuple(results)

    def _evaluate(self, open_sizes: Sequence[Any]) -> Sequence[Any]:
        specs = [
            jax.ShapeDtypeStruct(
                [open_sizes[a] if n is None else n for a, n in enumerate(shape)], dtype
            )
            for shape, dtype in self._specs
        ]
        _runtime.start()
        with jax.core.eval_context(), jax.enable_x64(self._x64):
            return jax.eval_shape(lambda *arrays: self(*arrays), *specs)

    @functools.cached_property
    def result_specs(self) -> list[Spec]:
        rank = max(len(shape) for shape, _ in self._specs)
        if all(None not in shape for shape, _ in self._specs):
            return [Spec(r.shape, r.dtype) for r in self._evaluate(())]
        with contextlib.suppress(Exception):
            symbols = jax.export.symbolic_shape(",".join(f"n{axis}" for axis in range(rank)))
            return [
                Spec(tuple(n if type(n) is int else None for n in r.shape), r.dtype)
                for r in self._evaluate(symbols)
            ]
        try:
            return [Spec((None,) * r.ndim, r.dtype) for r in self._evaluate([_TRIAL_SIZE] * rank)]
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The wrapped function fails with {_TRIAL_SIZE} for each size that the graph "
                f"leaves open ({error}). Give those sizes in the input signature."
            ) from error


_flat = bounded(MOST_PROGRAMS)(_Flat)


def _static_key(leaf: Any) -> tuple[Any, ...]:
    if dataclasses.is_dataclass(leaf) and _trees.tensors_inside(leaf):
        raise TypeError(
            f"An argument is a {type(leaf).__name__} that holds tensors, which would be fixed at "
            "compile time. Register its class with jax.tree_util.register_dataclass."
        )
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"An argument holds a {type(leaf).__name__}; expected a tensor, or a hashable value "
            "that is fixed at compile time. Convert it, or close over it."
        ) from None
    # 1, 1.0 and True are equal, as are 0.0 and -0.0, but give different programs.
    return leaf, type(leaf), leaf.hex() if type(leaf) is float else None


def _call(name: str, framework: str, args: Any, kwargs: Any) -> Any:
    function = _FUNCTIONS.get(name)
    assert function is not None
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    backend = adapter_named(framework)
    keys: list[Hashable] = []
    tensors: list[Tensor] = []
    specs = []
    for leaf in leaves:
        adapter = adapter_of(leaf)
        if adapter is None:
            keys.append(_static_key(leaf))
            continue
        if is_key(leaf):
            keys.append((_ArrayLeaf(jax.random.key_impl(leaf)),))
            leaf = jax.random.key_data(leaf)
        else:
            keys.append(None)
        # `_output_backend` saw lists and dicts, but not the tensors inside a module.
        if backend.NAME == "numpy":
            backend = adapter
        spec = adapter.spec(leaf)
        specs.append((spec.shape, spec.dtype))
        # JAX remembers a NumPy array that it has narrowed as a constant, by its identity.
        tensors.append(leaf.view() if type(leaf) is np.ndarray else leaf)
    # In torch 2.11, the compiler shows itself only by its sizes while it infers shapes.
    has_symbols = any(hasattr(n, "node") for shape, _ in specs for n in shape)
    in_graph = backend.NAME != "jax" and (has_symbols or any(map(backend.is_symbolic, tensors)))
    if in_graph:
        # Sizes are part of the program, so a symbolic one is fixed at its present value.
        specs = [(tuple(n and int(n) for n in shape), dtype) for shape, dtype in specs]
    flat = _flat(function, tree, tuple(keys), tuple(specs), jax.enable_x64.value)
    if in_graph and flat.op not in function.in_graphs:
        function.in_graphs.append(flat.op)
    results = backend.apply(flat.op, tensors)
    return _rebuild(*flat.output, results)


def _output_backend(tree: Any) -> Adapter:
    """The framework of the first tensor that is not NumPy's."""
    for leaf in _trees.leaves(tree):
        adapter = adapter_of(leaf)
        if adapter is not None and adapter.NAME != "numpy" and not is_key(leaf):
            return adapter
    return adapter_named("numpy")


class _Wrapped:
    """An object, since pickle finds a function by its name alone."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._function = _Function(fn)

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        adapter = _output_backend((args, kwargs))
        return adapter.call_opaque(_call, self._function.name, adapter.NAME, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self.__call__, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, this has taken the name by which pickle would find the function.
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return wrap, (self._function.fn,)


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a pure JAX function into one that takes and returns any framework's tensors.

    >>> norm = interop.wrap(lambda x, axis: jnp.linalg.norm(x, axis=axis))
    >>> norm(np.array([[3.0, 4.0]]), axis=1)
    array([5.])

    `fn` is jitted: tensors in its arguments are traced, and other leaves are static. The results
    have the framework of the first tensor that is not NumPy's, and gradients flow there. If any
    tensor is float64 or complex128, `fn` runs in JAX's 64-bit mode. 64-bit integers keep their
    bits, and change neither the float type nor the random draws. It can be pickled if `fn` can.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function of JAX arrays.")
    return entry_point(_Wrapped(fn))
