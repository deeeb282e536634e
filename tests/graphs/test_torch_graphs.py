import io
import json
import math

import pytest
import torch
from graph_cases import CASES, DURATIONS, X, fixed_length
from hypothesis import given
from strategies import patterns
from support import assert_close, run_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import xops
from interop._adapters.torch._graph import operator

EACH = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)


def loss(results):
    return sum(r.square().sum() for r in results if r.is_floating_point())


def outcome(fn, durations, x=X):
    x = torch.tensor(x, requires_grad=True)
    results = fn(x, torch.tensor(durations))
    return [*results, *torch.autograd.grad(loss(results), x)]


def assert_as_eager(fn, case, x=X, durations=DURATIONS):
    for d in durations:
        for got, expected in zip(outcome(fn, d, x), outcome(case, d, x), strict=True):
            assert got.dtype == expected.dtype
            assert_close(got, expected.detach().numpy())


class Module(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x, d):
        return self.fn(x, d)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@EACH
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_without_a_graph_break(case, dynamic):
    compiled = torch.compile(case, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_as_eager(compiled, case)
    assert_as_eager(compiled, case, X.repeat(2, 1), [DURATIONS[0].repeat(2, 1)])


def test_inductor_as_the_first_call_of_a_process():
    run_code("""
        import torch, xops
        @torch.compile(fullgraph=True)
        def model(x, d):
            return xops.expand(x.sin(), d).square()
        x = torch.randn(2, 3, 4, requires_grad=True)
        for d in torch.tensor([[[2, 0, 1], [1, 1, 0]], [[1, 3, 2], [0, 0, 4]]]):
            (got,) = torch.autograd.grad(model(x, d).sum(), x)
            torch.testing.assert_close(got, (2 * x).sin() * d[..., None])
    """)


@EACH
def test_export_save_and_load(case):
    program = torch.export.export(Module(case), (torch.tensor(X), torch.tensor(DURATIONS[0])))
    stored = io.BytesIO()
    torch.export.save(program, stored)
    assert_as_eager(torch.export.load(stored).module(), case)


def test_export_with_dynamic_sizes():
    def fn(x, d):
        return [xops.strided_slice(xops.expand(x, d, max_len=2 * x.shape[1]), [1], [1], [99], [2])]

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    example = (torch.tensor(X), torch.tensor(DURATIONS[0]))
    program = torch.export.export(Module(fn), example, dynamic_shapes=(sizes, sizes))
    assert_as_eager(program.module(), fn, X.repeat(20, 1), [DURATIONS[0].repeat(20, 1)])


def test_a_stored_recipe_of_version_1_still_runs():
    args = [{"tensor": 0}, {"array": ["int8", [2], "0201"]}, {"size": 0}, None, 7, True, True]
    recipe = {"version": 1, "op": {"op": "expand"}, "args": args}
    frames, length = operator([torch.tensor([1, 2])], [4], json.dumps(recipe))
    assert (frames.tolist(), length.item()) == ([1, 1, 2, 7], 3)
    with pytest.raises(ValueError, match="newer xops"):
        operator([torch.tensor([1, 2])], [4], json.dumps({**recipe, "version": 2}))


@EACH
def test_opcheck(case):
    calls = {}

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.xops.call.default:
                calls[json.loads(args[2])["op"]["op"]] = args
            return func(*args, **kwargs or {})

    with Listener():
        case(torch.tensor(X), torch.tensor(DURATIONS[0]))
    assert calls
    for tensors, *rest in calls.values():
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in tensors]
        assert set(torch.library.opcheck(operator, (leaves, *rest)).values()) == {"SUCCESS"}


@EACH
def test_func_transforms(case):
    x, d = torch.tensor(X), torch.tensor(DURATIONS[1])
    gradient = outcome(case, DURATIONS[1])[-1]

    def total(x):
        return loss(case(x, d))

    assert_close(torch.func.grad(total)(x), gradient.numpy())
    assert_close(torch.func.jvp(total, (x,), (x,))[1], (gradient * x).sum().numpy(), 1e-4)
    assert_close(
        torch.func.vmap(torch.func.grad(total))(torch.stack([2 * x, x]))[1], gradient.numpy()
    )


