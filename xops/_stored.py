"""Brings the calls in torch programs of recipe versions 1 and 2 up to date, as they are loaded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._extend import Call, Kernel, Op, Route, Spec, migrates, publish
from xops._checks import rank_of
from xops._durations.pool import POOL

_FILTERS = "temperature top_k top_p min_p"
_PENALTIES = "repetition_penalty frequency_penalty presence_penalty"
_DRAW = f"x seed key step num_samples replace method check is_probs {_FILTERS} first_row"
_ADJUST = f"logits prompt generated {_PENALTIES} bias bias_ids bias_values bitmask check"
_POOL = "frames durations axis reduce ignore check"

# Those versions stored arguments by position.
_ORDERS = {
    "expand": "encodings durations max_len axis pad_value return_lengths check",
    "scale_durations": "durations scale rounding min_duration check",
    "alignment": "durations max_len dtype check",
    "pool_by_duration": _POOL,
    "pool_ignoring": _POOL,
    "gaussian_expand": "encodings durations delta max_len axis mask check return_lengths",
    "monotonic_durations": "scores token_lengths frame_lengths check",
    "strided_slice": "x axes starts ends strides",
    "select": "x dim index",
    "as_strided": "x shape strides offset",
    "categorical": _DRAW,
    "categorical_with_logprobs": _DRAW,
    "logprobs": f"x samples is_probs {_FILTERS}",
    "filter_logits": f"logits {_FILTERS}",
    "adjust_logits": _ADJUST,
    "next_token": f"{_ADJUST} seed key step {_FILTERS} top_logprobs logprobs first_row",
    "verify_draft": f"logits draft_tokens draft_probs seed key step {_FILTERS} check first_row",
}

# What could be given for each row, and the axes that it has for one.
_ROW_RANKS = dict.fromkeys(f"seed step {_FILTERS} {_PENALTIES}".split(), 0)
_ROW_RANKS |= dict.fromkeys(("key", "bias", "bias_ids", "bias_values", "bitmask"), 1)


def _narrow_sums(frames: Any, ignore: Any, durations: Any, pool: Kernel, *static: Any) -> Any:
    (sums,) = pool(frames, ignore, durations, *static)
    return sums.astype(frames.dtype), (sums.astype(frames.dtype) != sums).any()


def _refuse_wrapped(has_wrapped: np.ndarray) -> None:
    if has_wrapped:
        raise ValueError("A sum does not fit the dtype of frames. Export the program again.")


def _plan_narrow_sums(args: Any, route: Route) -> Call:
    call = POOL.traced(args)
    return Call(_narrow_sums, call.arrays, (call.kernel, *call.static), check=_refuse_wrapped)


# The rest of a stored graph relies on sums that have the dtype of their frames.
_POOL_NARROW = publish(
    Op(
        "pool_narrow",
        POOL.arguments,
        _plan_narrow_sums,
        lambda args: [Spec(POOL.abstract_eval(args)[0].shape, args.frames.dtype)],
    )
)


@migrates
def _migrate(name: str, args: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    name = name.removesuffix("_from_row")
    if name not in _ORDERS:
        raise ValueError(f"The graph calls {name}, which lasted only as long as its own process.")
    named = dict(zip(_ORDERS[name].split(), args, strict=False))
    if name == "gaussian_expand":
        named.setdefault("return_lengths", False)
    dtype = getattr(args[0], "dtype", None)
    if name.startswith("pool") and dtype is not None and dtype.itemsize < 4 and "int" in str(dtype):
        name = _POOL_NARROW.name
    if "prompt" in named and named["prompt"] is None and named["generated"] is None:
        named |= dict.fromkeys(_PENALTIES.split())  # They did nothing, and are now an error.
    if hasattr(args[0], "shape"):
        batch = args[0].shape[: -2 if name == "verify_draft" else -1]
        for field in named.keys() & _ROW_RANKS.keys():
            named[field] = _on_every_axis(field, named[field], batch)
    return name, named


def _on_every_axis(field: str, value: Any, batch: Sequence[int]) -> Any:
    """Options used to broadcast against the batch as NumPy's arrays do, and seeds did too."""
    rank = _ROW_RANKS[field]
    if rank_of(value) <= rank or isinstance(value, Spec):
        return value
    for _ in range(len(batch) + rank - rank_of(value)):
        value = (value,) if isinstance(value, tuple) else value[None]
    if field not in ("seed", "key"):
        return value
    seeds = np.array(value, object) if isinstance(value, tuple) else value
    if all(size == 1 for size in seeds.shape[: len(batch)]):
        return value
    shape = (*batch, *seeds.shape[len(batch) :])
    if not isinstance(seeds, np.ndarray):
        return seeds.expand(shape)
    seeds = np.broadcast_to(seeds, shape)
    return seeds.tolist() if isinstance(value, tuple) else seeds
