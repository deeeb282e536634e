"""What a release drew and stored is what every later one draws and loads."""

import json

import numpy as np
import pytest
from benchmarks import report
from harness import native
from released_cases import DRAWS, DURATIONS, HERE, PROGRAMS, X, draws, outcome, stored
from rich.console import Console
from support import run_code, slow

import xops

# The commonest draws. The device path, which compiles sooner, takes all of them.
MAIN = ("few classes", "blocks", "long rows", "top-k with top-p", "top-p", "weights", "many draws")


@pytest.mark.optimised
@pytest.mark.parametrize("name", [name if name in MAIN else slow(name) for name in DRAWS])
def test_a_seed_gives_the_released_draws(name):
    assert draws(name) == stored("draws")[name]


@pytest.mark.parametrize("name", DRAWS)
def test_so_it_does_on_the_device_path(device_path, name):
    assert draws(name) == stored("draws")[name]


@pytest.mark.needs("torch")
@pytest.mark.host_only
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_released_torch_program_gives_its_results_and_gradients(path, name):
    import xops.torch  # noqa: F401

    program = native.load("torch").export.load(HERE / "programs" / f"{name}.pt2")
    for got, expected in zip(outcome(program.module()), stored("programs")[name], strict=True):
        np.testing.assert_allclose(got, expected, 1e-5, 1e-6)


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    "imports", ["torch, xops", slow("xops.torch, torch"), slow("xops, torch, xops.torch")]
)
def test_importing_is_enough_to_load_them(imports):
    run_code(f"""
        import {imports}
        import json, pathlib
        x, durations = torch.tensor({X.tolist()}), torch.tensor({DURATIONS.tolist()})
        paths = sorted(pathlib.Path({str(HERE)!r}).glob("programs/*.pt2"))
        programs = {{path.stem: torch.export.load(path) for path in paths}}
        assert len(programs) == {len(PROGRAMS)}
        assert programs["expand"].module()(x, durations)[0].tolist() == {stored("programs")["expand"][0]}
    """)


def test_every_op_has_a_released_program():
    assert set(PROGRAMS) == set(xops.reference.__all__) - {"logprobs"}  # It came later.


def test_the_released_benchmark_run_still_prints_and_plots(tmp_path):
    run, console = stored("bench"), Console(record=True, width=200)
    report.print_machine(console, run["machine"])
    for case in run["cases"]:
        report.print_case(console, case, run["machine"]["device"])
    report.print_targets(console, run["cases"])
    report.plot(run["cases"], run["machine"], tmp_path / "run.png")
    assert "expand (32, 128, 384)" in console.export_text()
    assert (tmp_path / "run.png").stat().st_size > 1000


@pytest.mark.needs("torch")
def test_an_old_recipe_keeps_its_meaning():
    torch = native.load("torch")
    import xops.torch

    def call(name, tensors, *args):
        recipe = json.dumps({"version": 1, "op": {"op": name}, "args": args})
        return torch.ops.xops.call(tensors, [], recipe)[0]

    first, second = {"tensor": 0}, {"tensor": 1}
    x, warmth = torch.tensor(X), torch.tensor([0.5, 1, 2], requires_grad=True)
    scaled = call("filter_logits", [x, warmth], first, second, None, None, None)
    torch.testing.assert_close(scaled, x / warmth[:, None])
    (gradient,) = torch.autograd.grad(scaled.sum(), warmth)
    torch.testing.assert_close(gradient, -x.sum((0, 2)) / warmth.detach() ** 2)

    rest = (None, 0, None, True, "iid", True, False, 1.0, None, None, None)
    seeded = xops.categorical(logits=x, seed=[[7, 8, 9]] * 2)
    assert torch.equal(call("categorical", [x], first, [7, 8, 9], *rest), seeded)
    row = {"array": ["uint32", [], np.uint32(3).tobytes().hex()]}
    drawn = call("categorical_from_row", [x[1:]], first, 5, *rest, row)
    assert torch.equal(drawn, xops.categorical(logits=x, seed=5)[1:])
    pooling = (first, [2], None, "sum", None, True)
    sums = call("pool_by_duration", [torch.full((2,), 100, dtype=torch.uint8)], *pooling)
    assert (sums.dtype, sums.tolist()) == (torch.uint8, [200])
    with pytest.raises(ValueError, match="Export the program again"):
        call("pool_by_duration", [torch.full((2,), 200, dtype=torch.uint8)], *pooling)
    assert torch.equal(call("adjust_logits", [x], first, None, None, 2, *[None] * 6, True), x)


@pytest.mark.needs("torch")
def test_a_recipe_may_hold_its_arguments_in_any_order():
    torch = native.load("torch")
    import xops.torch  # noqa: F401

    spec = {"spec": ["float32", [3]]}
    packed = [{"tensor": 0}, 2, 0, spec, {"op": "select"}, [2], 1]
    recipe = {"version": 3, "op": {"op": "vjp"}, "args": packed, "names": ["index", "dim", "x"]}
    assert torch.ops.xops.call([torch.tensor(5.0)], [], json.dumps(recipe))[0].tolist() == [0, 0, 5]
