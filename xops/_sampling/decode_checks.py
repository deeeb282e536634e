"""Reads what a request brings: its history, its bias and its grammar's mask."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from interop._extend import Array, Buffer, fetch, is_float
from xops import _checks
from xops._buckets import OCTAVES, bucket
from xops._sampling import checks
from xops._sampling.penalties import Adjustments

_SHORTEST_HISTORY = 256
_FEWEST_BIASES = 64
_FEW_ROWS = 1024


def split_bias(bias: Any) -> tuple[Any, Any, Any]:
    """An array, or else the ids and the values of dicts as lists, which a graph can hold."""

    def has_dicts(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return len(value) > 0 and has_dicts(value[0])
        return value is None or isinstance(value, Mapping)

    def split(value: Any) -> tuple[list[Any], list[Any]]:
        if isinstance(value, list | tuple):
            pairs = [split(row) for row in value]
            return [ids for ids, _ in pairs], [values for _, values in pairs]
        if value is not None and not isinstance(value, Mapping):
            raise TypeError(f"bias holds a {type(value).__name__}; expected a dict or None a row.")
        entries = {_bias_id(token): amount for token, amount in (value or {}).items()}
        return list(entries), list(entries.values())

    return (None, *split(bias)) if bias is not None and has_dicts(bias) else (bias, None, None)


def _bias_id(token: Any) -> int:
    if isinstance(token, str) and token.strip().removeprefix("-").isdecimal():
        return int(token)
    return _checks.integer("A token id of bias", token)


def _stacked(name: str, value: Any, depth: int, fill: int) -> Array:
    """Lists of unequal length, `depth` levels down, as one padded array."""
    if not depth or not isinstance(value, list | tuple) or not value:
        return _checks.as_array(name, [] if value is None else value)
    rows = [_stacked(name, row, depth - 1, fill) for row in value]
    if any(type(row) is not np.ndarray or row.ndim != depth for row in rows):
        return _checks.as_array(name, value)
    if len({row.shape[:-1] for row in rows}) > 1:
        raise ValueError(f"{name} has unequal numbers of rows; only their lengths may differ.")
    # An empty list counts as floats.
    dtype = np.result_type(np.int8, *{row.dtype for row in rows if row.size})
    table = np.full((len(rows), *rows[0].shape[:-1], max(r.shape[-1] for r in rows)), fill, dtype)
    for slot, row in zip(table, rows, strict=True):
        slot[..., : row.shape[-1]] = row
    return table


def refuse_strays(name: str, ids: np.ndarray, classes: int) -> None:
    if ids.size and not -1 <= int(ids.min()) <= int(ids.max()) < classes:
        index = _checks.first_where((ids < -1) | (ids >= classes))
        raise ValueError(
            f"{_checks.place(name, index)} is {ids[index]}; expected a token id below {classes}, "
            "or -1 as padding. Check that the tokenizer is this model's."
        )


def read_ids(name: str, value: Any, batch: Sequence[Any], classes: Any, check: bool) -> Array:
    """Token ids `(*batch, n)`. On the host they are checked, and come back as int32."""
    ids = _stacked(name, value, len(batch), -1)
    if ids.dtype.kind not in "iu" and 0 not in ids.shape:
        raise TypeError(f"{name} has dtype {ids.dtype}; expected integer token ids.")
    if ids.ndim != len(batch) + 1:
        raise ValueError(
            f"{name} has shape {ids.shape}; expected the batch's axes {tuple(batch)} and then one "
            "of token ids."
        )
    checks.per_row(name, ids, batch, 1)
    if type(ids) is Buffer and 0 in ids.shape:
        return np.zeros(ids.shape, np.int32)
    if type(ids) is not np.ndarray:
        return ids
    if check and type(classes) is int:
        refuse_strays(name, ids, classes)
    return np.where((ids >= 0) & (ids < 1 << 31), ids.astype(np.int32), np.int32(-1))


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
    prompt, generated = (
        None if ids is None else read_ids(name, ids, x.shape[:-1], x.shape[-1], args.check)
        for name, ids in (("prompt", args.prompt), ("generated", args.generated))
    )
    parts = [ids for ids in (prompt, generated) if ids is not None]
    if not parts or any(type(ids) is not np.ndarray for ids in parts):
        return prompt, generated, None
    # As one array they have one bucket, and not one each.
    length = np.array(0 if prompt is None else prompt.shape[-1], np.int32)
    return None, _joined(parts, _least_width(x, _SHORTEST_HISTORY), -1, np.int32), length


def history_bucket(ids: Array, x: Array) -> int:
    return bucket(ids.shape[-1], OCTAVES, _least_width(x, _SHORTEST_HISTORY))


def _read_bias(value: Any, x: Array) -> Array:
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
                f"{_checks.place('bias', index)} has the token id {item}; expected one from 0 to "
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
    try:
        checks.per_row("bias", ids, x.shape[:-1], 1)
    except ValueError:
        raise ValueError(
            f"bias has dicts for {ids.shape[:-1]} rows; expected one dict, or one for each row: "
            f"{x.shape[:-1]}."
        ) from None
    ids = np.where((ids >= 0) & (ids < 1 << 30), ids, -1)
    dtype, least = _checks.at_least_float32(x.dtype), _least_width(x, _FEWEST_BIASES)
    return _joined([ids], least, -1, np.int32), _joined([values], least, 0, dtype)


def _read_bitmask(value: Any, x: Array) -> Array:
    mask = _checks.as_array("bitmask", value)
    if isinstance(value, list | tuple) and type(mask) is np.ndarray and mask.dtype.kind == "i":
        mask = mask.astype(np.int32) if ((mask >= -(1 << 31)) & (mask < 1 << 32)).all() else mask
    if mask.dtype != np.int32 or not mask.ndim:
        raise TypeError(
            f"bitmask is {mask.dtype} of shape {mask.shape}; expected int32 words of 32 classes "
            "each, as xgrammar makes them. Pass a mask of booleans as a bias of 0 and -inf."
        )
    classes, words = x.shape[-1], mask.shape[-1]
    if type(classes) is int and type(words) is int and words > -(-classes // 32):
        raise ValueError(
            f"bitmask has {words} words in each row; expected at most {-(-classes // 32)} for "
            f"{classes} classes. Allocate it for the size of the logits."
        )
    return checks.per_row("bitmask", mask, x.shape[:-1], 1)


def read_adjustments(args: Any, x: Array) -> Adjustments:
    ids, values = (None, None) if args.bias_ids is None else _read_sparse_bias(args, x)
    return Adjustments(
        None if args.bias is None else _read_bias(args.bias, x),
        checks.read_option("repetition_penalty", args.repetition_penalty, x, args.check),
        checks.read_option("frequency_penalty", args.frequency_penalty, x, args.check),
        checks.read_option("presence_penalty", args.presence_penalty, x, args.check),
        None if args.bitmask is None else _read_bitmask(args.bitmask, x),
        ids,
        values,
        *_read_history(args, x),
    )


def refuse_misuse(given: Adjustments, classes: int) -> None:
    """For what lies on a device, once the kernel has found a bad value there."""
    checks.refuse_bad_options(given)
    for name, ids in (("prompt", given.prompt), ("generated", given.generated)):
        if ids is not None:
            refuse_strays(name, fetch(ids), classes)


def has_unchecked(given: Adjustments) -> bool:
    return any(type(value) is not np.ndarray for value in (*given.penalties, *given.histories))
