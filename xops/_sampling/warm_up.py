"""The calls of a sampling op that between them need all the programs of its smaller calls."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from interop._extend import Op, ProgramKey, Rehearsal, adapter_of, fetch, is_key, is_recorded
from xops import _checks
from xops._sampling import adjust, api, decode, decode_checks, draft, logprobs
from xops._sampling.buckets import rows_bucket
from xops._sampling.ops import is_by_row
from xops._sampling.ranking import SHORTLIST

OPS: dict[Callable[..., Any], Op] = {
    api.categorical: api.DRAW,
    api.filter_logits: api.FILTER,
    adjust.adjust_logits: adjust.ADJUST,
    decode.next_token: decode.STEP,
    draft.verify_draft: draft.VERIFY,
    logprobs.logprobs: logprobs.SCORE,
}

Changes = dict[str, Any]

_HISTORIES = ("prompt", "generated")


def programs(rehearsal: Rehearsal, op: Op, named: dict[str, Any]) -> frozenset[ProgramKey]:
    """`named` has the arguments of the public function."""
    with_logprobs = named.pop("return_logprobs", False)
    args = _as_arguments(op, named)
    # The checks of the call itself, but for those of its generators.
    seeded = {"seed": 0, "key": None} if "seed" in named else {}
    rehearsal.check(op, args._replace(**seeded))
    smaller = _SmallerCalls(rehearsal, op, args)
    wanted = [0] if is_recorded(args[:1]) else []
    found: set[ProgramKey] = set()
    for call in smaller.calls(in_stages=not wanted):
        if with_logprobs and op is draft.VERIFY:
            tokens = rehearsal.zeros(args.logits, call.logits.shape[:-1], _checks.INT64)
            check = adjust.masks(args) and args.check
            scoring = logprobs.ScoreArgs(call.logits, tokens, 1.0, None, None, None, False, check)
            found |= rehearsal.programs(logprobs.SCORE, scoring, wanted)
        elif with_logprobs and is_recorded(args):
            samples = rehearsal.zeros(args.x, op.result_specs(call)[0].shape, _checks.INT64)
            shared = {name: getattr(call, name) for name in api.LogprobArgs._fields[2:]}
            found |= rehearsal.programs(
                api.LOGPROBS, api.LogprobArgs(call.x, samples, **shared), wanted
            )
        elif with_logprobs:
            op = api.DRAW_WITH_LOGPROBS
        found |= rehearsal.programs(op, call, wanted if op.wrt else ())
    return frozenset(found)


def _as_arguments(op: Op, named: dict[str, Any]) -> Any:
    if op is api.DRAW:
        logits, probs = named.pop("logits"), named.pop("probs")
        named["x"], named["is_probs"] = api.one_of(logits, probs)
    if "bias" in named:
        named["bias"], named["bias_ids"], named["bias_values"] = decode_checks.split_bias(
            named["bias"]
        )
    if "stop_tokens" in named:
        named["stop_tokens"] = decode_checks.as_lists(named["stop_tokens"])
    if is_key(named.get("key")):
        named["key"] = jax.random.key_data(named["key"])
    return op.arguments(**named)


def _counts(most: int, on_host: bool) -> list[int]:
    """Numbers of rows: all small ones, and the first and last of those that are treated alike."""
    alike: dict[Any, list[int]] = {}
    for count in range(1, most + 1):
        kind = (rows_bucket(count, on_host), count.bit_count() == 1, count.bit_length())
        alike.setdefault(count if count <= 256 else kind, [count])[1:] = [count]
    return sorted({count for pair in alike.values() for count in pair})


def _lengths(most: int, rows: int | None = None) -> list[int]:
    """A length in each bucket; for an array of `rows` on a device, in each of its sizes too."""
    powers = [1 << bit for bit in range((most * (rows or 1)).bit_length())]
    lengths = {0, most, *(power for power in powers if power >= 64)}
    if rows:
        lengths |= {*range(17), *(-(-power // rows) for power in powers), *(n + 1 for n in lengths)}
    return sorted(length for length in lengths if length <= most)


def _ends(most: int) -> list[int]:
    powers = [1 << bit for bit in range(most.bit_length())]
    return sorted({0, most, *powers, *(min(power + 1, most) for power in powers)})


class _SmallerCalls:
    """A batch of several axes has the programs of a flat one, so these calls have one."""

    def __init__(self, rehearsal: Rehearsal, op: Op, args: Any) -> None:
        self._rehearsal, self._args = rehearsal, args
        self._data = _checks.as_array("the data", fetch(args[0]))
        self._rank = 2 if op is draft.VERIFY else 1
        self._batch = self._data.shape[: -self._rank]
        self._on_host = not rehearsal.is_on_device(args[0])
        self._values = {name: fetch(value) for name, value in args._asdict().items()}
        for name in (*_HISTORIES, "draft_tokens"):
            if self._values.get(name) is not None:
                ids = decode_checks.read_ids(name, self._values[name], self._batch)
                self._values[name] = ids if self._is_on_host(name) else self._values[name]
        if self._values.get("stop_tokens") is not None:
            ids = decode_checks.read_stop_tokens(self._values["stop_tokens"], self._batch)
            self._values["stop_tokens"] = (
                ids
                if self._is_on_host("stop_tokens")
                else self._values["stop_tokens"].reshape(ids.shape)
            )
        if self._rank == 2 and isinstance(self._values["bitmask"], list | tuple):
            self._values["bitmask"] = decode_checks.read_bitmask(args.bitmask, self._data)
        if isinstance(self._values.get("tokens"), list | tuple):
            self._values["tokens"] = logprobs.read(args)[1]

    def calls(self, in_stages: bool) -> Iterator[Any]:
        """The choices of one stage need not be combined with those of another."""
        for count in _counts(math.prod(self._batch), self._on_host):
            args = self._args._replace(
                **{name: self._for_rows(name, count) for name in self._values}
            )
            adjusting = [*(self._ids(name, count) for name in adjust.ID_LISTS), self._biases(count)]
            drawing = [self._seeds(args), self._filters(args), self._widths(count)]
            first, second = ([list(c) or [{}] for c in stage] for stage in (adjusting, drawing))
            apart = first + [c[:1] for c in second], [c[:1] for c in first] + second
            for choices in apart if in_stages else (first + second,):
                for chosen in itertools.product(self._positions(count), *choices):
                    yield args._replace(**{k: v for changes in chosen for k, v in changes.items()})

    def _is_on_host(self, name: str) -> bool:
        return not self._rehearsal.is_on_device(getattr(self._args, name))

    def _for_rows(self, name: str, count: int) -> Any:
        """An argument in which each of `count` rows is like its first."""
        like, value = getattr(self._args, name), self._values[name]
        value = self._data if name == self._args._fields[0] else value
        if self._batch and is_by_row(name, value, self._batch):
            rows = 1
            for _ in self._batch:
                rows, value = rows * len(value), value[0]
            rows = count if rows > 1 or math.prod(self._batch) == 1 else 1
            is_array = isinstance(self._values[name], np.ndarray) or name == self._args._fields[0]
            value = np.broadcast_to(value, (rows, *np.shape(value))) if is_array else [value] * rows
        return self._rehearsal.stand_in(like, value) if isinstance(value, np.ndarray) else value

    def _zeros(self, name: str, count: int, row: tuple[int, ...]) -> Any:
        like, value = getattr(self._args, name), self._for_rows(name, count)
        value = _checks.as_array(name, value)
        return self._rehearsal.zeros(like, (*value.shape[: -len(row)], *row), value.dtype)

    def _positions(self, count: int) -> Iterator[Changes]:
        name, row = self._args._fields[0], self._data.shape[-self._rank :]
        if self._rank == 1:
            yield (
                {name: self._zeros(name, count, row)}
                if name != "x" or not self._args.is_probs
                else {}
            )
            return
        for drafts in range(row[0]):
            changes = {name: (drafts + 1, row[1]), "draft_tokens": (drafts,)}
            if self._args.draft_probs is not None:
                changes["draft_probs"] = (drafts, np.shape(self._values["draft_probs"])[-1])
            for option in ("bias", "bitmask"):
                if len(shape := np.shape(self._values[option])) == self._data.ndim:
                    changes[option] = (min(drafts + 1, shape[-2]), shape[-1])
            yield {name: self._zeros(name, count, shape) for name, shape in changes.items()}

    def _widths(self, count: int) -> Iterator[Changes]:
        """The numbers of tokens to report on or to score, at both ends of each bucket."""
        counts, tokens = self._values.get("top_logprobs"), self._values.get("tokens")
        if self._batch and _checks.rank_of(counts):
            for width in _ends(max(n or 0 for n in np.array(counts, object).flat)):
                yield {"top_logprobs": np.full(count, width)}
        if _checks.rank_of(tokens) == self._data.ndim:
            for width in _ends(self._values["tokens"].shape[-1]):
                yield {"tokens": self._zeros("tokens", count, (width,))}

    def _ids(self, name: str, count: int) -> Iterator[Changes]:
        if self._values.get(name) is not None:
            rows = (
                None
                if self._is_on_host(name)
                else math.prod(self._for_rows(name, count).shape[:-1])
            )
            for length in _lengths(self._values[name].shape[-1], rows):
                yield {name: self._zeros(name, count, (length,))}

    def _biases(self, count: int) -> Iterator[Changes]:
        ids = self._values.get("bias_ids")
        if ids is None:
            return
        rows = [ids]
        for _ in range(_checks.rank_of(ids) - 1):
            rows = [row for nested in rows for row in nested]
        for length in _lengths(max(map(len, rows))):
            row = list(range(length))
            shaped = row if rows[0] is ids else [row] * len(self._for_rows("bias_ids", count))
            yield {"bias_ids": shaped, "bias_values": shaped}

    def _seeds(self, args: Any) -> Iterator[Changes]:
        """Stands in for generators. Their keys lie on the host, or beside the data."""
        if "seed" not in args._fields or args.key is not None:
            return
        key = np.zeros(2, np.int64)
        fresh = self._rehearsal.stand_in(self._args[0], key)
        if isinstance(args.seed, list | tuple):
            yield {"seed": [0] * len(args.seed)}
            yield {"seed": [None] * len(args.seed), "key": fresh}
        elif adapter_of(self._args.seed) is None and not isinstance(args.seed, int):
            yield from ({"seed": None, "key": words} for words in (key, fresh))

    def _filters(self, args: Any) -> Iterable[Changes]:
        """The values that choose another program."""
        choices: dict[str, Iterable[Any]] = {}
        top_k = getattr(args, "top_k", None)
        if top_k is not None and self._is_on_host("top_k"):
            shape = np.shape(np.array(top_k, object))
            choices["top_k"] = [
                np.full(shape, k) for k in (0, 1, SHORTLIST + 1, self._data.shape[-1])
            ]
        if getattr(args, "is_probs", False) and type(args.temperature) in (int, float):
            choices["temperature"] = (1.0, 0.5)
        is_filtered = top_k is not None or getattr(args, "top_p", None) is not None
        if is_filtered and not self._on_host and getattr(args, "check", False):
            choices["check"] = (True, False)  # A call with an unsettled row is made again.
        return [
            dict(zip(choices, values, strict=True))
            for values in itertools.product(*choices.values())
        ]
