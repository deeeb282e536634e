"""Cases of `categorical`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from harness import native
from scipy import special

import xops
from benchmarks import sampling_peers as peers
from benchmarks.cases import Case, Entry, Settings, Target, label, ours, replayed

BATCH = (64, 128256)
_FASTEST = "the fastest peer"


def plausible(logits: np.ndarray) -> Callable[[np.ndarray], bool]:
    """Whether draws are possible, with a mean log-probability within five standard errors."""
    logp = special.log_softmax(logits.astype(np.float64), 1)
    p, finite = np.exp(logp), np.nan_to_num(logp, neginf=0)
    means = (p * finite).sum(1)
    variance = (p * (finite - means[:, None]) ** 2).sum(1).mean()

    def is_right(draws: np.ndarray) -> bool:
        got = np.take_along_axis(logp, draws.reshape(len(logp), -1).astype(np.int64), 1)
        return bool(abs(got.mean() - means.mean()) <= 5 * np.sqrt(variance / got.size) + 1e-6)

    return is_right


def _one_draw(
    settings: Settings,
    shape: Sequence[int],
    targets: Sequence[Target],
    spread: float = 3,
    dtype: Any = None,
    **filters: Any,
) -> Case:
    logits = settings.normal(shape, spread, dtype)

    def entries(name: str) -> Iterator[Entry]:
        x = native.tensor(name, logits, settings.device)
        yield ours(xops.categorical, lambda op: op(logits=x, seed=1, **filters))
        if filters:
            samplers = peers.filtered(name, x, filters.get("top_k"), filters["top_p"])
        else:
            samplers = peers.plain(name, x)
        yield from (Entry(*sampler) for sampler in samplers.items())
        if name == "torch" and settings.device == "gpu" and not filters:
            yield replayed("xops", lambda: xops.categorical(logits=x, check=False))
            yield replayed(peers.CUMSUM, samplers[peers.CUMSUM])
        if name == "torch":
            yield Entry("floor: one read", lambda: x.amax(), "floor")

    notes = [f"{name}={value}" for name, value in filters.items()] + ["flat"] * (spread == 0)
    title = ", ".join([f"categorical {label(shape, logits.dtype)}", *notes])
    is_right = plausible(xops.reference.filter_logits(logits, **filters))
    series = None if notes or dtype else "categorical"
    return Case(title, entries, is_right, logits.nbytes, targets, series=series)


def _resampling(settings: Settings, size: int) -> Case:
    weights = np.random.default_rng(0).random(size, np.float32) + np.float32(1e-9)

    def entries(name: str) -> Iterator[Entry]:
        x = native.tensor(name, weights, settings.device)
        yield Entry("xops", lambda: xops.categorical(probs=x, seed=1, num_samples=size), "xops")
        yield from (Entry(*sampler) for sampler in peers.many(name, x, size).items())

    title = f"categorical, {size:,} draws from as many weights"
    is_right = plausible(np.log(weights)[None])
    return Case(title, entries, is_right, 0, [Target(_FASTEST, 1)], measures_memory=True)


def cases(settings: Settings) -> Iterator[Case]:
    multinomial, sort = ("torch", ("multinomial",)), ("torch", (peers.SORT,))
    if settings.shape or settings.device == "gpu":
        shape = settings.shape or (128, 131072)
        yield _one_draw(settings, shape, [Target("torch.multinomial", 1.3, *multinomial)])
        targets = [Target("topk", 1.2, "torch", (peers.TOPK,)), Target("sorting", 5, *sort)]
        yield _one_draw(settings, shape, targets, top_k=min(50, shape[1]), top_p=0.9)
        yield _one_draw(settings, shape, [Target("sorting", 6, *sort)], top_p=0.9)
        return
    targets = [
        Target(_FASTEST, 2.5),
        Target("the usual hand-written form", 2.5, "torch", (peers.CUMSUM,)),
        Target("torch.multinomial", 40, *multinomial),
        Target("jax.random.categorical", 40, "jax"),
        Target("the floor", 0.4, role="floor"),
    ]
    yield _one_draw(settings, BATCH, targets)
    yield _one_draw(settings, (1, BATCH[1]), [Target(_FASTEST, 1.5)])
    yield _one_draw(settings, (50, 136), [Target("the fastest built-in", 1, names=peers.BUILT_IN)])
    targets = [Target("topk", 2, "torch", (peers.TOPK,)), Target(_FASTEST, 1)]
    yield _one_draw(settings, BATCH, targets, top_k=50, top_p=0.9)
    yield _one_draw(settings, BATCH, [Target("sorting", 20, *sort)], top_p=0.9)
    yield _resampling(settings, 10**6)
    yield _one_draw(settings, BATCH, [Target(_FASTEST, 1)], dtype=native.BFLOAT16)
    yield _one_draw(settings, BATCH, [Target(_FASTEST, 1)], spread=0)
