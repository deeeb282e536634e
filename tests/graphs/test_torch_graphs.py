import io
import json
import math
import weakref

import pytest
import torch
from graph_cases import CASES, DURATIONS, X, fixed_length
from hypothesis import given
from strategies import patterns
from support import assert_close, run_code
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import xops
import xops.torch
from interop._adapters.torch import _recipe
from xops._slicing.select import SELECT

operator = torch.ops.xops.call.default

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
    if case.__name__ == "wrapped" and torch.__version__ < (2, 11):
        pytest.skip("this torch cannot return a dict from a function that it does not read")
    compiled = torch.compile(case, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_as_eager(compiled, case)
    assert_as_eager(compiled, case, X.repeat(2, 1), [DURATIONS[0].repeat(2, 1)])


def test_inductor_as_the_first_call_of_a_process():
    run_code("""
        import torch, torch._inductor.config, xops
        torch._inductor.config.cpp.vec_isa_ok = False  # Probing for it takes longer than the test.
        @torch.compile(fullgraph=True)
        def model(x, d):
            return xops.expand(x.sin(), d).square()
        x = torch.randn(2, 3, 4, requires_grad=True)
        for d in torch.tensor([[[2, 0, 1], [1, 1, 0]], [[1, 3, 2], [0, 0, 4]]]):
            (got,) = torch.autograd.grad(model(x, d).sum(), x)
            torch.testing.assert_close(got, (2 * x).sin() * d[..., None])

        for torch._functorch.config.activation_memory_budget in (0, 0.5):
            torch.compiler.reset()
            draw = torch.compile(lambda x: xops.categorical(logits=x * 2, return_logprobs=True))
            x = torch.zeros(64, 50, requires_grad=True)
            samples, logprobs = draw(x)
            logprobs.sum().backward()
            assert torch.equal(x.grad.argmax(1), samples)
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
        operator([torch.tensor([1, 2])], [4], json.dumps({**recipe, "version": 4}))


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
    for name, (tensors, *rest) in calls.items():
        # opcheck adds every result into the first, and so fails where that is an integer.
        tracks = name != "next_token"
        leaves = [t.clone().requires_grad_(tracks and t.is_floating_point()) for t in tensors]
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


@pytest.mark.parametrize("budget", [0, 0.5, 1])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_recomputed_draw_has_the_gradient_of_the_class_that_was_returned(budget, checkpointed):
    def draw(x):
        return xops.categorical(logits=x * 2, return_logprobs=True)

    def model(x):
        return checkpoint(draw, x, use_reentrant=False) if checkpointed else draw(x)

    x = torch.zeros(64, 50, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        samples, logprobs = torch.compile(
            model, fullgraph=True, backend="aot_eager_decomp_partition"
        )(x)
        logprobs.sum().backward()
    assert x.grad.argmax(1).tolist() == samples.tolist()


@pytest.mark.parametrize(
    "op",
    [
        lambda x, v: xops.categorical(logits=x, seed=1, top_p=v, min_p=v / 9, temperature=v),
        lambda x, v: xops.filter_logits(x[0], top_p=[v, 1.0, v / 2]),
        lambda x, v: xops.expand(x, [1, 0], max_len=2, pad_value=v),
        lambda x, v: xops.gaussian_expand(x, [1, 2], delta=v),
        lambda x, v: xops.pool_by_duration(x, [2], ignore=v),
        lambda x, v: xops.scale_durations(x.abs() * 99, v),
    ],
    ids=["categorical", "list", "pad_value", "delta", "ignore", "scale"],
)
def test_new_floats_do_not_compile_again(op):
    compiled, x = torch.compile(op, fullgraph=True, backend="aot_eager"), torch.tensor(X)
    compiled(x, 0.99), compiled(x, 0.98)
    with torch.compiler.set_stance("fail_on_recompile"):
        for value in (0.05 + 0.07 * i for i in range(12)):
            assert torch.equal(compiled(x, value), op(x, value))


@EACH
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorized_jacobian(case, strategy):
    def first(x):
        return case(x, torch.tensor(DURATIONS[1]))[0]

    jacobian, x = torch.autograd.functional.jacobian, torch.tensor(X)
    assert_close(jacobian(first, x, vectorize=True, strategy=strategy), jacobian(first, x).numpy())


def test_a_vectorized_hessian():
    def total(x):
        return xops.expand(x, [2, 0, 1]).square().sum()

    found = torch.autograd.functional.hessian(total, torch.ones(3), vectorize=True)
    assert found.tolist() == [[4, 0, 0], [0, 0, 0], [0, 0, 2]]


@pytest.mark.host_only
@EACH
def test_no_values_come_from_meta_or_fake_tensors(path, case):
    x, d = torch.tensor(X), torch.tensor(DURATIONS[0])

    def op(x, d):
        return case(x, d) if case.__name__ != "slices" else xops.select(x, 0, d[0, 0])

    for data in (x, X, x.clone().requires_grad_())[: 1 if case.__name__ == "wrapped" else 3]:
        with pytest.raises(ValueError, match=r"on meta.*runs on cpu"):
            op(data, d.to("meta"))
    with pytest.raises(ValueError, match="fake of cpu"):
        xops.expand(X, FakeTensorMode().from_tensor(d))


@pytest.mark.host_only
@EACH
def test_an_op_leaves_no_trace_on_its_inputs(path, case):
    x, d = torch.tensor(X, requires_grad=True), torch.tensor(DURATIONS[0])
    hidden = x * 1
    loss(case(hidden, d)).backward()
    case(x.detach(), d), xops.interop.to(d, "numpy", copy=True), xops.expand(X, d)
    for tensor in (x, hidden, d):
        assert tensor.untyped_storage().resizable()
        assert tensor._version == 0


@pytest.mark.host_only
def test_tensors_with_no_memory(path):
    x, d = torch.tensor(X, requires_grad=True), torch.tensor(DURATIONS[0])
    xops.expand(x, d).sgn().sum().backward()
    assert not x.grad.any()
    (gradient,) = torch.autograd.grad(xops.expand(x, d).abs().sum(), x, create_graph=True)
    gradient.square().sum().backward()
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        xops.select(freed, 0, 1)


@pytest.mark.parametrize("budget", [0, 0.5])
def test_a_compiled_draw_with_no_gradient_under_a_budget(budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        draw = torch.compile(lambda x: xops.categorical(logits=x), backend="aot_eager")
        assert len(draw(torch.zeros(99, 99)).unique()) > 9


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_sampler_draws_afresh(strict):
    module, example = Module(lambda x, d: xops.categorical(logits=x)), (torch.zeros(8, 999), 0)
    stored = io.BytesIO()
    torch.export.save(torch.export.export(module, example, strict=strict), stored)
    sample = torch.export.load(stored).module()
    assert sample(*example).tolist() != sample(*example).tolist()


def test_a_recipe_keeps_no_tensor_until_a_collection():
    x = torch.ones(3)
    alive = weakref.ref(x)
    _recipe.decode(*_recipe.encode(SELECT, (x, 0, 1)))
    del x
    assert alive() is None


def test_a_first_compile_in_a_new_process_is_the_only_one():
    run_code("""
        import torch, xops
        compiled = torch.compile(lambda x: xops.select(x, 0, 1), backend="aot_eager", fullgraph=True)
        compiled(torch.ones(3))
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(torch.ones(3))
    """)


def test_a_wrapped_method_compiles():
    class Model(torch.nn.Module):
        tripled = xops.interop.wrap(lambda self, x: x * 3)

        def forward(self, x):
            return self.tripled(x)

    assert torch.compile(Model(), backend="aot_eager", fullgraph=True)(torch.ones(1)).item() == 3
