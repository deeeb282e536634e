"""Checks xops and each framework's own ops against the reference, on random cases.

python scripts/crosscheck.py --op=expand --trials=20
"""

import dataclasses
import functools
import itertools

import harness  # noqa: F401  Puts the checkout on the path.
import numpy as np
from absl import flags
from crosschecks import compare, peers
from crosschecks.cases import TRIALS
from harness import cli, machine, native
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import xops

OP = flags.DEFINE_string("op", "all", f"all, or one of: {', '.join(TRIALS)}.")
FRAMEWORKS = flags.DEFINE_list("frameworks", list(native.NAMES), "The frameworks to check.")
DEVICE = flags.DEFINE_string("device", "auto", "auto, cpu or gpu.")
COUNT = flags.DEFINE_integer("trials", 5, "Random cases of each op.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "The first trial's seed; the rest count up.", lower_bound=0)
JSON = flags.DEFINE_string("json", None, "A file to write the table to.")


@dataclasses.dataclass
class Tally:
    op: str
    framework: str
    through: str
    cases: int = 0
    error: float | None = None
    gradient_error: float | None = None
    p_value: float | None = None
    known_differences: list[str] = dataclasses.field(default_factory=list)
    mismatches: list[str] = dataclasses.field(default_factory=list)
    """For each, a command that reproduces it."""

    def add(self, outcome: compare.Outcome) -> None:
        for field, worst in (("error", max), ("gradient_error", max), ("p_value", min)):
            seen = [x for x in (getattr(self, field), getattr(outcome, field)) if x is not None]
            # JSON has no infinity, which stands for a wrong shape or a wrong -inf.
            setattr(self, field, min(worst(seen), 1e300) if seen else None)


def check(op: str, name: str, through: str, device: str) -> Tally:
    tally, ours = Tally(op, name, through), through == "xops"
    call = compare.call_of(xops, op) if ours else functools.partial(peers.PEERS[op], name)
    for seed in range(SEED.value, SEED.value + COUNT.value):
        trial = TRIALS[op](np.random.default_rng(seed))
        known, failure = None if ours else peers.known_difference(op, name, trial), ""
        try:
            outcome = compare.compare(op, call, trial, name, device)
        except Exception as error:  # A crash is a mismatch too.
            outcome, failure = compare.Outcome(agrees=False), f"  # {error!r:.100}"
        if outcome is None:
            continue
        tally.cases += 1
        if known and not outcome.agrees:
            tally.known_differences.append(known)
            continue
        tally.add(outcome)
        if not outcome.agrees:
            options = f"--op={op} --frameworks={name} --device={device} --seed={seed} --trials=1"
            on_device_path = device == "cpu" and machine.path_on(device) == "device"
            setting = "XOPS_PATH=device " * on_device_path
            tally.mismatches.append(f"{setting}python scripts/crosscheck.py {options}{failure}")
    return tally


def show(console: Console, tallies: list[Tally]) -> None:
    columns = ("op", "framework", "through", "cases", "error", "gradient", "least p", "")
    table = Table(*columns, title="Largest errors against xops.reference", box=box.SIMPLE_HEAD)
    for t in tallies:
        figures = ("" if x is None else f"{x:.2g}" for x in (t.error, t.gradient_error, t.p_value))
        verdict = f"{len(t.known_differences)} known" if t.known_differences else "[green]ok"
        verdict = f"[red]{len(t.mismatches)} wrong" if t.mismatches else verdict
        table.add_row(t.op, t.framework, t.through, str(t.cases), *figures, verdict)
    console.print(table)
    for t in tallies:
        for reason in dict.fromkeys(t.known_differences):
            print(f"Known difference in {t.op}: {reason}.")
        for command in t.mismatches:
            print(f"Mismatch through {t.through}: {command}")


def main() -> int:
    chosen = cli.choose("op", OP.value, ["all", *TRIALS])
    frameworks = cli.read_frameworks(FRAMEWORKS.value)
    cli.check_output("json", JSON.value)
    device, console = cli.read_device(DEVICE.value), Console()
    absent = {name: why for name in frameworks if (why := cli.absence(name, device))}
    present = [name for name in frameworks if name not in absent]
    if not present:
        cli.fail("none of --frameworks is installed and can reach the device.")
    ran_on = machine.describe(device, present)
    console.print(machine.heading(ran_on), highlight=False)
    jobs = itertools.product(TRIALS if chosen == "all" else [chosen], present, ("xops", "native"))
    wanted = [job for job in jobs if job[2] == "xops" or job[0] in peers.PEERS]
    tallies = [check(*job, device) for job in track(wanted, "checking", transient=True)]
    tallies = [tally for tally in tallies if tally.cases]
    show(console, tallies)
    for name, why in absent.items():
        print(f"Not checked: {name} ({why}).")
    if JSON.value:
        rows = [dataclasses.asdict(tally) for tally in tallies]
        cli.write_json(JSON.value, {"machine": ran_on, "rows": rows, "not_checked": absent})
    return int(any(tally.mismatches for tally in tallies))


if __name__ == "__main__":
    cli.run(main)
