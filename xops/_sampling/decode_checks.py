"""Reads what a request brings: its history, bias, grammar's mask and stop tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from interop._extend import Array, Buffer, Spec, fetch, is_float
from xops import _checks
from xops._buckets import OCTAVES, bucket, reshaped
from xops._sampling import checks
from xops._sampling.penalties import BANS, PENALTIES, Adjustments

_SHORTEST_HISTORY = 256
_FEWEST_IDS = 64
_FEW_ROWS = 1024


def _first_given(rows: Sequence[Any]) -> Any:
    return next((row for row in rows if row is not None), None)


def _has_dicts(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and _has_dicts(_first_given(value))
    return value is None or isinstance(value, Mapping)


def _split(value: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(value, list | tuple):
        # None may stand for a whole request of several positions.
        like = _first_given(value)
        nothing = [None] * len(like) if isinstance(like, list | tuple) else None
        pairs = [_split(nothing if row is None else row) for row in value]
        return [ids for ids, _ in pairs], [values for _, values in pairs]
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"bias holds a {type(value).__name__}; expected a dict or None a row.")
    entries = {_bias_id(token): amount for token, amount in (value or {}).items()}
    return list(entries), list(entries.values())


def split_bias(bias: Any) -> tuple[Any, Any, Any]:
    """An array, or else the ids and the values of dicts as lists, which a graph can hold."""
    return (None, *_split(bias)) if bias is not None and _has_dicts(bias) else (bias, None, None)


def _bias_id(token: Any) -> int:
    if isinstance(token, str) and token.strip().removeprefix("-").isdecimal():
        return int(token)
    return _checks.integer("A token id of bias", token)


def _stacked(name: str, value: Any, depth: int, fill: int) -> Array:
    """Lists or tensors of unequal length, `depth` levels down in lists, as one padded array."""
    if depth <= 0 or not isinstance(value, list | tuple) or not value:
        return _checks.as_array(name, [] if value is None else value)
    rows = [_stacked(name, _on_host(row), depth - 1, fill) for row in value]
    if any(row.ndim != depth for row in rows):
        return _checks.as_array(name, value)
    if len({row.shape[:-1] for row in rows}) > 1:
        raise ValueError(f"{name} has unequal numbers of rows; only their lengths may differ.")
    # An empty list counts as floats.
    dtype = np.result_type(np.int8, *{row.dtype for row in rows if row.size})
    width = max(row.shape[-1] for row in rows)
    if any(type(row) is not np.ndarray for row in rows):  # JAX traces some.
        gaps = [[(0, 0)] * (depth - 1) + [(0, width - row.shape[-1])] for row in rows]
        pairs = zip(rows, gaps, strict=True)
        return jnp.stack([jnp.pad(r.astype(dtype), gap, constant_values=fill) for r, gap in pairs])
    table = np.full((len(rows), *rows[0].shape[:-1], width), fill, dtype)
    for padded, row in zip(table, rows, strict=True):
        padded[..., : row.shape[-1]] = row
    return table


def list_rank(value: Any) -> int:
    """The axes of nested lists, in which None stands for a row."""
    if not isinstance(value, list | tuple):
        return 1 if value is None else _checks.rank_of(value)
    if not value or isinstance(value[0], int):
        return 1
    return 1 + max(map(list_rank, value))


def _on_host(row: Any) -> Any:
    return fetch(row) if _checks.is_concrete(row) else row


def refuse_strays(name: str, ids: np.ndarray, classes: int) -> None:
    """For all ids but a prompt's, which may be placeholders."""
    if ids.size and int(ids.max()) >= classes:
        index = _checks.first_where(ids >= classes)
        raise ValueError(
            f"{_checks.entry(name, index)} is {ids[index]}; expected a token id below "
            f"{classes}, or a negative one as padding. Check that the tokenizer is this model's."
        )


def read_ids(name: str, value: Any, batch: Sequence[Any], checked_classes: Any = None) -> Array:
    """Token ids `(*batch, n)`, which may come as ragged lists."""
    ids = _stacked(name, value, list_rank(value) - 1, -1)
    if ids.ndim == 1 and batch:
        raise ValueError(
            f"{name} has shape {ids.shape}; expected the batch's axes {tuple(batch)} and then one "
            "of token ids."
        )
    checks.per_row(name, ids, batch, 1)
    if not ids.ndim:
        raise ValueError(f"{name} is a scalar; expected an axis of token ids.")
    return as_ids(name, ids, checked_classes)


