"""Races xops against each framework's own forms, from the caller's tensor to the caller's tensor.

python scripts/bench.py --op=expand
python scripts/bench.py --op=categorical --shape=8x50257 --frameworks=torch,jax --json=run.json
python scripts/bench.py --op=expand --candidate=my_model.py:regulate
"""

import functools
import re
import shlex

import harness  # noqa: F401  Puts the checkout on the path.
import numpy as np
from absl import flags
from benchmarks import answers, candidate, history, report, suite
from benchmarks.cases import Settings
from harness import candidates, cli, machine, native
from rich.console import Console

from xops import reference, testing

OP = flags.DEFINE_string("op", "expand", f"all, or one of: {', '.join(suite.FAMILIES)}.")
DEVICE = flags.DEFINE_string("device", "auto", "auto, cpu or gpu.")
FRAMEWORKS = flags.DEFINE_list("frameworks", list(native.NAMES), "The frameworks that race.")
SHAPE = flags.DEFINE_string("shape", None, "In place of the op's own cases: 8x50x80 or 8,50,80.")
DTYPE = flags.DEFINE_string("dtype", None, f"{', '.join(cli.FLOATS)}. By default float32.")
SECONDS = flags.DEFINE_float("seconds", 0.2, "Time for each contestant.", lower_bound=0)
JSON = flags.DEFINE_string("json", None, "A file to write every figure to.")
PLOT = flags.DEFINE_string("plot", None, "A .png, .svg or .pdf file to plot the ratios to.")
AGAINST = flags.DEFINE_string("against", None, "A commit whose xops races too, as a further row.")
CANDIDATE = flags.DEFINE_string("candidate", None, f"{candidates.HELP} It races as a further row.")
TARGETS = flags.DEFINE_bool("targets", False, "Also show the project's own speed targets.")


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


def read_candidate(family: str) -> candidates.Loaded | None:
    if CANDIDATE.value is None:
        return None
    op = family if family == "all" else suite.FAMILIES[family].op or family
    if op not in reference.__all__:
        cli.fail(f"--candidate stands in for one op, as in --op=expand; --op is {family}.")
    return candidates.load(CANDIDATE.value, op)


def fault_of(loaded: candidates.Loaded, framework: str, settings: Settings) -> str | None:
    """A short cross-check, since the benchmark's own inputs are tame."""
    device, dtype = settings.device, settings.dtype or "float32"
    try:
        testing.crosscheck(
            loaded.op, loaded.fn, framework=framework, device=device, dtypes=dtype, trials=24
        )
    except AssertionError as error:
        flag = shlex.quote(f"--candidate={CANDIDATE.value}")
        command = f"python scripts/crosscheck.py --op={loaded.op} {flag} --frameworks={framework}"
        return "\n  ".join([*str(error).splitlines()[:2], f"For the inputs: {command}"])
    return None


def main() -> int:
    op = cli.choose("op", OP.value, ["all", *suite.FAMILIES])
    frameworks, shape = cli.read_frameworks(FRAMEWORKS.value), read_shape(op)
    dtype = None if DTYPE.value is None else np.dtype(cli.choose("dtype", DTYPE.value, cli.FLOATS))
    if AGAINST.value is not None:
        history.families(AGAINST.value)
    cli.check_output("json", JSON.value)
    cli.check_output("plot", PLOT.value)
    if PLOT.value and not PLOT.value.lower().endswith((".png", ".svg", ".pdf")):
        cli.fail(f"--plot is {PLOT.value!r}; expected a name that ends in .png, .svg or .pdf.")
    if dtype == np.float64:
        native.load("jax").config.update("jax_enable_x64", True)
    loaded, device = read_candidate(op), cli.read_device(DEVICE.value)
    if loaded and not FRAMEWORKS.present:
        frameworks = [candidates.framework_of(loaded, device)]
    settings, faults = Settings(device, frameworks, shape, dtype), []
    joined: suite.Joiner = iter
    if loaded:
        fitting = [name for name in frameworks if candidates.takes(loaded, name, device)]
        # If it always raises, the cross-check shows what.
        takes = fitting or [name for name in frameworks if not cli.absence(name, device)][:1]
        faults = [fault for name in takes if (fault := fault_of(loaded, name, settings))]
        joined = functools.partial(candidate.with_candidate, loaded=loaded, takes=takes)

    console, ran_on = Console(), machine.describe(settings.device, frameworks)
    report.print_machine(console, ran_on)
    jobs = [(name, settings) for name in (suite.FAMILIES if op == "all" else [op])]
    results = suite.run(jobs, SECONDS.value, console, AGAINST.value, joined)
    if TARGETS.value:
        report.print_targets(console, results)
    print(*answers.lines(results), *faults, sep="\n")
    if JSON.value:
        cli.write_json(JSON.value, {"machine": ran_on, "cases": results})
    if PLOT.value:
        report.plot(results, ran_on, PLOT.value)
    return int(bool(faults) or not suite.all_were_right(results))


if __name__ == "__main__":
    cli.run(main)
