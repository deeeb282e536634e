"""Plans a kernel that works on `Segments`: in buckets for an eager call, or else at exact sizes."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from interop._extend import Array, Call, Kernel, Route, Shape, Tuning
from xops import _buckets
from xops._buckets import FINE, LARGE, MOST_ROWS, OCTAVES, Padded, Rows, Table
from xops._durations import segments
from xops._durations.checks import Durations, batch_sharding
from xops._durations.segment_sum import Summation, summation
from xops._durations.segments import Capacity, Sizes
from xops._kernels import over_batch

Uses = Literal["frame_tokens", "counts", "sums"]
"""How much of `Segments` a kernel needs, each more than the one before. The rest is not made."""

# On the CPU, XLA's library of reductions (YNNPACK) would store every term before it adds them.
_TUNING = Tuning(library=False)


class Batch:
    """The sizes of a call. `frames` is the shape of its data with the frames on `axis`.

    The data is seen as `(B, C, L, width)`, where `C` is 1 for `(B, L, C)`, and the channels for
    `(B, C, L)`. A kernel is called as `kernel(segments, summation, *arrays, *static)`.
    """

    def __init__(self, frames: Shape, durations: Durations, axis: int, route: Route) -> None:
        self._durations, self._axis, self._route = durations, axis, route
        self._rank, self._length = len(frames), frames[axis]
        self.is_bucketed = False
        if route is not Route.TRACE:
            *batch, tokens = durations.values.shape
            self._examples, self._channels = math.prod(batch), math.prod(frames[len(batch) : axis])
            self._tokens, self._frames = self._examples * tokens, self._examples * self._length
            self._elements = self._channels * math.prod(frames[axis + 1 :])
            most = self._channels * max(self._tokens, self._frames)
            self.is_bucketed = self._tokens * self._frames * self._elements > 0 and most < MOST_ROWS

    def tokens(self, x: Array) -> Table:
        return Table(x, self._tokens, self._channels)

    def frames(self, x: Array) -> Table:
        return Table(x, self._frames, self._channels)

    def exact_call(
        self, kernel: Kernel, data: Array, scalar: Array, static: tuple[Hashable, ...]
    ) -> Call:
        """The kernel gets one example at a time, which keeps the sharding of a batch."""
        return Call(
            _EachExample(kernel, self._axis, self._length, in_order=False),
            (data, scalar, self._durations.values),
            static,
            deterministic=_EachExample(kernel, self._axis, self._length, in_order=True),
            output_sharding=batch_sharding(self._rank, self._axis),
        )

    def bucketed_call(
        self,
        kernel: Kernel,
        arrays: tuple[Array | Table, ...],
        static: tuple[Hashable, ...],
        results: Sequence[tuple[Shape, np.dtype]],
        result_rows: Literal["frames", "tokens", "other"],
        uses: Uses,
    ) -> Call:
        """`result_rows` says what the rows of the first result are."""
        capacity, (durations, counts) = self._capacity(result_rows, results[0][1]), self._durations
        tokens, length = durations.shape[-1], self._length
        tables: tuple[Array, ...]
        if self._route is Route.HOST and counts is not None:
            counts = counts.reshape(-1, tokens)
            with_edges = uses != "frame_tokens"
            tables = (None, *segments.tables_on_host(counts, length, capacity, with_edges))
        else:
            tables = (Padded(durations, (self._tokens,), (capacity.tokens,), (0,)), None, None)
        mean_duration, longest, in_order = capacity.frames // capacity.tokens, 0, None
        if uses == "sums":
            longest = length if counts is None else min(int(counts.max()), length)
            in_order = _InBuckets(
                kernel, capacity, self._channels, summation(mean_duration, longest, True)
            )
        default = _InBuckets(
            kernel, capacity, self._channels, summation(mean_duration, longest, False)
        )
        arrays = (self._examples, tokens, length, *tables, *arrays)
        return _buckets.pack(Call(default, arrays, static, results, None, in_order, None, _TUNING))

    def _capacity(self, result_rows: str, dtype: np.dtype) -> Capacity:
        tokens, frames = map(_buckets.table_bucket, (self._tokens, self._frames))
        row_bytes = self._elements * dtype.itemsize
        if result_rows == "frames":
            frames = _buckets.result_bucket(self._frames, row_bytes, FINE, 64)
        elif result_rows == "tokens":
            steps = FINE if self._frames * row_bytes >= LARGE else OCTAVES
            tokens = _buckets.result_bucket(self._tokens, row_bytes, steps, 16)
        # `for_each_channel` adds C entries for each example, so the least bucket falls with C.
        least = max(min(4096 // self._channels, 1024), 1)
        return Capacity(_buckets.bucket(self._examples, OCTAVES, least), tokens, frames)


@dataclasses.dataclass(unsafe_hash=True)
class _InBuckets:
    kernel: Kernel
    capacity: Capacity
    channels: int
    summation: Summation

    def __call__(self, *arguments: Any) -> tuple[jax.Array, ...]:
        """Takes B, T and L, the durations or else the host's tables, and the kernel's own."""
        sizes, (durations, edges, frame_tokens, *rest) = Sizes(*arguments[:3]), arguments[3:]
        if durations is not None:
            found = segments.from_durations(durations, sizes, self.capacity)
        else:
            edges = jnp.zeros((2, self.capacity.tokens), jnp.int32) if edges is None else edges
            found = segments.from_tables(edges, frame_tokens, sizes, self.capacity)
        if self.channels > 1:
            found = segments.for_each_channel(found, self.channels)
        return self.kernel(found, self.summation, *rest)


@dataclasses.dataclass(unsafe_hash=True)
class _EachExample:
    kernel: Kernel
    axis: int
    length: int
    in_order: bool

    def __call__(
        self, data: jax.Array | None, scalar: jax.Array | None, durations: jax.Array, *static: Any
    ) -> tuple[jax.Array, ...]:
        batch, capacity = durations.ndim - 1, Capacity(1, durations.shape[-1], self.length)
        sizes = Sizes(*(jnp.asarray(size, jnp.int32) for size in capacity))
        # A graph may leave either size open.
        longest = self.length if type(self.length) is int else None
        is_known = longest is not None and type(capacity.tokens) is int
        mean_duration = self.length // max(capacity.tokens, 1) if is_known else None
        how = summation(mean_duration, longest, self.in_order)

        def example(x: jax.Array | None, durations: jax.Array) -> tuple[jax.Array, ...]:
            found = segments.from_durations(durations, sizes, capacity)
            rows = None if x is None else Rows(jnp.moveaxis(x, self.axis - batch, 0))
            result, *lengths = self.kernel(found, how, rows, scalar, *static)
            return jnp.moveaxis(result, 0, self.axis - batch), *(n[0] for n in lengths)

        return over_batch(example, batch)(data, durations)
