"""Compiles the public ops for an H100, with no GPU, and exits with 1 if one is over its budget.

It counts, and times nothing. `python scripts/run.py gpu_compile` installs what it needs.
"""

import dataclasses
import functools
import operator
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

os.environ.update(JAX_PLATFORMS="cpu", XOPS_PATH="device")

import harness  # noqa: F401  Puts the checkout on the path.
import jax
import numpy as np
from absl import flags
from harness import cli, h100
from rich import box
from rich.console import Console
from rich.table import Table

import xops
from interop._adapters import jax as jax_adapter
from interop._adapters import numpy as numpy_adapter
from interop._compile import Options, compiled
from interop._derivatives import VJP, vjp_arguments
from interop._extend import aligned_empty, apply
from interop._launch.program import DeviceProgram
from xops._durations.expand import EXPAND, ExpandArgs
from xops._sampling.logprobs import SCORE, ScoreArgs

ONLY = flags.DEFINE_string("only", "", "Compile only the cases with this text in their names.")
JSON = flags.DEFINE_string("json", None, "A file to write the table to.")


class Case(NamedTuple):
    name: str
    fn: Callable[..., Any]
    inputs: tuple[np.ndarray, ...]
    launches: int
    waits: int
    megabytes: float
    deterministic: bool = False
    """Whether to compile in deterministic mode, in which no float may be added with atomics."""
    reads: int | None = None
    needs_xla: bool = False
    """Whether an eager case has a branch or a library's call, which the launcher does not take."""


def _filled(value: float, *shape: int, dtype: str = "float32") -> np.ndarray:
    array = aligned_empty(shape, np.dtype(dtype))
    array[...] = value
    return array


def _gradient(frames: Any, x: Any, durations: Any, axis: int = 1) -> Any:
    """What a framework's backward pass runs."""
    length = frames.shape[axis]
    if isinstance(frames, jax.Array):
        return jax.vjp(lambda x: xops.expand(x, durations, max_len=length), x)[1](frames)
    args = ExpandArgs(x, durations, None, axis, 0, False, True)
    return apply(VJP, vjp_arguments(EXPAND, args, [0], [frames]))


def _cases() -> Iterator[Case]:
    x, d = _filled(0, 32, 128, 384), _filled(12, 32, 128, dtype="int32")
    frames = _filled(0, 32, 1536, 384)

    def expand(x: Any, d: Any) -> Any:
        return xops.expand(x, d, max_len=1536, check=False)

    def gaussian(x: Any, d: Any) -> Any:
        return xops.gaussian_expand(x, d, max_len=1536)

    def search(scores: Any, tokens: Any, frames: Any) -> Any:
        return xops.monotonic_durations(
            scores, token_lengths=tokens, frame_lengths=frames, check=False
        )

    rows = (_filled(150, 32, dtype="int32"), _filled(790, 32, dtype="int32"))
    scored = (_filled(0, 32, 800, 160), *rows)
    yield Case("eager: search", search, scored, 450, 0, 30, True)
    yield Case("jit: expand", expand, (x, d), 7, 0, 2)
    yield Case("jit: its gradient", _gradient, (frames, x, d), 9, 0, 2)

    # Sizes that fill no bucket.
    x, d = _filled(0, 31, 125, 384), _filled(12, 31, 125, dtype="int64")
    frames = _filled(0, 31, 1500, 384)
    across, frames_across = _filled(0, 31, 384, 125), _filled(0, 31, 384, 1500)
    yield Case("eager: expand", xops.expand, (x, d), 9, 0, 2)
    yield Case("eager: expand, unchecked", expand, (x, d), 9, 0, 2)
    yield Case("eager: its gradient", _gradient, (frames, x, d), 11, 0, 2)
    yield Case("eager: its gradient, deterministic", _gradient, (frames, x, d), 15, 0, 24, True)
    yield Case(
        "eager: expand (B, C, T)", lambda x, d: xops.expand(x, d, axis=2), (across, d), 9, 0, 2
    )
    yield Case(
        "eager: gradient (B, C, T)",
        functools.partial(_gradient, axis=2),
        (frames_across, across, d),
        14,
        0,
        20,
    )
    yield Case("eager: pool", xops.pool_by_duration, (frames, d), 6, 0, 2)
    yield Case("eager: pool, deterministic", xops.pool_by_duration, (frames, d), 6, 0, 24, True)
    yield Case("eager: alignment", xops.alignment, (d,), 9, 0, 2, True)
    yield Case("eager: scale", lambda d: xops.scale_durations(d, 1.3), (d,), 3, 0, 2)
    yield Case("eager: scale, total", lambda d: xops.scale_durations(d, total=999), (d,), 80, 0, 2)
    yield Case("eager: gaussian", gaussian, (x, d), 11, 0, 120, needs_xla=True)
    yield Case("eager: select", lambda x: xops.select(x, 1, 7), (x,), 1, 0, 2)
    sliced = ([0, 1], [1, None], [None, None], [2, -3])
    yield Case("eager: slice", lambda x: xops.strided_slice(x, *sliced), (x,), 1, 0, 2)
    yield Case(
        "eager: slice, transposed", lambda x: xops.strided_slice(x.T, *sliced), (x,), 2, 0, 2
    )
    yield Case(
        "eager: as_strided, transposed",
        lambda x: xops.as_strided(x.T, (999, 8), (4, 1)),
        (x,),
        1,
        0,
        2,
    )


