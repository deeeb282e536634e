"""`wrap`: any JAX function as an op."""

import dataclasses
import functools
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from interop import _process
from interop._adapters.marks import entry_point
from interop._cache import bounded
from interop._device import MOST_PROGRAMS, run_on_device, run_traced
from interop._frameworks import Adapter, adapter_named, adapter_of
from interop._memory import DTYPES, WIDE, unsupported_dtype
from interop._nests import first_adapter
from interop._op import Call, Op, Spec, Tensor, publish
from interop._run import is_key, snapshot

# Sizes that a graph leaves open are tried with both. A result's size that follows them is open.
_TRIAL_SIZES = (48, 120)


@dataclasses.dataclass(frozen=True)
class _Slot:
    """An array's place among the leaves. A JAX key crosses as its words, and `impl` restores it."""

    impl: Any = None

    def fill(self, array: Any) -> Any:
        return array if self.impl is None else jax.random.wrap_key_data(array, impl=self.impl)


_ARRAY = _Slot()


def _rebuild(tree: Any, leaves: Sequence[Any], arrays: Sequence[Any]) -> Any:
    given = iter(arrays)
    return tree.unflatten([x.fill(next(given)) if type(x) is _Slot else x for x in leaves])


class _Function:
    """Stands for `fn` in caches, by identity: an Equinox module with arrays has no hash."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.name = f"{getattr(fn, '__name__', 'wrapped')}-{uuid.uuid4().hex}"
        # A compiled graph calls its op by name, also after `clear_cache`.
        self.in_graphs: list[Op] = []
        _FUNCTIONS[self.name] = self


_FUNCTIONS: weakref.WeakValueDictionary[str, _Function] = weakref.WeakValueDictionary()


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
        self._specs = specs
        self._results: list[Spec] | None = None
        op = Op(
            f"{function.name}-{uuid.uuid4().hex[:8]}",
            plan=lambda *arrays: Call(self, arrays),
            x64=self._x64,
            results=lambda *arrays: self.results(),
            wrt=lambda *arrays: range(len(arrays)),
        )
        self.op = publish(op)

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        args, kwargs = _rebuild(self._tree, self._leaves, arrays)
        leaves, tree = jax.tree_util.tree_flatten(self._fn(*args, **kwargs))
        slots, results = [], []
        for leaf in leaves:
            if adapter_of(leaf) is not None:
                slots.append(_Slot(jax.random.key_impl(leaf)) if is_key(leaf) else _ARRAY)
                results.append(jax.random.key_data(leaf) if is_key(leaf) else leaf)
            else:
                slots.append(leaf)
        # Known only from a trace, and every run follows one.
        self.output = (tree, slots)
        return tuple(results)

    def _shapes_at(self, size: int) -> Sequence[Any]:
        specs = [
            jax.ShapeDtypeStruct([size if n is None else n for n in shape], dtype)
            for shape, dtype in self._specs
        ]
        _process.start()
        with jax.core.eval_context(), jax.enable_x64(self._x64):
            return jax.eval_shape(lambda *arrays: self(*arrays), *specs)

    def results(self) -> list[Spec]:
        if self._results is None:
            found = []
            for a, b in zip(*map(self._shapes_at, _TRIAL_SIZES), strict=True):
                if a.dtype not in DTYPES.values():
                    raise unsupported_dtype(a.dtype)
                sizes = zip(a.shape, b.shape, strict=True)
                found.append(Spec(tuple(m if m == n else None for m, n in sizes), a.dtype))
            self._results = found
        return self._results


_flat = bounded(MOST_PROGRAMS)(_Flat)


def _static_key(leaf: Any) -> tuple[Any, ...]:
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"An argument holds a {type(leaf).__name__}; expected a tensor, or a hashable value "
            "that is fixed at compile time. Convert it, or close over it."
        ) from None
    # 1, 1.0 and True are equal, as are 0.0 and -0.0, but give different programs.
    return leaf, type(leaf), leaf.hex() if type(leaf) is float else None


def _call(name: str, args: Any, kwargs: Any) -> Any:
    function = _FUNCTIONS[name]
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    home: Adapter | None = None
    keys: list[Hashable] = []
    tensors: list[Tensor] = []
    specs = []
    for leaf in leaves:
        adapter = adapter_of(leaf)
        if adapter is None:
            keys.append(_static_key(leaf))
            continue
        if is_key(leaf):
            keys.append((_Slot(jax.random.key_impl(leaf)),))
            leaf = jax.random.key_data(leaf)
        else:
            keys.append(None)
        if home is None or home.NAME == "numpy":
            home = adapter
        spec = adapter.spec(leaf)
        specs.append((spec.shape, spec.dtype))
        tensors.append(leaf)
    home = home or adapter_named("numpy")
    in_graph = home.NAME != "jax" and any(map(home.is_symbolic, tensors))
    if in_graph:
        # Sizes are part of the program, so a symbolic one is fixed at its present value.
        specs = [(tuple(n and int(n) for n in shape), dtype) for shape, dtype in specs]
    flat = _flat(function, tree, tuple(keys), tuple(specs), jax.enable_x64.value)
    if in_graph and flat.op not in function.in_graphs:
        function.in_graphs.append(flat.op)
    if home.NAME == "jax":
        # In the caller's own trace and mode, like any jitted function, unless that would narrow.
        values = [x if isinstance(x, jax.Array) else snapshot(x) for x in tensors]
        call = flat.op.plan(*values)
        widens = flat.op.x64 and not any(map(home.is_symbolic, values))
        results: Sequence[Tensor] = run_on_device(call) if widens else run_traced(call)
    else:
        results = home.apply(flat.op, tensors)
    return _rebuild(*flat.output, results)


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a pure JAX function into one that takes and returns any framework's tensors.

    >>> norm = interop.wrap(lambda x, axis: jnp.linalg.norm(x, axis=axis))
    >>> norm(np.array([[3.0, 4.0]]), axis=1)
    array([5.])

    `fn` is jitted: tensors in its arguments are traced, and other leaves are static. The results
    have the framework of the first tensor that is not NumPy's, and gradients flow there.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function of JAX arrays.")
    function = _Function(fn)

    @entry_point
    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        adapter = first_adapter(args) or first_adapter(kwargs) or adapter_named("numpy")
        return adapter.call_opaque(_call, function.name, args, kwargs)

    return wrapped
