"""Cases of a language-model server's step: `adjust_logits`, `next_token` and `verify_draft`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import native
from scipy import special

import xops
from benchmarks import decoding_peers as peers
from benchmarks.cases import Case, Entry, Settings, Target, equals, first, label, ours
from benchmarks.sampling import plausible

VOCABULARY, HISTORY, PENALTY, DRAFTS = 128256, 512, 1.2, 4
FILTERS: dict[str, Any] = {"top_k": 50, "top_p": 0.9}


def _inputs(settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    logits = settings.normal(settings.shape or (32, VOCABULARY), 3)
    history = np.random.default_rng(1).integers(0, logits.shape[1], (len(logits), HISTORY))
    # As in real text, the likeliest tokens have been seen before.
    history[:, 0] = logits.argmax(1)
    return logits, history


def _adjustment(settings: Settings) -> Case:
    logits, history = _inputs(settings)

    def entries(name: str) -> Iterator[Entry]:
        x, ids = (native.tensor(name, array, settings.device) for array in (logits, history))
        yield ours(xops.adjust_logits, lambda op: op(x, generated=ids, repetition_penalty=PENALTY))
        yield from (Entry(*peer) for peer in peers.penalties(name, x, ids, PENALTY).items())

    expected = xops.reference.adjust_logits(logits, generated=history, repetition_penalty=PENALTY)
    title = f"adjust_logits {label(logits.shape, logits.dtype)}, repetition penalty"
    return Case(
        title, entries, equals(expected, 1e-6), expected.nbytes, [Target("the fastest peer", 1)]
    )


def _bans(settings: Settings) -> Case:
    logits, history = _inputs(settings)
    history, stop = history % min(16, logits.shape[1] // 2 + 1), logits.shape[1] - 1
    bans: dict[str, Any] = {"no_repeat_ngram_size": 3, "min_tokens": 999, "stop_tokens": [stop]}

    def entries(name: str) -> Iterator[Entry]:
        x, ids = (native.tensor(name, array, settings.device) for array in (logits, history))
        yield ours(xops.adjust_logits, lambda op: op(x, generated=ids, **bans))
        yield from (Entry(*peer) for peer in peers.bans(name, x, ids, *bans.values()).items())

    expected = xops.reference.adjust_logits(logits, generated=history, **bans)
    title = f"adjust_logits {label(logits.shape, logits.dtype)}, no repeated 3-gram, min_tokens"
    return Case(title, entries, equals(expected), expected.nbytes, [Target("the fastest peer", 1)])


def adjust_logits(settings: Settings) -> Iterator[Case]:
    yield _adjustment(settings)
    yield _bans(settings)


def _step(settings: Settings, is_ragged: bool = False) -> Case:
    logits, history = _inputs(settings)
    filters = FILTERS | {"top_k": min(FILTERS["top_k"], logits.shape[1])}
    count = min(5, logits.shape[1])

    def entries(name: str) -> Iterator[Entry]:
        x, ids = (native.tensor(name, array, settings.device) for array in (logits, history))
        options = {"generated": ids, "repetition_penalty": PENALTY, "top_logprobs": count}
        if is_ragged:
            options["top_logprobs"] = [count - row % (count + 1) for row in range(len(logits))]
        yield ours(xops.next_token, lambda op: first(op(x, **options, **filters, seed=1)))
        steps = peers.steps(name, x, ids, PENALTY, count, **filters)
        yield from (Entry(*peer) for peer in steps.items())

    adjusted = xops.reference.adjust_logits(logits, generated=history, repetition_penalty=PENALTY)
    targets = [
        Target("tuned torch", 2.5, "torch", (peers.TUNED,)),
        Target("Transformers' processors", 20, "torch", (peers.TRANSFORMERS,)),
        Target("the fastest peer", 1),
    ]
    title = f"next_token {label(logits.shape, logits.dtype)}, penalty, top-k, top-p, "
    title += "0 to 5 logprobs" if is_ragged else "5 logprobs"
    is_right = plausible(xops.reference.filter_logits(adjusted, **filters))
    return Case(title, entries, is_right, logits.nbytes, targets)


def _mixed_rows(settings: Settings) -> Case:
    logits = settings.normal(
        settings.shape or ((128, 131072) if settings.device == "gpu" else (32, VOCABULARY)), 3
    )
    kinds = np.arange(len(logits)) % 3
    filters = {
        "temperature": np.array([0, 0.8, 1], "f4")[kinds],
        "top_k": np.array([0, min(50, logits.shape[1]), 0])[kinds],
        "top_p": np.array([1, 1, 0.9], "f4")[kinds],
    }

    def entries(name: str) -> Iterator[Entry]:
        x = native.tensor(name, logits, settings.device)
        given = {key: native.tensor(name, value, settings.device) for key, value in filters.items()}
        yield ours(xops.next_token, lambda op: first(op(x, **given, seed=1)))
        yield from (Entry(*peer) for peer in peers.mixed(name, x, **given).items())

    title = f"next_token {label(logits.shape, logits.dtype)}, greedy, top-k and top-p rows"
    is_right = plausible(xops.reference.filter_logits(logits, **filters))
    return Case(title, entries, is_right, logits.nbytes, [Target("the fastest peer", 1)])


def _changing_batch(settings: Settings) -> Case:
    logits = settings.normal((256, 32000), 3)

    def serve(x: Any, draw: Callable[[Any], Any]) -> Any:
        return [draw(x[:rows]) for rows in range(1, len(logits) + 1)][-1]

    def entries(name: str) -> Iterator[Entry]:
        if name == "torch":
            x = native.tensor(name, logits, settings.device)
            yield ours(xops.categorical, lambda op: serve(x, lambda x: op(logits=x, seed=1)))

    title = "categorical, every batch size from 1 to 256 rows of 32000"
    return Case(title, entries, plausible(logits), most_compiles=20, calls=len(logits))


def next_token(settings: Settings) -> Iterator[Case]:
    yield _step(settings)
    yield _step(settings, is_ragged=True)
    yield _mixed_rows(settings)


def batches(settings: Settings) -> Iterator[Case]:
    yield _changing_batch(settings)


def _verification(settings: Settings, is_penalised: bool) -> Case:
    requests, classes = settings.shape or (8, VOCABULARY)
    logits = settings.normal((requests, DRAFTS + 1, classes), 3)
    rng = np.random.default_rng(1)
    noise = rng.standard_normal((requests, DRAFTS, classes), np.float32)
    probs = special.softmax(logits[:, :-1].astype("f4") + noise, -1)
    drafts = xops.reference.categorical(probs=probs, seed=2)
    arrays = (logits, drafts, probs, rng.integers(0, classes, (requests, HISTORY)))

    def entries(name: str) -> Iterator[Entry]:
        x, ids, q, history = (native.tensor(name, a, settings.device) for a in arrays)
        request = {"generated": history, "repetition_penalty": PENALTY} if is_penalised else {}
        yield ours(xops.verify_draft, lambda op: op(x, ids, draft_probs=q, seed=1, **request)[0])
        yield from (Entry(*peer) for peer in peers.verifiers(name, x, ids, q, **request).items())

    def is_right(tokens: np.ndarray) -> bool:
        are_drafts = (tokens[:, :-1] == drafts)[tokens[:, 1:] >= 0].all()
        return bool(are_drafts) and plausible(logits[:, 0])(tokens[:, 0])

    title = f"verify_draft {label(logits.shape, logits.dtype)}{', penalty' * is_penalised}"
    nbytes = logits.nbytes + probs.nbytes
    return Case(title, entries, is_right, nbytes, [Target("the fastest peer", 1)])


def verify_draft(settings: Settings) -> Iterator[Case]:
    yield _verification(settings, is_penalised=False)
    yield _verification(settings, is_penalised=True)