def _sampling_cases() -> Iterator[Case]:
    # Falling logits have no ties, so the stand-in run on the CPU is short.
    logits = _filled(0, 128, 131072)
    logits[...] = -np.arange(131072) / 16
    history, drafts = _filled(7, 128, 512, dtype="int32"), _filled(7, 16, 7, dtype="int32")

    def draw(**options: Any) -> Callable[[Any], Any]:
        return lambda logits: xops.categorical(logits=logits, seed=1, **options)

    def step(logits: Any, history: Any) -> Any:
        options = {"generated": history, "repetition_penalty": 1.2, "top_logprobs": 5}
        return xops.next_token(logits, **options, seed=1, top_k=50, top_p=0.9)

    def adjust(logits: Any, history: Any) -> Any:
        return xops.adjust_logits(logits, generated=history, repetition_penalty=1.2)

    def verify(logits: Any, drafts: Any) -> Any:
        return xops.verify_draft(logits, drafts, seed=1)

    def ban(logits: Any, history: Any) -> Any:
        return xops.adjust_logits(logits, generated=history, no_repeat_ngram_size=3, check=False)

    def pull_back(logits: Any, tokens: Any) -> Any:
        args = ScoreArgs(logits, tokens, 1.0, None, None, None, False, True)
        return apply(VJP, vjp_arguments(SCORE, args, [0], [_filled(1, len(tokens))]))

    scored = (_filled(0, 500, 50257, dtype="bfloat16"), _filled(7, 500, dtype="int64"))
    yield Case("eager: logprobs", xops.logprobs, scored, 12, 0, 4, True)
    yield Case("eager: logprobs, backward", pull_back, scored, 12, 0, 4, True)
    yield Case("eager: bans", ban, (logits, history), 30, 0, 4, True)
    both = draw(top_k=50, top_p=0.9)
    yield Case("jit: categorical", draw(), (logits,), 10, 0, 4, reads=3)
    # 67 MB are the adjusted logits.
    yield Case("jit: next_token", step, (logits, history), 42, 0, 70, True, reads=15)
    yield Case("eager: categorical", draw(), (logits,), 12, 0, 4, reads=4)
    yield Case("eager: categorical, padded", draw(), (logits[:100],), 14, 0, 4, reads=4)
    yield Case("eager: adjust_logits", adjust, (logits, history), 28, 0, 2, True, reads=3)
    yield Case("eager: verify_draft", verify, (logits.reshape(16, 8, -1), drafts), 26, 0, 80)
    yield Case("eager: top-k and top-p", both, (logits,), 26, 0, 8, True, reads=6)
    yield Case("eager: top-p", draw(top_p=0.9), (logits,), 28, 0, 8, True, reads=14)
    unchecked = draw(top_p=0.9, check=False)
    yield Case("eager: top-p, unchecked", unchecked, (logits,), 220, 0, 20, True)
    yield Case("eager: next_token", step, (logits, history), 70, 0, 8, True)
    top_k = functools.partial(xops.filter_logits, top_k=50)
    yield Case("eager: filter_logits", top_k, (logits,), 18, 0, 8)


