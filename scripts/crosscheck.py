"""Checks your own function, or else xops and each framework's own ops, against the reference.

python scripts/crosscheck.py --op=expand --candidate=my_model.py:regulate
python scripts/crosscheck.py --op=expand --trials=20
"""

import dataclasses
import shlex
from collections.abc import Callable
from typing import Any

import harness  # noqa: F401  Puts the checkout on the path.
from absl import flags
from crosschecks import peers
from harness import candidates, cli, machine, native
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import xops
from xops.testing._candidate import Candidate
from xops.testing._crosscheck import CASES, Trial, explain, read_skip, run
from xops.testing._message import name_of, trials_to_repeat
from xops.testing._outcome import Outcome

OP = flags.DEFINE_string("op", "all", f"all, or one of: {', '.join(CASES)}.")
CANDIDATE = flags.DEFINE_string("candidate", None, candidates.HELP)
FRAMEWORKS = flags.DEFINE_list(
    "frameworks", list(native.NAMES), "The frameworks to check. A candidate's own by default."
)
DEVICE = flags.DEFINE_string("device", "auto", "auto, cpu or gpu.")
DTYPES = flags.DEFINE_list("dtypes", None, "By default float32 and the half precisions.")
COUNT = flags.DEFINE_integer("trials", 5, "Cases of each op; 100 for a candidate.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "The first trial's seed; the rest count up.", lower_bound=0)
SKIP = flags.DEFINE_list("skip", [], "Kinds of case to leave out, as a failure names them.")
JSON = flags.DEFINE_string("json", None, "A file to write the table to.")

# The error of a wrong shape or a wrong -inf. JSON has no infinity.
_INFINITY = 1e300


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
    """For each kind of case that fails, a command that reproduces it."""
    failure: str | None = None
    """The mismatches, shrunk, as `xops.testing.crosscheck` reports them."""

    def add(self, outcome: Outcome) -> None:
        for field, worst in (("error", max), ("gradient_error", max), ("p_value", min)):
            seen = [x for x in (getattr(self, field), getattr(outcome, field)) if x is not None]
            setattr(self, field, min(worst(seen), _INFINITY) if seen else None)


def command(op: str, name: str, device: str, trial: Trial, trials: int) -> str:
    setting = "XOPS_PATH=device " * (device == "cpu" and machine.path_on(device) == "device")
    given = f" --candidate={shlex.quote(CANDIDATE.value)}" if CANDIDATE.value else ""
    options = f"--frameworks={name} --device={device} --seed={trial.seed}"
    for flag, values in (("dtypes", DTYPES.value), ("skip", list(map(name_of, trial.avoided)))):
        options += f" --{flag}={shlex.quote(','.join(values))}" if values else ""
    return f"{setting}python scripts/crosscheck.py --op={op}{given} {options} --trials={trials}"


def check(op: str, name: str, through: str, fn: Any, device: str, dtypes: Any) -> Tally:
    tally, candidate = Tally(op, name, through), Candidate(op, fn, name, device)
    trials = 100 if CANDIDATE.value and not COUNT.present else COUNT.value
    is_peer = through == "native" and not CANDIDATE.value
    known, failures = peers.known_differences(op, name) if is_peer else {}, []
    tally.known_differences = list(known.values())
    for trial in run(candidate, dtypes, trials, SEED.value, [*SKIP.value, *known]):
        tally.cases += 1
        tally.add(trial.outcome)
        if trial.outcome.mismatch:
            again = trials_to_repeat(trial.outcome.mismatch, candidate)
            tally.mismatches.append(command(op, name, device, trial, again))
            failures.append(trial)
    tally.failure = str(explain(candidate, failures, dtypes)) if failures else None
    return tally


def show(console: Console, tallies: list[Tally]) -> None:
    columns = ("op", "framework", "through", "cases", "error", "gradient", "least p", "")
    title = "Largest errors against xops.reference"
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD, padding=0)
    for t in tallies:
        figures = (
            "" if x is None else "inf" if x == _INFINITY else f"{x:.2g}"
            for x in (t.error, t.gradient_error, t.p_value)
        )
        verdict = f"[red]{len(t.mismatches)} wrong" if t.mismatches else "[green]ok"
        table.add_row(t.op, t.framework, t.through, str(t.cases), *figures, verdict)
    console.print(table)
    for op, reason in dict.fromkeys((t.op, why) for t in tallies for why in t.known_differences):
        print(f"Known difference in {op}: {reason}.")
    for t in tallies:
        if t.failure:
            commands = (f"Mismatch through {t.through}: {line}" for line in t.mismatches)
            print(t.failure, "", *commands, "", sep="\n")


def contestants(op: str, name: str) -> dict[str, Callable[..., Any]]:
    found = {"xops": peers.own(xops, op), "native": peers.peer(op, name)}
    return {through: fn for through, fn in found.items() if fn}


def main() -> int:
    chosen = cli.choose("op", OP.value, ["all", *CASES])
    frameworks = cli.read_frameworks(FRAMEWORKS.value)
    dtypes = [cli.choose("dtypes", name, cli.FLOATS) for name in DTYPES.value or ()] or None
    cli.check_output("json", JSON.value)
    if CANDIDATE.value is not None and chosen == "all":
        cli.fail("--candidate stands in for one op; name it, as in --op=expand.")
    try:
        for op in CASES if chosen == "all" else [chosen]:
            read_skip(op, SKIP.value)
    except ValueError as error:
        cli.fail(f"--{error}")
    loaded = None if CANDIDATE.value is None else candidates.load(CANDIDATE.value, chosen)
    if dtypes and "float64" in dtypes:
        native.load("jax").config.update("jax_enable_x64", True)
    device, console = cli.read_device(DEVICE.value), Console()
    if loaded and not FRAMEWORKS.present:
        frameworks = [candidates.framework_of(loaded, device)]
    absent = {name: why for name in frameworks if (why := cli.absence(name, device))}
    present = [name for name in frameworks if name not in absent]
    if not present:
        cli.fail(
            f"no framework to check: {', '.join(f'{n} ({why})' for n, why in absent.items())}."
        )
    ran_on = machine.describe(device, present)
    console.print(machine.heading(ran_on), highlight=False)
    jobs = [
        (op, name, *contestant)
        for op in (CASES if chosen == "all" else [chosen])
        for name in present
        for contestant in ({loaded.name: loaded.fn} if loaded else contestants(op, name)).items()
    ]
    tallies = [check(*job, device, dtypes) for job in track(jobs, "checking", transient=True)]
    show(console, tallies)
    for name, why in absent.items():
        print(f"Not checked: {name} ({why}).")
    if JSON.value:
        rows = [dataclasses.asdict(tally) for tally in tallies]
        cli.write_json(JSON.value, {"machine": ran_on, "rows": rows, "not_checked": absent})
    return int(any(tally.mismatches for tally in tallies))


if __name__ == "__main__":
    cli.run(main)
