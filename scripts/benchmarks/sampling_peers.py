"""Each framework's own sampler, and the best hand-written ones."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import native

Samplers = dict[str, Callable[[], Any]]
BUILT_IN = ("multinomial", "random.categorical", "Generator.choice", "Generator.multinomial")
CUMSUM, TOPK, SORT = "softmax + cumsum + searchsorted", "topk route", "sorting route"

_RNG = np.random.default_rng(0)


def search(torch: Any, ends: Any) -> Any:
    """One draw from each row of running sums."""
    targets = torch.rand(len(ends), 1, device=ends.device) * ends[:, -1:]
    return torch.searchsorted(ends, targets).clamp_(max=ends.shape[1] - 1)


def flashinfer_for(x: Any) -> Any:
    """Its samplers, if it is installed and `x` is on a GPU."""
    usable = x.is_cuda and native.is_installed("flashinfer")
    return importlib.import_module("flashinfer.sampling") if usable else None


def _torch_plain(x: Any) -> Samplers:
    torch = native.load("torch")
    scratch = torch.empty(x.shape, device=x.device)

    def softmax() -> Any:
        return torch.softmax(x, 1, torch.float32, out=scratch)

    def blocks() -> Any:
        weights = softmax().view(len(x), -1, 128)
        block = search(torch, weights.sum(2).cumsum_(1))
        inside = weights.gather(1, block[..., None].expand(-1, 1, 128))[:, 0]
        return block * 128 + search(torch, inside.cumsum_(1))

    sampling = flashinfer_for(x)
    return {
        **({"FlashInfer": lambda: sampling.sampling_from_logits(x.float())} if sampling else {}),
        "multinomial": lambda: torch.multinomial(x.softmax(1, torch.float32), 1),
        CUMSUM: lambda: search(torch, softmax().cumsum_(1)),
        **({"softmax, block, then class": blocks} if x.shape[1] % 128 == 0 else {}),
    }


def plain(name: str, x: Any) -> Samplers:
    module = native.load(name)
    if name == "torch":
        return _torch_plain(x)
    if name == "jax":
        draw = jax.jit(lambda key, x: jax.random.categorical(key, x.astype(jnp.float32)))
        return {"random.categorical": functools.partial(draw, jax.random.key(0), x)}
    if name == "tensorflow":
        return {"random.categorical": lambda: module.random.categorical(x, 1)}
    if name == "paddle":
        softmax = functools.partial(module.nn.functional.softmax, x, dtype="float32")
        return {"multinomial": lambda: module.multinomial(softmax(), 1, True)}

    def weights() -> np.ndarray:
        shifted = np.subtract(x, x.max(1, keepdims=True), dtype=np.float32)
        return np.exp(shifted, out=shifted)

    def by_sums() -> np.ndarray:
        ends = weights().cumsum(1)
        return (ends > _RNG.random((len(x), 1), np.float32) * ends[:, -1:]).argmax(1)

    def choice() -> np.ndarray:
        return np.array([_RNG.choice(len(row), p=row / row.sum()) for row in weights()])

    return {"Generator.choice": choice, "exp + cumsum + compare": by_sums}


def from_sorted(top: tuple[Any, Any], top_p: Any) -> Any:
    torch, (values, classes) = native.load("torch"), top
    weights = values.softmax(1, torch.float32)
    weights *= weights.cumsum(1) - weights < top_p
    return classes.gather(1, search(torch, weights.cumsum_(1)))


def top_by_blocks(x: Any, count: int) -> tuple[Any, Any]:
    rows = x.view(len(x), -1, 32)
    blocks = rows.amax(2).topk(count, sorted=False).indices
    values, at = rows.gather(1, blocks[..., None].expand(-1, -1, 32)).flatten(1).topk(count)
    return values, blocks.gather(1, at // 32) * 32 + at % 32


def filtered(name: str, x: Any, top_k: int | None, top_p: float) -> Samplers:
    if name != "torch":
        return {}

    def by_sorting() -> Any:
        values, classes = x.sort(1, descending=True)
        return from_sorted((values[:, :top_k], classes), top_p)

    samplers: Samplers = {SORT: by_sorting}
    if top_k:
        samplers[TOPK] = lambda: from_sorted(x.topk(top_k), top_p)
        if x.shape[1] % 32 == 0 and x.shape[1] >= 32 * top_k:
            samplers["block maxima, then topk"] = lambda: from_sorted(
                top_by_blocks(x, top_k), top_p
            )
    if sampling := flashinfer_for(x):
        samplers["FlashInfer"] = lambda: (
            sampling.top_k_top_p_sampling_from_logits(x.float(), top_k, top_p)
            if top_k
            else sampling.top_p_sampling_from_probs(sampling.softmax(x.float()), top_p)
        )
    return samplers


def many(name: str, weights: Any, count: int) -> Samplers:
    module = native.load(name)
    if name in ("torch", "paddle"):
        return {"multinomial": lambda: module.multinomial(weights, count, True)}
    if name == "tensorflow":
        logits = module.math.log(weights)[None]
        return {"random.categorical": lambda: module.random.categorical(logits, count)}
    if name == "jax":
        draw = jax.jit(lambda key, p: jax.random.choice(key, len(p), (count,), p=p))
        return {"random.choice": functools.partial(draw, jax.random.key(0), weights)}

    def by_counts() -> np.ndarray:
        shares = weights / weights.sum(dtype=np.float64)
        draws = np.arange(len(weights)).repeat(_RNG.multinomial(count, shares))
        _RNG.shuffle(draws)
        return draws

    def by_sorted_uniforms() -> np.ndarray:
        ends, gaps = weights.cumsum(dtype=np.float64), _RNG.standard_exponential(count + 1).cumsum()
        draws = ends.searchsorted(gaps[:-1] * (ends[-1] / gaps[-1]))
        _RNG.shuffle(draws)
        return draws

    return {"Generator.multinomial": by_counts, "sorted uniforms + shuffle": by_sorted_uniforms}
