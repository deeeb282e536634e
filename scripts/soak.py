"""Runs xops long and hard on the CPU, and exits with 1 if anything is wrong or keeps growing.

It needs Linux, and about 8 GB of memory unless --short.

python scripts/soak.py
"""

import harness  # noqa: F401  Puts the checkout on the path.
from absl import flags
from harness import cli, machine, native
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from soaks import limits, shapes, traffic

SHORT = flags.DEFINE_bool("short", False, "1,000 calls and small jobs, whose times are not judged.")
THREADS = flags.DEFINE_integer("threads", 4, "Threads that call at once.", lower_bound=1)
FRAMEWORKS = flags.DEFINE_list("frameworks", list(native.NAMES), "The callers' frameworks.")
JSON = flags.DEFINE_string("json", None, "A file to write the findings to.")


def main() -> int:
    frameworks = list(filter(native.is_installed, cli.read_frameworks(FRAMEWORKS.value)))
    if not frameworks:
        cli.fail("none of --frameworks is installed.")
    cli.check_output("json", JSON.value)
    ran_on, short = machine.describe("cpu", frameworks), SHORT.value
    findings = [
        *limits.refusals(),
        *traffic.interruptions(50 if short else 1000),
        *limits.scaling(1 if short else 32, timed=not short),
        *shapes.awkward(5_000 if short else 2_000_000, frameworks, ["expand"] if short else ()),
        *traffic.mixed_calls(1_000 if short else 100_000, THREADS.value, frameworks),
    ]
    table = Table(
        "check", "measured", "", title=f"Soak of {', '.join(frameworks)}", box=box.SIMPLE_HEAD
    )
    for what, measured, passed in findings:
        table.add_row(what, escape(measured), "[green]ok" if passed else "[red]failed")
    Console().print(table)
    if JSON.value:
        cli.write_json(JSON.value, {"machine": ran_on, "findings": [f._asdict() for f in findings]})
    return int(not all(finding.passed for finding in findings))


if __name__ == "__main__":
    cli.run(main)
