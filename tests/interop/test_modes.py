"""The notes in docs/interop.md's table of compiled modes. tests/graphs tries each op in each."""

import jax
import numpy as np
import pytest
from harness import native
from support import assert_close, tensor

import xops
from xops import reference

X, D = np.arange(3, dtype="f4"), np.array([2, 0, 1])
NEGATIVE, NAN = np.array([2, -1, 1]), np.array([0, np.nan, 1], "f4")


def expand(x, d):
    return xops.expand(x, d, max_len=4)


def draw(x):
    return xops.categorical(logits=x, seed=0)


def test_a_jax_trace_takes_an_open_length_from_concrete_durations():
    assert_close(jax.jit(jax.vmap(lambda x: xops.expand(x, D)))(X[None])[0], X.repeat(D), 0)


def test_a_second_derivative_in_jax():
    hessian = jax.jit(jax.hessian(lambda x: (xops.expand(x, D) ** 2).sum()))(X)
    assert_close(hessian, np.diag(2 * D), 0)


@pytest.mark.needs("tensorflow")
def test_tf_function_keeps_the_checks_and_jit_compile_drops_them():
    tf = native.load("tensorflow")
    unchecked = reference.expand(X, NEGATIVE, max_len=4, check=False)
    for fn, arrays, expected in [(expand, (X, NEGATIVE), unchecked), (draw, (NAN,), -1)]:
        args = [tensor("tensorflow", array) for array in arrays]
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.function(fn)(*args)
        assert_close(tf.function(fn, jit_compile=True)(*args), expected, 0)


@pytest.mark.needs("paddle")
@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize(("fn", "arrays"), [(expand, (X, NEGATIVE)), (draw, (NAN,))])
def test_to_static_keeps_the_checks(full_graph, fn, arrays):
    static = native.load("paddle").jit.to_static(fn, full_graph=full_graph, backend=None)
    # Paddle reports what its Python operator raises as a SystemError.
    with pytest.raises(SystemError if full_graph and fn is draw else ValueError):
        static(*(tensor("paddle", array) for array in arrays))


@pytest.mark.needs("paddle")
def test_a_second_derivative_in_paddle_with_a_constant_cotangent():
    paddle = native.load("paddle")
    x, cube = paddle.to_tensor(X, stop_gradient=False), xops.interop.wrap(lambda x: x**3)

    def first():
        return paddle.grad(cube(x).sum(), x, create_graph=True)[0].sum()

    first().backward()
    assert_close(x.grad, 6 * X, 0)
    # `paddle.grad` prunes the cotangent, and does not tell a PyLayer.
    with pytest.raises(ValueError, match="should return None"):
        paddle.grad(first(), x)


@pytest.mark.parametrize(
    ("op", "diagonal"),
    [
        (lambda x: xops.expand(x, [2, 0, 1]), [4, 0, 2]),
        (lambda x: xops.pool_by_duration(x, [1, 1, 1], ignore=0), [2, 2, 2]),
    ],
    ids=["expand", "pool"],
)
@pytest.mark.parametrize(
    "twice",
    [
        jax.hessian,
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.jit(jax.jacfwd(jax.jacfwd(f))),
    ],
    ids=["hessian", "reverse", "forward"],
)
def test_second_derivatives_in_jax(op, diagonal, twice):
    found = twice(lambda x: (op(x) ** 2).sum())(jax.numpy.ones(3))
    np.testing.assert_array_equal(found, np.diag(diagonal))


def test_an_eager_gradient_names_a_bad_duration_where_a_trace_could_not_go_on():
    def total(durations, **options):
        return xops.gaussian_expand(jax.numpy.ones(2), durations, **options).sum()

    durations = jax.numpy.array([2.0, -1])
    with pytest.raises(ValueError, match=r"durations\[1\] is -1"):
        jax.grad(total)(durations)
    assert np.isfinite(jax.grad(total)(durations, max_len=2)).all()