def _count(case: Case, device: Any) -> h100.Counts:
    """For the case's programs: as a caller's jit holds them, or as the launcher gets them."""
    if case.name.startswith("jit"):
        sharding = jax.sharding.make_single_device_sharding(device)
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in case.inputs]
        # Not by XLA_FLAGS, which XLA reads once and keeps for every later case.
        with mock.patch.object(jax_adapter, "is_deterministic", lambda: case.deterministic):
            lowered = jax.jit(lambda *inputs: case.fn(*inputs)).lower(*specs)
        return h100.count(functools.partial(compiled, lowered))
    with (
        mock.patch.object(numpy_adapter, "is_deterministic", lambda: case.deterministic),
        h100.programs_run() as programs,
    ):
        case.fn(*case.inputs)

    def build(program: DeviceProgram, options: Options) -> Any:
        return program.build(device, program.options | options)

    counts = [h100.count(functools.partial(build, program)) for program in programs]
    return functools.reduce(operator.add, counts)


def _excess(case: Case, counts: h100.Counts) -> list[str]:
    limits = {
        "launches": case.launches,
        "waits": case.waits,
        "temporary_megabytes": case.megabytes,
        "reads": case.reads or counts.reads,
        "atomics": 0 if case.deterministic else counts.atomics,
    }
    over = [name for name, limit in limits.items() if getattr(counts, name) > limit]
    falls_back = _runtime(case, counts) == "XLA" and not case.needs_xla
    return over + [f"falls back ({counts.refusal})"] * falls_back


def _runtime(case: Case, counts: h100.Counts) -> str:
    return "JAX" if case.name.startswith("jit") else "XLA" if counts.refusal else "launcher"


def main() -> int:
    cli.check_output("json", JSON.value)
    remedy = "Run `python scripts/run.py gpu_compile`, which installs it."
    if shutil.which("ptxas") is None:
        cli.fail(f"ptxas is not on PATH. {remedy}")
    try:
        device = h100.device()
    except (RuntimeError, NotImplementedError) as error:
        cli.fail(f"JAX's CUDA plugin is missing ({str(error)[:60]}). {remedy}")
    cases = [case for case in (*_cases(), *_sampling_cases()) if ONLY.value in case.name]
    if not cases:
        cli.fail(f"--only is {ONLY.value!r}; expected a part of a case's name, such as 'expand'.")
    title = f"Compiled for an H100 by JAX {jax.__version__}, as count / budget"
    columns = ("case", "run by", "launches", "waits", "temporary MB", "reads", "atomics", "")
    table, rows = Table(*columns, title=title, box=box.SIMPLE_HEAD), []
    for case in cases:
        counts = _count(case, device)
        over = _excess(case, counts)
        rows.append({"name": case.name, **dataclasses.asdict(counts), "over": over})
        table.add_row(
            case.name,
            _runtime(case, counts),
            f"{counts.launches} / {case.launches}",
            f"{counts.waits} / {case.waits}",
            f"{counts.temporary_megabytes:.1f} / {case.megabytes}",
            f"{counts.reads} / {case.reads}" if case.reads else "",
            str(counts.atomics),
            f"[red]over: {', '.join(over)}" if over else "[green]ok",
        )
    Console().print(table)
    if JSON.value:
        cli.write_json(JSON.value, {"jax": jax.__version__, "rows": rows})
    return int(any(row["over"] for row in rows))


if __name__ == "__main__":
    cli.run(main)
