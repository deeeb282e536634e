"""Cases of `monotonic_durations`, against the loop that toolkits run on the host."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import native

import xops
from benchmarks.cases import Case, Entry, Settings, Target, equals, label, ours

_ONE, _ALL = "Numba loop, one thread", "Numba loop, all threads"


@functools.cache
def _numba_loops() -> dict[str, Callable[..., np.ndarray]]:
    if not native.is_installed("numba"):
        return {}
    numba = native.load("numba")

    def loop(scores: np.ndarray, tokens: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Visits only the cells that a path can reach, and makes no matrix of the path."""
        durations, never = np.zeros((len(scores), scores.shape[2]), np.int64), np.float32(-np.inf)
        for row in numba.prange(len(scores)):
            width, length = tokens[row], frames[row]
            best = np.empty((length, width), np.float32)
            best[0, 0] = scores[row, 0, 0]
            for f in range(1, length):
                for t in range(max(0, width + f - length), min(width, f + 1)):
                    stay = best[f - 1, t] if t < f else never
                    best[f, t] = scores[row, f, t] + max(stay, best[f - 1, t - 1] if t else never)
            t = width - 1
            for f in range(length - 1, -1, -1):
                durations[row, t] += 1
                if t and (t == f or best[f - 1, t] < best[f - 1, t - 1]):
                    t -= 1
        return durations

    return {_ONE: numba.njit(loop), _ALL: numba.njit(loop, parallel=True)}


def _lengths(rng: np.random.Generator, rows: int, length: int, width: int) -> list[np.ndarray]:
    """From half of each axis to all of it."""
    tokens, frames = (rng.integers((n + 1) // 2, n + 1, rows) for n in (width, length))
    tokens[0], frames[0] = width, length
    return [np.minimum(tokens, frames), frames]


def _search(op: Callable[..., Any], scores: Any, tokens: Any, frames: Any) -> Any:
    return op(scores, token_lengths=tokens, frame_lengths=frames)


def _by_way_of_the_host(loop: Callable[..., np.ndarray], *args: Any) -> Any:
    scores, tokens, frames = args
    found = loop(scores.float().cpu().numpy(), tokens.cpu().numpy(), frames.cpu().numpy())
    return native.load("torch").from_numpy(found).to(scores.device)


def _one_batch(settings: Settings) -> Case:
    shape = settings.shape or (32, 800, 160)
    arrays = (settings.normal(shape), *_lengths(np.random.default_rng(1), *shape))

    def entries(name: str) -> Iterator[Entry]:
        args = [native.tensor(name, array, settings.device) for array in arrays]
        yield ours(xops.monotonic_durations, lambda op: _search(op, *args))
        for title, loop in (_numba_loops() if name == "torch" else {}).items():
            yield Entry(title, functools.partial(_by_way_of_the_host, loop, *args))

    return Case(
        f"monotonic_durations {label(shape, arrays[0].dtype)}, ragged lengths",
        entries,
        equals(_search(xops.reference.monotonic_durations, *arrays)),
        arrays[0].nbytes,
        [Target(_ONE, 1.1, "torch", (_ONE,)), Target(_ALL, 1, "torch", (_ALL,))],
    )


def _ragged(settings: Settings, count: int = 300) -> Case:
    rng, pool = np.random.default_rng(2), settings.normal((16 * 1400 * 200,))
    shapes = [(16, int(t * rng.uniform(3, 7)), int(t)) for t in rng.integers(20, 201, count)]
    lengths = [_lengths(rng, *shape) for shape in shapes]

    def batches(memory: Any, place: Callable[[np.ndarray], Any]) -> list[tuple[Any, ...]]:
        pairs = zip(shapes, lengths, strict=True)
        return [(memory[: np.prod(s)].reshape(s), *map(place, given)) for s, given in pairs]

    def entries(name: str) -> Iterator[Entry]:
        if name != "torch":
            return
        place = functools.partial(native.tensor, name, device=settings.device)
        placed = batches(place(pool), place)

        def epoch(fn: Callable[..., Any]) -> Any:
            return [fn(*batch) for batch in placed][-1]

        xops.clear_cache()
        yield ours(xops.monotonic_durations, lambda op: epoch(functools.partial(_search, op)))
        for title, loop in _numba_loops().items():
            peer = functools.partial(_by_way_of_the_host, loop)
            yield Entry(title, functools.partial(epoch, peer))

    expected = _search(xops.reference.monotonic_durations, *batches(pool, np.asarray)[-1])
    title = f"monotonic_durations, {count} ragged batches (16, L, T)"
    return Case(title, entries, equals(expected), most_compiles=40, calls=count)


def cases(settings: Settings) -> Iterator[Case]:
    yield _one_batch(settings)
    if settings.shape is None:
        yield _ragged(settings)