def as_ids(name: str, ids: Array, checked_classes: Any) -> Array:
    """Those on the host come back as int32, with -1 for padding."""
    if ids.dtype.kind not in "iu" and 0 not in ids.shape:
        raise TypeError(f"{name} has dtype {ids.dtype}; expected integer token ids.")
    if type(ids) is Buffer and 0 in ids.shape:
        return np.zeros(ids.shape, np.int32)
    if type(ids) is not np.ndarray:
        return ids
    if type(checked_classes) is int:
        refuse_strays(name, ids, checked_classes)
    narrow = np.where(ids < 1 << 31, ids.astype(np.int32), np.int32(2**31 - 1))
    return np.where(ids >= 0, narrow, np.int32(-1))


def _least_width(x: Array, usual: int) -> int:
    """Very many rows of few classes get no least width, which would dwarf their logits."""
    *batch, classes = (size if type(size) is int else 1 for size in x.shape)
    return usual if classes >= usual or math.prod(batch) <= _FEW_ROWS else 1


def _joined(parts: Sequence[np.ndarray], least: int, fill: int, dtype: Any) -> np.ndarray:
    """Side by side, and padded to a bucket."""
    width = bucket(sum(part.shape[-1] for part in parts), OCTAVES, least)
    joined = np.full((*np.broadcast_shapes(*(p.shape[:-1] for p in parts)), width), fill, dtype)
    start = 0
    for part in parts:
        joined[..., start : start + part.shape[-1]] = part
        start += part.shape[-1]
    return joined


def _read_history(args: Any, x: Array) -> tuple[Array, Array, Array]:
    batch, classes = x.shape[:-1], x.shape[-1] if args.check else None
    prompt = None if args.prompt is None else read_ids("prompt", args.prompt, batch)
    generated = args.generated
    if generated is not None:
        generated = read_ids("generated", generated, batch, classes)
    parts = [ids for ids in (prompt, generated) if ids is not None]
    if not parts or any(type(ids) is not np.ndarray for ids in parts):
        return prompt, generated, None
    # As one array they have one bucket, and not one each.
    length = np.array(0 if prompt is None else prompt.shape[-1], np.int32)
    return None, _joined(parts, _least_width(x, _SHORTEST_HISTORY), -1, np.int32), length


def as_lists(ids: Any) -> Any:
    """Servers keep stop tokens in sets, which a graph cannot hold."""
    if isinstance(ids, set | frozenset):
        return sorted(ids)
    return list(map(as_lists, ids)) if isinstance(ids, list | tuple) else ids


def read_stop_tokens(value: Any, batch: Sequence[Any], checked_classes: Any = None) -> Array:
    """One id, or ids that all rows share, or ids for each row."""
    if not list_rank(value):
        value = reshaped(_checks.as_array("stop_tokens", value), (1,))
    elif isinstance(value, list | tuple) and _first_given(value) is None:
        value = []  # No row has any.
    return read_ids("stop_tokens", value, batch if list_rank(value) > 1 else (), checked_classes)


def _read_stop_tokens(args: Any, x: Array) -> Array:
    ids = read_stop_tokens(args.stop_tokens, x.shape[:-1], x.shape[-1] if args.check else None)
    if type(ids) is not np.ndarray:
        return ids
    return _joined([ids], _least_width(x, _FEWEST_IDS), -1, np.int32)


def history_bucket(ids: Array, x: Array) -> int:
    return bucket(ids.shape[-1], OCTAVES, _least_width(x, _SHORTEST_HISTORY))


def _read_bias(value: Any, x: Array) -> Array:
    if _holds_none(value):
        value = _with_rows(value, np.zeros(x.shape[-1], np.float32))
    bias = checks.per_row("bias", _checks.as_array("bias", value), x.shape[:-1], 1)
    if not (is_float(bias.dtype) or bias.dtype.kind in "iu"):
        raise TypeError(f"bias has dtype {bias.dtype}; expected real numbers. Use -inf to forbid.")
    if bias.shape[-1:] not in ((), (1,)) and _checks.differ(bias.shape[-1:], x.shape[-1:]):
        raise ValueError(
            f"bias has shape {bias.shape}; expected one that broadcasts to the logits' {x.shape}. "
            "For a few tokens, pass a dict."
        )
    return bias


def _refuse_stray_biases(ids: Any, classes: int, index: tuple[int, ...] = ()) -> None:
    for i, item in enumerate(ids):
        if isinstance(item, list | tuple):
            _refuse_stray_biases(item, classes, (*index, i))
        elif not 0 <= item < classes:
            raise ValueError(
                f"{_checks.entry('bias', index)} has the token id {item}; expected one from 0 to "
                f"{classes - 1}. Check that the tokenizer is this model's."
            )


