import dataclasses
import functools
import pickle
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import native
from harness.machine import compiles
from harness.native import values
from support import assert_close, assert_same, gradients, tensor

from xops import interop

X = np.arange(6, dtype="f4").reshape(2, 3)


def test_nests_static_leaves_and_several_results(framework, path):
    @interop.wrap
    def fn(batch, *, mode):
        picked = batch["x"][:, batch["ids"]]
        return {"picked": picked, "rest": (picked.sum(1) if mode == "sum" else None, mode)}

    batch = {"x": tensor(framework, X), "ids": np.array([2, 0], "i4")}
    got = fn(batch, mode="sum")
    assert_same(got["picked"], X[:, [2, 0]], framework)
    assert_same(got["rest"][0], X[:, [2, 0]].sum(1), framework)
    assert fn(batch, mode="none")["rest"] == (None, "none")


def test_the_first_tensor_that_is_not_numpys_leads(source, target):
    got = interop.wrap(lambda a, b, c: a + b + c)(X, tensor(source, X), tensor(target, X))
    assert_same(got, 3 * X, target if source == "numpy" else source)


def test_wide_data_is_not_narrowed(framework, path):
    wide = np.array([2**40 + 1])
    assert_same(interop.wrap(lambda x: x + 1)(tensor(framework, wide)), wide + 1, framework)


def test_float32_stays_float32_beside_new_arrays(differentiable):
    fn = interop.wrap(lambda x: x * jnp.ones(3))
    assert_same(fn(tensor(differentiable, X)), X)
    assert_same(gradients(differentiable, fn, [X], X)[0], X)


def test_gradients_of_several_inputs_beside_integers(differentiable, path):
    fn = interop.wrap(lambda a, ids, b: (ids + 1, a[ids] * b, a.sum()))
    ids, b = tensor(differentiable, np.array([1, 1], "i4")), np.array([2, 3, 4], "f4")
    by_a, by_b = gradients(differentiable, lambda a, b: fn(a, ids, b)[1], [X, b], np.ones_like(X))
    assert_close(by_a, [[0, 0, 0], 2 * b], 0)
    assert_close(by_b, 2 * X[1], 0)


def test_an_identity_returns_new_memory(framework, path):
    x = tensor(framework, np.ones(64, "f4"))
    first, second = interop.wrap(lambda x: (x, x))(x)
    assert not interop.shares_memory(x, first)
    assert framework in ("jax", "tensorflow") or not interop.shares_memory(first, second)


def test_equal_static_values_of_other_types_are_told_apart():
    fn, ids = interop.wrap(lambda x, c: x * c), np.arange(2, dtype="i4")
    assert [fn(ids, c).dtype for c in (1, 1.0)] == [np.int32, np.float32]
    with compiles() as seen:
        fn(ids + 1, 1)
    assert not seen


def test_keys_and_closed_over_modules(framework):
    layer = eqx.nn.Linear(3, 2, key=jax.random.key(0))

    def fn(x, key):
        return jax.vmap(layer)(x) + jax.random.normal(key, (2,))

    key = jax.random.key(1)
    assert_close(interop.wrap(fn)(tensor(framework, X), key), fn(X, key))
    assert_close(interop.wrap(layer)(tensor(framework, X[0])), layer(X[0]))


def test_inside_a_jax_trace():
    assert jax.jit(jax.grad(lambda w: interop.wrap(lambda x: x * w)(jnp.float32(3))))(2.0) == 3


def test_bad_arguments():
    with pytest.raises(TypeError, match="holds a set"):
        interop.wrap(lambda x, s: x)(X, {1})
    with pytest.raises(TypeError, match="fn is a int"):
        interop.wrap(3)


