"""`expand` and `alignment`: a table of each frame's token, and one pass over the result."""

from typing import Any

import numpy as np

from interop._extend import Size, StandardOps, Tensor
from xops import _checks
from xops._checks import INT64
from xops._durations import checks
from xops._durations.standard import common
from xops._standard import (
    at_most,
    is_constant,
    moveaxis,
    product,
    tensor,
)


def _frame_labels(xp: StandardOps, counts: Tensor, length: Size, labels: Tensor) -> Tensor:
    """`(*batch, length)`: the label of each frame's token, or 0 for padding.

    TensorRT has no scatter that adds, so tokens of no frames, which share their end with another,
    are left out: a frame's rank among the others is the number of them that have ended.
    """
    (*batch, tokens), axis = xp.shape(counts), counts.ndim - 1
    rows, row = product(xp, batch), common.row_numbers(xp, batch)

    def scatter(width: Size, kept: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        """Rows of `width + 1`, end to end. What is not kept writes 0 to the last column."""
        columns = xp.where(kept, columns, xp.constant(width)) + xp.multiply(row, width + 1)
        index, values = (xp.reshape(x, [xp.multiply(rows, tokens)]) for x in (columns, values))
        return xp.scatter(xp.multiply(rows, width + 1), index, values)

    ends, has_frames = xp.cumsum(counts, axis), counts > 0
    inside = has_frames & (ends < length)
    marks = xp.reshape(scatter(length, inside, ends, xp.cast(inside, INT64)), [*batch, length + 1])
    ranks = xp.slice(xp.cumsum(marks, axis), axis, 0, -1, 1)
    ones = xp.cast(has_frames, INT64)
    by_rank = scatter(tokens, has_frames, xp.cumsum(ones, axis) - 1, labels * ones)
    return xp.take(by_rank, ranks + xp.multiply(row, tokens + 1), 0)


def _length(xp: StandardOps, args: Any, totals: Tensor) -> Size:
    if args.max_len is None and is_constant(args.durations):
        durations = _checks.as_array("durations", args.durations)
        return checks.graph_length(durations, None, args.check)
    return common.result_length(xp, totals, args.max_len)


def _for_every_token(xp: StandardOps, args: Any, count: Tensor) -> tuple[Any, Tensor]:
    x = tensor(xp, args.encodings)
    tokens = xp.shape(x)[checks.token_axis(x, args.axis)]
    if args.max_len is None and is_constant(args.durations):
        # As a multiple of a size, and not a sum of values, the length is one that XLA can know.
        each = checks.host_counts(np.asarray(args.durations), args.check).item()
        args = args._replace(max_len=common.as_argument(xp, xp.multiply(tokens, each)))
    return args, xp.broadcast(count, [tokens])


def expand(xp: StandardOps, args: Any) -> list[Tensor]:
    counts = common.whole_durations(xp, args.durations, args.check)
    if not counts.ndim:
        args, counts = _for_every_token(xp, args, counts)
    x, axis, counts = common.sequence_first(
        xp, "encodings", args.encodings, args.axis, counts, tokens=True
    )
    sizes, batch = xp.shape(counts), counts.ndim - 1
    totals = xp.sum(counts, batch)
    length = _length(xp, args, totals)

    # Row 0 holds the padding, and the tokens of all examples start at row 2. The older ONNX
    # exporter would read a lone constant as a size, and fail on an infinity.
    channels = xp.shape(x)[batch + 1 :]
    fill = common.element(xp, "pad_value", args.pad_value, args.encodings)
    rows = [xp.broadcast(fill, [2, *channels]), xp.reshape(x, [product(xp, sizes), *channels])]
    labels = xp.reshape(xp.arange(product(xp, sizes)) + 2, sizes)
    frames = xp.take(xp.concat(rows, 0), _frame_labels(xp, counts, length, labels), 0)
    frames = moveaxis(xp, frames, batch, axis)
    return [frames, at_most(xp, totals, xp.constant(length))] if args.return_lengths else [frames]


def alignment(xp: StandardOps, args: Any) -> list[Tensor]:
    counts = common.whole_durations(xp, args.durations, args.check)
    batch, labels = counts.ndim - 1, xp.arange(xp.shape(counts)[-1]) + 1
    frames = _frame_labels(xp, counts, _length(xp, args, xp.sum(counts, batch)), labels)
    return [xp.unsqueeze(frames, batch + 1) == labels]
