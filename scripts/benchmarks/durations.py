"""Cases of the other duration ops."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from harness import native

import xops
from benchmarks.cases import Case, Entry, Settings, Target, equals, label, ours
from benchmarks.expand import LARGE, inputs, on_device
from benchmarks.expand_peers import flat_index, torch_index, torch_tokens

Form = Callable[[Any, Any], Any]


def _case(
    settings: Settings,
    op: str,
    call: Callable[..., Any],
    forms: Mapping[str, Mapping[str, Form]],
    tolerance: float,
    channels_first: bool = False,
) -> Iterator[Case]:
    shape = settings.shape or LARGE
    x, d = inputs(settings, shape)
    if op == "pool_by_duration":
        x = settings.normal((shape[0], d.sum(1).max(), shape[2]))
    x = x.transpose(0, 2, 1) if channels_first else x
    expected = call(getattr(xops.reference, op), x, d)

    def entries(name: str) -> Iterator[Entry]:
        args = on_device(settings, name, x, d)
        yield ours(getattr(xops, op), lambda fn: call(fn, *args))
        for title, form in forms.get(name, {}).items():
            yield Entry(title, functools.partial(form, *args))

    nbytes = max(expected.nbytes, x.nbytes if op == "pool_by_duration" else 0)
    target = Target("the fastest torch form", 1, "torch")
    title = f"(B, C, T) = {label(x.shape, x.dtype)}" if channels_first else label(shape, x.dtype)
    yield Case(f"{op} {title}", entries, equals(expected, tolerance), nbytes, [target])


def scale_durations(settings: Settings) -> Iterator[Case]:
    forms: dict[str, Form] = {"multiply + round": lambda x, d: (d * 1.3).round_().long()}
    yield from _case(settings, "scale_durations", lambda op, x, d: op(d, 1.3), {"torch": forms}, 0)

    def fit(x: Any, d: Any) -> Any:
        ends = d.cumsum(1).double()
        return (ends * 2000 / ends[:, -1:]).round_().long().diff(prepend=d[:, :1] * 0)

    forms = {"cumsum + round + diff": fit}
    for case in _case(
        settings, "scale_durations", lambda op, x, d: op(d, 1.0, total=2000), {"torch": forms}, 0
    ):
        yield dataclasses.replace(case, title=f"{case.title}, to a total")


def alignment(settings: Settings) -> Iterator[Case]:
    def scatter(x: Any, d: Any) -> Any:
        tokens = torch_tokens(d)[..., None]
        matrix = x.new_zeros(*tokens.shape[:2], d.shape[1]).float()
        return matrix.scatter_(2, tokens.clamp(max=d.shape[1] - 1), (tokens < d.shape[1]).float())

    def rows_of_identity(x: Any, d: Any) -> Any:
        torch = native.load("torch")
        identity = torch.eye(d.shape[1] + 1, d.shape[1], device=d.device)
        return torch.nn.functional.embedding(torch_tokens(d), identity)

    forms = {"zeros + scatter": scatter, "rows of the identity": rows_of_identity}
    return _case(settings, "alignment", lambda op, x, d: op(d), {"torch": forms}, 0)


def pool_by_duration(settings: Settings) -> Iterator[Case]:
    def index_add(x: Any, d: Any) -> Any:
        sums = x.new_zeros(d.numel() + 1, x.shape[2])
        sums.index_add_(0, torch_index(d).ravel(), x.flatten(0, 1))
        return sums[:-1].view(*d.shape, -1).div_(d.clamp(min=1)[..., None])

    def bags(x: Any, d: Any) -> Any:
        torch = native.load("torch")
        real = (torch_index(d).ravel() < d.numel()).nonzero().ravel()
        starts = d.ravel().cumsum(0) - d.ravel()
        return torch.nn.functional.embedding_bag(real, x.flatten(0, 1), starts).view(*d.shape, -1)

    def reduceat(x: Any, d: Any) -> Any:
        rows = [np.add.reduceat(r[: n.sum()], n.cumsum() - n) for r, n in zip(x, d, strict=True)]
        return np.stack(rows) / d[..., None].astype(x.dtype)

    def segments(x: Any, d: Any) -> Any:
        tf, tokens = native.load("tensorflow"), flat_index(d.numpy()).ravel()
        (real,) = (tokens < d.shape.num_elements()).nonzero()
        means = tf.sparse.segment_mean(tf.reshape(x, [-1, x.shape[2]]), real, tokens[real])
        return tf.reshape(means, [*d.shape, -1])

    @jax.jit
    def in_jit(x: Any, d: Any, tokens: Any) -> Any:
        sums = jax.ops.segment_sum(x.reshape(-1, x.shape[2]), tokens.ravel(), d.size)
        return sums.reshape(*d.shape, -1) / d[..., None]

    forms: dict[str, dict[str, Form]] = {
        "numpy": {"add.reduceat": reduceat},
        "jax": {"segment_sum": lambda x, d: in_jit(x, d, flat_index(np.asarray(d)))},
        "torch": {"index_add": index_add, "embedding_bag": bags},
        "tensorflow": {"sparse.segment_mean": segments},
    }
    yield from _case(settings, "pool_by_duration", lambda op, x, d: op(x, d), forms, 1e-5)

    def scatter_add(x: Any, d: Any) -> Any:
        sums = x.new_zeros(*x.shape[:2], d.shape[1] + 1)
        sums.scatter_add_(2, torch_tokens(d)[:, None].expand_as(x), x)
        return sums[..., :-1] / d.clamp(min=1)[:, None]

    def call(op: Callable[..., Any], x: Any, d: Any) -> Any:
        return op(x, d, axis=-1)

    forms = {"torch": {"scatter_add": scatter_add}}
    yield from _case(settings, "pool_by_duration", call, forms, 1e-5, channels_first=True)


def gaussian_expand(settings: Settings) -> Iterator[Case]:
    def weigh(x: Any, d: Any) -> Any:
        ends = d.cumsum(1)
        frames = native.load("torch").arange(int(ends.max()), device=d.device)[:, None]
        weights = (frames - (ends - d / 2)[:, None]).square_().mul_(-0.1).softmax(2)
        # Subnormal weights would make the product several times slower.
        weights.masked_fill_((weights < 1e-20) | (frames >= ends[:, -1:, None]), 0)
        return weights.to(x.dtype)

    forms: dict[str, Form] = {"softmax + matmul": lambda x, d: weigh(x, d) @ x}
    yield from _case(settings, "gaussian_expand", lambda op, x, d: op(x, d), {"torch": forms}, 1e-3)
    forms = {"softmax + matmul": lambda x, d: x @ weigh(x, d).mT}
    yield from _case(
        settings,
        "gaussian_expand",
        lambda op, x, d: op(x, d, axis=-1),
        {"torch": forms},
        1e-3,
        True,
    )