def _read_sparse_bias(args: Any, x: Array) -> tuple[Array, Array]:
    if args.check and type(x.shape[-1]) is int:
        _refuse_stray_biases(args.bias_ids, x.shape[-1])
    depth = _checks.rank_of(args.bias_ids) - 1
    ids, values = (
        _stacked("bias", args.bias_ids, depth, -1),
        _stacked("bias", args.bias_values, depth, 0),
    )
    if type(values) is not np.ndarray or values.shape != ids.shape or values.dtype.kind == "c":
        raise TypeError("A dict in bias holds a value that is no plain number. Pass an array.")
    checks.per_row("bias, as a list of dicts,", Spec(ids.shape[:-1], ids.dtype), x.shape[:-1])
    ids = np.where((ids >= 0) & (ids < 1 << 30), ids, -1)
    dtype, least = _checks.at_least_float32(x.dtype), _least_width(x, _FEWEST_IDS)
    return _joined([ids], least, -1, np.int32), _joined([values], least, 0, dtype)


def _holds_none(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], int | float):
        return value is None
    return any(map(_holds_none, value))


def _with_rows(value: Any, row: np.ndarray) -> Any:
    """Lists in which each None has become `row`, as many times as its neighbours have rows."""
    if value is None or not _holds_none(value):
        return row if value is None else value
    like = _first_given(value)
    nothing = [None] * len(like) if list_rank(like) > 1 else None
    return [_with_rows(nothing if item is None else item, row) for item in value]


def read_bitmask(value: Any, x: Array) -> Array:
    if _holds_none(value):
        value = _with_rows(value, np.full(-(-x.shape[-1] // 32), -1, np.int32))
    mask = _stacked("bitmask", value, list_rank(value) - 1, 0)
    if isinstance(value, list | tuple) and type(mask) is np.ndarray and mask.dtype.kind == "i":
        mask = mask.astype(np.int32) if ((mask >= -(1 << 31)) & (mask < 1 << 32)).all() else mask
    if mask.dtype != np.int32 or not mask.ndim:
        raise TypeError(
            f"bitmask is {mask.dtype} of shape {mask.shape}; expected int32 words of 32 classes "
            "each, as xgrammar makes them. Pass a mask of booleans as a bias of 0 and -inf."
        )
    return checks.per_row("bitmask", mask, x.shape[:-1], 1)


def read_adjustments(args: Any, x: Array, positions: Array = None) -> Adjustments:
    """For `verify_draft`, `x` is one of the `positions`. A mask or a dense bias may cover all."""
    ids, values = (None, None) if args.bias_ids is None else _read_sparse_bias(args, x)
    repetition, frequency, presence, ngram_size, min_tokens = (
        checks.read_option(name, getattr(args, name), x, args.check) for name in PENALTIES + BANS
    )
    whole = x if positions is None else positions
    biased = whole if _checks.rank_of(args.bias) == whole.ndim else x
    adjustments = Adjustments(
        None if args.bias is None else _read_bias(args.bias, biased),
        repetition,
        frequency,
        presence,
        None if args.bitmask is None else read_bitmask(args.bitmask, whole),
        ids,
        values,
        ngram_size,
        min_tokens,
        None if args.stop_tokens is None else _read_stop_tokens(args, x),
        *_read_history(args, x),
    )
    if args.check and 0 not in x.shape[:-1]:
        _refuse_idle(adjustments, lambda value: value if type(value) is np.ndarray else None)
    return adjustments


def _refuse_idle(adjustments: Adjustments, read: Callable[[Array], Any]) -> None:
    def is_on(name: str) -> bool:
        value = read(getattr(adjustments, name))
        return value is not None and (value != checks.OFF[name]).any()

    for name in () if adjustments.histories else (*PENALTIES, "no_repeat_ngram_size"):
        if is_on(name):
            raise ValueError(
                f"{name} is given with no history, so it would do nothing; expected prompt or "
                "generated. Pass the tokens so far, even if there are none yet."
            )
    if adjustments.stop_tokens is None and is_on("min_tokens"):
        raise ValueError(
            "min_tokens is given with no stop_tokens, so it would do nothing. Pass the ids that "
            "end a text, such as the tokenizer's eos_token_id."
        )


def refuse_misuse(adjustments: Adjustments, classes: int) -> None:
    """For what lies on a device, once the kernel has found a bad value there."""
    checks.refuse_bad_options(adjustments)
    _refuse_idle(adjustments, fetch)
    if adjustments.generated is not None and adjustments.prompt_length is None:
        refuse_strays("generated", fetch(adjustments.generated), classes)
    if adjustments.stop_tokens is not None:
        refuse_strays("stop_tokens", fetch(adjustments.stop_tokens), classes)


def has_unchecked(adjustments: Adjustments) -> bool:
    names = (*PENALTIES, *BANS, "stop_tokens", "generated")
    values = (getattr(adjustments, name) for name in names)
    return any(value is not None and type(value) is not np.ndarray for value in values)