def test_vmap_refuses_lengths_that_differ():
    with pytest.raises(ValueError, match="max_len"):
        torch.func.vmap(xops.expand)(torch.tensor(X), torch.tensor(DURATIONS[0]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: xops.expand(x, [2, 0, 1]) ** 2,
        lambda x: xops.pool_by_duration(x, [2, 1]) ** 2,
        lambda x: xops.gaussian_expand(x, x.abs() + 0.3, max_len=2),
    ],
)
def test_first_and_second_order_gradcheck(fn):
    x = torch.tensor([0.3, -1.2, 0.8], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(fn, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fn, x)


def test_autocast_keeps_the_dtype_and_the_gradient():
    layer, d = torch.nn.Linear(4, 4), torch.tensor(DURATIONS[0])
    with torch.autocast("cpu", torch.bfloat16):
        results = fixed_length(layer(torch.tensor(X)), d)
    assert results[1].dtype == torch.bfloat16
    results[1].float().sum().backward()
    assert layer.bias.grad.tolist() == [9] * 4


@EACH
def test_autocast_changes_no_result(case):
    def cast(x, d):
        with torch.autocast("cpu", torch.bfloat16):
            return case(x, d)

    assert_as_eager(cast, case, durations=DURATIONS[:1])


def test_inputs_may_be_overwritten_before_backward():
    x, d = torch.ones(2, requires_grad=True), torch.tensor([3, 1])
    hidden = x * 2
    frames, soft = xops.expand(hidden, d), xops.gaussian_expand(hidden, d)
    d.zero_(), hidden.zero_(), frames.mul_(2)
    (frames.sum() + 0 * soft.sum()).backward()
    assert x.grad.tolist() == [12, 4]


def test_a_compiled_sampler_draws_afresh():
    sample = torch.compile(
        lambda x: xops.categorical(logits=x), fullgraph=True, backend="aot_eager"
    )
    logits = torch.zeros(8, 1000)
    torch.manual_seed(0)
    first, second = sample(logits), sample(logits)
    torch.manual_seed(0)
    assert sample(logits).tolist() == first.tolist() != second.tolist()


def test_a_compiled_graph_still_checks():
    compiled = torch.compile(xops.expand, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"durations\[1\] is -1"):
        compiled(torch.ones(2), torch.tensor([1, -1]))


def test_meta_and_sparse_tensors():
    x, d = torch.empty(2, 3, 4, device="meta"), torch.empty(2, 3, dtype=torch.long, device="meta")
    assert xops.expand(x, d, max_len=7).shape == (2, 7, 4)
    with pytest.raises(TypeError, match="to_dense"):
        xops.select(torch.eye(2).to_sparse(), 0, 0)


CAPTURES = {
    "export": lambda fn, *args: torch.export.export(Module(fn), args).module(),
    "strict": lambda fn, *args: torch.export.export(Module(fn), args, strict=True).module(),
    "trace": lambda fn, *args: torch.jit.trace(fn, args),
}
TRACING = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")


@TRACING
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_view_forgets_where_its_example_lay(capture):
    def windows(x, d):
        return xops.as_strided(x, (3, 2), (2, 1), 1, copy=False)

    whole, d = torch.arange(40.0), torch.zeros(1)
    captured = CAPTURES[capture](windows, whole[3:11].view(2, 4), d)
    for x in (whole[20:28].view(2, 4), whole[:8].view(4, 2).T, whole[:16:2].view(2, 4)):
        assert_close(captured(x, d), xops.reference.as_strided(x.numpy(), (3, 2), (2, 1), 1), 0)


@given(patterns(negative=False))
def test_recorded_views_equal_the_reference(case):
    x = torch.arange(math.prod(case[0])).view(case[0])
    recorded = make_fx(lambda x: xops.as_strided(x, *case[1:], copy=False))(x)
    assert_close(recorded(x), xops.reference.as_strided(x.numpy(), *case[1:]), 0)


@TRACING
def test_a_traced_view_clamps_its_bounds_at_each_size():
    def inner(x):
        return xops.strided_slice(x, [0, 1], [-4, 1], [None, 5], [1, 2], copy=False)

    traced = torch.jit.trace(inner, torch.zeros(2, 3))
    for x in (torch.rand(6, 11), torch.rand(3, 2)):
        assert_close(traced(x), x[-4:, 1:5:2].numpy(), 0)


def test_a_view_from_the_end_compiles_once_for_all_sizes():
    def last(x):
        return xops.select(x, 1, -1, copy=False)

    compiled = torch.compile(last, dynamic=True, fullgraph=True, backend="eager")
    compiled(torch.rand(6, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.rand(6, 9)
        assert_close(compiled(x), x[:, -1].numpy(), 0)
