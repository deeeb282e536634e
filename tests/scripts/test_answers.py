import json
from pathlib import Path

import pytest
from benchmarks import answers, report
from harness import ROOT
from rich.console import Console


def row(framework, name, median, first_call=None, role=None):
    return {
        "framework": framework,
        "name": name,
        "role": role or ("xops" if name == "xops" else "peer"),
        "median": median,
        "spread": 0.01,
        "first_call": first_call or median,
        "compiles": int(first_call is not None),
    }


def case(title, *rows, nbytes=0, series=None, calls=1):
    return {"title": title, "rows": rows, "nbytes": nbytes, "series": series, "calls": calls}


def test_the_fastest_way_ignores_floors_and_rows_that_were_not_timed():
    found = case(
        "op",
        *(row("torch", "xops", 1), row("torch", "loop", 40), row("torch", "gather", 2.5)),
        *(row("torch", "fill", 0.1, role="floor"), row("torch", "wrong", None)),
        *(row("numpy", "xops", 3), row("numpy", "take", 2), row("jax", "xops", 1)),
    )
    assert answers.lines([found])[1:] == ["  op: xops in torch 2.5×; take in numpy 1.5×"]


def test_xops_wins_from_the_size_after_its_last_loss():
    peers = {"torch": (2, 0.5, 2, 2), "jax": (2, 2, 2, 2), "numpy": (2, 2, 2, 0.5)}
    sizes = [
        case(
            "op",
            *(r for n, t in peers.items() for r in (row(n, "xops", 1), row(n, "peer", t[i]))),
            nbytes=nbytes,
            series="op",
        )
        for i, nbytes in enumerate([102_400, 1_456_640, 18_300_000, 123_000_000])
    ]
    assert answers.lines(sizes[::-1])[-1] == (
        "  op, tried at 0.1 MB, 1.5 MB, 18 MB, 120 MB: "
        "from 18 MB in torch; at every size in jax; not at the largest in numpy"
    )


def test_every_framework_owes_the_shared_compile_less_its_rivals_own():
    found = case(
        "op",
        *(row("torch", "xops", 1, first_call=101), row("torch", "gather", 4)),
        *(row("jax", "xops", 1), row("jax", "jit", 2, first_call=62)),
        *(row("numpy", "xops", 1), row("numpy", "take", 0.5)),
        calls=3,
    )
    assert answers.lines([found])[-1] == "  op: torch 100, jax 120"


def test_a_candidate_is_compared_with_xops_even_where_a_peer_is_faster():
    rows = (
        row("torch", "xops", 2),
        row("torch", "gather", 1),
        row("torch", "mine", 24, role="candidate"),
    )
    assert answers.lines([case("op", *rows)])[-1] == "  op: mine is 12× slower in torch"


@pytest.fixture
def recorded():
    """One case on 2 cores: by itself, and beside three busy loops."""
    return json.loads(Path(__file__).with_name("timings.json").read_text())


def named(result, name):
    return next(row for row in result["rows"] if row["name"] == name)


def has_no_verdict(result):
    return answers.lines([result]) == [answers.BUSY, f"  {result['title']}: torch"]


def test_an_idle_machine_gives_a_verdict(recorded):
    assert answers.lines([recorded["idle"]])[1:] == [
        "  expand (8, 50, 80): flat index + gather in torch 2.4×"
    ]


def test_a_busy_machine_gives_none_and_no_ratio(recorded):
    assert has_no_verdict(recorded["busy"])
    console = Console(record=True, width=200)
    report.print_case(console, recorded["busy"], "cpu")
    assert console.export_text().count(" ? ") == 4


def test_scattered_times_are_enough_to_withhold_it(recorded):
    assert has_no_verdict(recorded["busy"] | {"load": 0})


def test_so_is_load_that_slows_a_rival_alike_in_every_turn(recorded):
    assert has_no_verdict(recorded["idle"] | {"load": recorded["busy"]["load"]})


def test_so_is_xops_far_ahead_of_its_floor(recorded):
    named(recorded["idle"], "floor: fill")["median"] = 3 * named(recorded["idle"], "xops")["median"]
    assert has_no_verdict(recorded["idle"])


def test_a_lead_that_changes_sides_from_turn_to_turn_is_level(recorded):
    rival = named(recorded["idle"], "flat index + gather")
    rival.update(
        times=[time / rival["ratio"] for time in rival["times"]],
        median=rival["median"] / rival["ratio"],
    )
    assert "xops and flat index + gather are level in torch" in answers.lines([recorded["idle"]])[1]


def test_a_stored_run_with_no_turns_is_judged_by_its_spreads():
    stored = json.loads((ROOT / "tests/released/bench.json").read_text())["cases"][0]
    stored |= {
        "series": None,
        "calls": 1,
        "rows": [r for r in stored["rows"] if r["framework"] == "torch"],
    }
    assert "in torch" in answers.lines([stored])[1]
    named(stored, "xops")["spread"] = 3.43
    assert has_no_verdict(stored)
