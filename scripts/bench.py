"""Races xops against each framework's own forms, from the caller's tensor to the caller's tensor.

python scripts/bench.py --op=expand
python scripts/bench.py --op=categorical --shape=8x50257 --frameworks=torch,jax --json=run.json
"""

import re

import harness  # noqa: F401  Puts the checkout on the path.
import numpy as np
from absl import flags
from benchmarks import history, report, suite
from benchmarks.cases import Settings
from harness import cli, machine, native
from rich.console import Console

_DTYPES = ("float32", "float16", "bfloat16", "float64")

OP = flags.DEFINE_string("op", "expand", f"all, or one of: {', '.join(suite.FAMILIES)}.")
DEVICE = flags.DEFINE_string("device", "auto", "auto, cpu or gpu.")
FRAMEWORKS = flags.DEFINE_list("frameworks", list(native.NAMES), "The frameworks that race.")
SHAPE = flags.DEFINE_string("shape", None, "In place of the op's own cases: 8x50x80 or 8,50,80.")
DTYPE = flags.DEFINE_string("dtype", None, f"{', '.join(_DTYPES)}. By default float32.")
SECONDS = flags.DEFINE_float("seconds", 0.25, "Time for each contestant.", lower_bound=0)
JSON = flags.DEFINE_string("json", None, "A file to write every figure to.")
PLOT = flags.DEFINE_string("plot", None, "A .png, .svg or .pdf file to plot the ratios to.")
AGAINST = flags.DEFINE_string("against", None, "A commit whose xops races too, as a further row.")


def read_shape(op: str) -> tuple[int, ...] | None:
    if SHAPE.value is None:
        return None
    if op == "all":
        cli.fail("--shape means something else to each op; give it with one --op.")
    sizes, axes = re.split("[xX,]", SHAPE.value.strip("()[] ")), suite.FAMILIES[op].axes
    if not all(size.strip().isdecimal() and int(size) for size in sizes):
        cli.fail(f"--shape is {SHAPE.value!r}; expected positive sizes, as in 8x50x80 or 8,50,80.")
    if axes and len(sizes) != len(axes.split("x")):
        cli.fail(f"--shape is {SHAPE.value!r}; expected {axes} for {op}.")
    return tuple(map(int, sizes))


def main() -> int:
    op = cli.choose("op", OP.value, ["all", *suite.FAMILIES])
    frameworks, shape = cli.read_frameworks(FRAMEWORKS.value), read_shape(op)
    dtype = None if DTYPE.value is None else np.dtype(cli.choose("dtype", DTYPE.value, _DTYPES))
    if AGAINST.value is not None:
        history.families(AGAINST.value)
    cli.check_output("json", JSON.value)
    cli.check_output("plot", PLOT.value)
    if PLOT.value and not PLOT.value.lower().endswith((".png", ".svg", ".pdf")):
        cli.fail(f"--plot is {PLOT.value!r}; expected a name that ends in .png, .svg or .pdf.")
    settings = Settings(cli.read_device(DEVICE.value), frameworks, shape, dtype)
    if dtype == np.float64:
        native.load("jax").config.update("jax_enable_x64", True)

    console, ran_on = Console(), machine.describe(settings.device, frameworks)
    report.print_machine(console, ran_on)
    ops = suite.FAMILIES if op == "all" else [op]
    results = suite.run([(name, settings) for name in ops], SECONDS.value, console, AGAINST.value)
    if JSON.value:
        cli.write_json(JSON.value, {"machine": ran_on, "cases": results})
    if PLOT.value:
        report.plot(results, ran_on, PLOT.value)
    return 0 if suite.xops_was_right(results) else 1


if __name__ == "__main__":
    cli.run(main)
