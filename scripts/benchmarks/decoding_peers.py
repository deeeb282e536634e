"""A server's step in torch: tuned by hand, and by Transformers or FlashInfer where installed."""

import importlib
from typing import Any

from harness import native

from benchmarks.sampling_peers import Samplers, flashinfer_for, from_sorted, search, top_by_blocks

TUNED, TRANSFORMERS = "gather, scatter, topk", "Transformers' processors"


def _penalised(x: Any, ids: Any, penalty: float, scratch: Any) -> Any:
    seen = x.gather(-1, ids).float()
    return scratch.copy_(x).scatter_(-1, ids, (seen / penalty).where(seen > 0, seen * penalty))


def _processors() -> Any:
    return (
        importlib.import_module("transformers.generation")
        if native.is_installed("transformers")
        else None
    )


def penalties(name: str, x: Any, ids: Any, penalty: float) -> Samplers:
    if name != "torch":
        return {}
    torch = native.load(name)
    found: Samplers = {
        "gather, scatter": lambda: _penalised(
            x, ids, penalty, torch.empty(x.shape, device=x.device)
        )
    }
    if generation := _processors():
        process = generation.RepetitionPenaltyLogitsProcessor(penalty)
        found[TRANSFORMERS] = lambda: process(ids, x.float())
    return found


def bans(name: str, x: Any, ids: Any, size: int, fewest: int, stops: list[int]) -> Samplers:
    if name != "torch":
        return {}

    def by_windows() -> Any:
        ngrams, scores = ids.unfold(1, size, 1), x.to(native.load(name).float32, copy=True)
        repeats = (ngrams[..., :-1] == ids[:, None, 1 - size :]).all(2)
        scores[:, stops] = -float("inf")
        return scores.scatter_(1, ngrams[..., -1].where(repeats, stops[0]), -float("inf"))

    found: Samplers = {"unfold, compare, scatter": by_windows}
    if generation := _processors():
        first = generation.NoRepeatNGramLogitsProcessor(size)
        second = generation.MinNewTokensLengthLogitsProcessor(0, fewest, stops, x.device)
        found[TRANSFORMERS] = lambda: second(ids, first(ids, x.float()))
    return found


def steps(
    name: str, x: Any, ids: Any, penalty: float, count: int, top_k: int, top_p: float
) -> Samplers:
    """Each draws a token, and finds its log-probability, its rank and the likeliest `count`."""
    if name != "torch":
        return {}
    torch = native.load(name)
    scratch = torch.empty(x.shape, device=x.device)

    def tuned(top: Any) -> Any:
        token = from_sorted(top(_penalised(x, ids, penalty, scratch), top_k), top_p)
        logprobs = torch.log_softmax(x, 1, torch.float32, out=scratch)
        top(logprobs, count)
        # A sum of floats is several times as fast as one of booleans.
        logprobs.gt_(logprobs.gather(1, token)).sum(1)
        return token

    found: Samplers = {TUNED: lambda: tuned(torch.topk)}
    if x.shape[1] % 32 == 0 and x.shape[1] >= 32 * top_k:
        found["the same, topk by block maxima"] = lambda: tuned(top_by_blocks)
    if generation := _processors():
        process = generation.LogitsProcessorList(
            [
                generation.RepetitionPenaltyLogitsProcessor(penalty),
                generation.TopKLogitsWarper(top_k),
                generation.TopPLogitsWarper(top_p),
            ]
        )

        def usual() -> Any:
            token = torch.multinomial(process(ids, x.float()).softmax(1), 1)
            logprobs = x.log_softmax(1, torch.float32)
            logprobs.topk(count)
            (logprobs > logprobs.gather(1, token)).sum(1)
            return token

        found[TRANSFORMERS] = usual
    return found


def mixed(name: str, x: Any, temperature: Any, top_k: Any, top_p: Any) -> Samplers:
    """Each draws a token by its row's options, and finds its log-probability and its rank."""
    if name != "torch":
        return {}
    torch = native.load(name)
    scale = temperature.where(temperature > 0, 1)[:, None]
    kept = top_k.where(top_k > 0, x.shape[1]).where(temperature > 0, 1)

    def report(token: Any) -> Any:
        logprobs = x.log_softmax(1, torch.float32)
        logprobs.gt_(logprobs.gather(1, token)).sum(1)
        return token

    def by_sorting() -> Any:
        values, classes = (x / scale).sort(1, descending=True)
        values.masked_fill_(torch.arange(x.shape[1], device=x.device) >= kept[:, None], -torch.inf)
        return report(from_sorted((values, classes), top_p[:, None]))

    found: Samplers = {"sorting route": by_sorting}
    if sampling := flashinfer_for(x):
        draw = sampling.top_k_top_p_sampling_from_logits
        found["FlashInfer"] = lambda: report(draw(x / scale, kept.int(), top_p).long()[:, None])
    return found


def verifiers(
    name: str, x: Any, ids: Any, q: Any, generated: Any = None, repetition_penalty: float = 1
) -> Samplers:
    if name != "torch":
        return {}
    torch = native.load(name)
    scratch = torch.empty(x.shape, device=x.device)
    rows, places = (torch.arange(size, device=x.device) for size in x.shape[:2])
    padded = torch.nn.functional.pad(ids, (0, 1))

    def adjusted() -> Any:
        if generated is None:
            return x
        earlier = ids[:, None].where(places[:-1] < places[:, None], generated[:, None, :1])
        history = torch.cat([generated[:, None].expand(-1, len(places), -1), earlier], 2)
        return _penalised(x, history, repetition_penalty, scratch)

    def by_hand() -> Any:
        p = torch.softmax(adjusted(), 2, torch.float32, out=scratch)
        ratios = (p[:, :-1].gather(2, ids[..., None]) / q.gather(2, ids[..., None]))[..., 0]
        last = (torch.rand_like(ratios) < ratios).cumprod(1).sum(1)
        drafted = q[rows, last.clamp(max=ids.shape[1] - 1)].mul_((last < ids.shape[1])[:, None])
        drawn = search(torch, p[rows, last].sub_(drafted).clamp_(min=0).cumsum_(1))
        return padded.where(places < last[:, None], drawn).where(places <= last[:, None], -1)

    found: Samplers = {"softmax, ratios, cumsum": by_hand}
    if sampling := flashinfer_for(x):
        verify = sampling.chain_speculative_sampling
        found["FlashInfer"] = lambda: verify(q, ids.int(), adjusted().softmax(2, torch.float32))[0]
    return found