@pytest.mark.needs("torch")
def test_an_equinox_model_trains_under_a_torch_optimiser():
    torch = native.load("torch")
    weights, static = eqx.partition(eqx.nn.MLP(2, 1, 16, 1, key=jax.random.key(0)), eqx.is_array)
    weights = jax.tree.map(lambda w: interop.to(w, "torch", copy=True).requires_grad_(), weights)
    forward = interop.wrap(lambda weights, x: jax.vmap(eqx.combine(weights, static))(x))
    optimiser = torch.optim.Adam(jax.tree.leaves(weights), 0.03)
    x = tensor("torch", np.random.default_rng(0).normal(size=(64, 2)).astype("f4"))
    losses = []
    for _ in range(100):
        loss = (forward(weights, x)[:, 0] - x.prod(1)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


def test_keywords_and_dicts_lead_in_their_own_order(framework):
    fn, x = interop.wrap(lambda x, bias: x + bias), tensor(framework, X)
    expected = "jax" if framework == "numpy" else framework
    assert_same(fn(x=x, bias=jnp.asarray(X)), 2 * X, expected)


def test_int64_ids_change_neither_the_float_type_nor_the_draws(differentiable, path):
    def fn(x, ids):
        noise = jax.random.normal(jax.random.key(0), x.shape)
        return x * jax.nn.one_hot(ids % 3, 3) + noise + ids % 2 / 2, ids + 1

    x, ids = np.ones((3, 3), "f4"), np.array([3 << 40, 1, 2])
    given, wrapped = tensor(differentiable, ids), interop.wrap(fn)
    floats, wide = wrapped(tensor(differentiable, x), given)
    assert values(floats).dtype == np.float32
    assert_close(floats, fn(x, np.array([0, 1, 2], "i4"))[0])
    assert_same(wide, ids + 1)
    if differentiable != "jax":
        assert_same(
            gradients(differentiable, lambda x: wrapped(x, given)[0], [x], x)[0],
            np.eye(3, dtype="f4"),
        )


@pytest.mark.parametrize("has_private_mode", [True, False])
def test_integer_work_that_needs_64_bit_mode(monkeypatch, has_private_mode):
    if not has_private_mode:
        monkeypatch.setitem(sys.modules, "jax._src.config", None)
    ids = np.array([2**40, 1])
    found = interop.wrap(lambda i: (jnp.ones(2) * (i > 2**33), i.max()))(ids)
    assert_same(found[0], np.array([1, 0], "f4"))
    assert found[1] == 2**40
    with pytest.raises(TypeError, match="would change its random draws"):
        interop.wrap(lambda i: jax.random.normal(jax.random.key(0), (2,)) * (i > 2**33))(ids)


@pytest.mark.parametrize(
    "fn",
    [
        lambda i, c: i == c,
        lambda i, c: i + c,
        lambda i, c: i.at[1].set(2**40),
        lambda i, c: jax.lax.scan(lambda total, _: (total + c, None), i, length=2)[0],
        lambda i, c: i + c % 7,
    ],
)
def test_a_functions_own_large_integers_keep_their_bits(fn):
    ids = np.array([2**40 + 1, 5, 2**33])
    with jax.enable_x64(True):
        expected = np.asarray(fn(jnp.asarray(ids.copy()), ids.copy()))
    assert_same(interop.wrap(lambda i: fn(i, ids))(ids), expected)


def test_draws_are_plain_jaxs_or_refused():
    key, ids = jax.random.key(0), np.array([1, 2, 3])
    found = interop.wrap(lambda i: i + jax.random.randint(key, (3,), 0, 99) + ids)(ids)
    assert_same(found, 2 * ids + np.asarray(jax.random.randint(key, (3,), 0, 99)))
    with pytest.raises(TypeError, match="would change its random draws"):
        interop.wrap(lambda i: jax.random.bernoulli(key, i / 4))(ids)


@interop.wrap
def _decorated(x):
    return x + 1


def test_a_wrapped_function_can_be_pickled_and_be_a_method():
    class Holder:
        add = interop.wrap(lambda self, x: x + 2)

    assert pickle.loads(pickle.dumps(_decorated)) is _decorated
    assert (
        pickle.loads(pickle.dumps(interop.wrap(functools.partial(jnp.sum, axis=0))))(np.ones(3))
        == 3
    )
    assert Holder().add(np.ones(1)).tolist() == [3]


def test_tensors_in_an_unregistered_dataclass_are_refused():
    batch = dataclasses.make_dataclass("Batch", ["x"], eq=False)(np.ones(2))
    with pytest.raises(TypeError, match="register_dataclass"):
        interop.wrap(lambda batch, y: batch.x + y)(batch, np.ones(2))
