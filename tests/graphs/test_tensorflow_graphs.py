import numpy as np
import pytest
import tensorflow as tf
from graph_cases import CASES, DURATIONS, X, open_length
from support import assert_close

import xops

FIXED = [case for case in CASES if case is not open_length]


def named(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.__name__)


def outcome(fn, x, d):
    with tf.GradientTape() as tape:
        tape.watch(x)
        results = fn(x, d)
        loss = sum(tf.reduce_sum(r * r) for r in results if r.dtype.is_floating)
    return [*results, tape.gradient(loss, x)]


def assert_as_eager(run, case):
    for d in map(tf.constant, DURATIONS):
        for got, expected in zip(
            run(tf.constant(X), d), outcome(case, tf.constant(X), d), strict=True
        ):
            assert got.dtype == expected.dtype
            assert_close(got, expected.numpy())


@named(CASES)
def test_function_with_open_sizes(case):
    signature = [tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, None], tf.int64)]
    graph = tf.function(case, input_signature=signature)
    assert_as_eager(lambda x, d: outcome(graph, x, d), case)


def test_function_with_an_open_length():
    assert_as_eager(tf.function(lambda x, d: outcome(open_length, x, d)), open_length)


@named(FIXED)
def test_jit_compile(case):
    assert_as_eager(tf.function(lambda x, d: outcome(case, x, d), jit_compile=True), case)


def test_jit_compile_refuses_an_open_length():
    with pytest.raises(tf.errors.InvalidArgumentError, match="compile-time constant"):
        tf.function(lambda x, d: xops.expand(x, d), jit_compile=True)(X, DURATIONS[0])


@pytest.mark.parametrize("max_len", [None, 3])
def test_a_data_pipeline(max_len):
    rows = tf.data.Dataset.from_tensor_slices((X, DURATIONS[0]))
    mapped = rows.map(lambda x, d: xops.expand(x, d, max_len=max_len), num_parallel_calls=2)
    for got, x, d in zip(mapped, X, DURATIONS[0], strict=True):
        assert_close(got, xops.reference.expand(x, d, max_len=max_len), 0)


@named(CASES)
def test_every_op_in_a_data_pipeline(case):
    batches = tf.data.Dataset.from_tensors((X, DURATIONS[1]))
    (results,) = batches.map(lambda x, d: tuple(case(x, d)))
    for got, expected in zip(results, case(X, DURATIONS[1]), strict=True):
        assert_close(got, expected)


def test_a_list_may_hold_a_graphs_tensors():
    def run(x, n):
        return [xops.strided_slice(x, [1], [n], [9]), xops.expand(x, [[n, 2]], max_len=3)]

    part, frames, gradient = tf.function(lambda *args: outcome(run, *args))(
        tf.constant([[1.0, 2.0]]), tf.constant(1)
    )
    assert (part.numpy().tolist(), frames.numpy().tolist()) == ([[2]], [[1, 2, 2]])
    assert gradient.numpy().tolist() == [[2, 12]]


def test_a_graph_keeps_float64():
    x = tf.constant([1 + 2.0**-40], tf.float64)
    assert tf.function(lambda x: xops.expand(x, [1]), jit_compile=True)(x).numpy() == x.numpy()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_compiled_sampler_draws_afresh(jit_compile):
    sample = tf.function(lambda x: xops.categorical(logits=x), jit_compile=jit_compile)
    assert (
        sample(tf.zeros((8, 1000))).numpy().tolist() != sample(tf.zeros((8, 1000))).numpy().tolist()
    )


@pytest.mark.parametrize("compile", [lambda fn: fn, tf.function], ids=["eager", "function"])
def test_variables_and_sparse_gradients(compile):
    table = tf.Variable([1.0, 2.0])

    def step():
        with tf.GradientTape() as tape:
            picked = tf.gather(xops.expand(table, [2, 1]), [0, 1, 1, 2])
        return tape.gradient(picked, table)

    assert compile(step)().numpy().tolist() == [3, 1]


def test_forward_mode_and_second_derivatives():
    x = tf.constant([1.0, 2.0])
    with tf.autodiff.ForwardAccumulator(x, tf.constant([5.0, 7.0])) as forward:
        frames = xops.expand(x, [2, 1])
    assert forward.jvp(frames).numpy().tolist() == [5, 5, 7]
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            cubes = xops.expand(x, [2, 1]) ** 3
        first = inner.gradient(cubes, x)
    assert outer.gradient(first, x).numpy().tolist() == [12, 12]


def test_assigning_to_a_variable_leaves_an_earlier_result_alone():
    variable = tf.Variable(tf.ones(64))
    shared = xops.interop.to(variable, "numpy")
    variable.assign_add(tf.ones(64))
    assert shared.max() == 1


def test_a_wrapped_function_claims_no_size_that_is_open():
    head = xops.interop.wrap(lambda x: x[:40] * 2)
    length = tf.function(lambda x: tf.shape(head(x))[0], input_signature=[tf.TensorSpec([None])])
    assert length(tf.ones(3)) == 3


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_vectorized_jacobian(case):
    x = tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = case(x, tf.constant(DURATIONS[1]))[0]
    assert_close(tape.jacobian(y, x), tape.jacobian(y, x, experimental_use_pfor=False).numpy())


def test_the_jacobian_of_expand_is_rows_of_the_identity():
    x = tf.ones(3)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = xops.expand(x, [2, 0, 1])
    assert_close(tape.jacobian(y, x), np.eye(3)[[0, 0, 2]], 0)


@pytest.mark.parametrize(
    "op",
    [
        lambda m, x: m.strided_slice(x, [0, 1], [-1, 0], [0, 3], [1, 1]),
        lambda m, x: m.strided_slice(x, [0], [1], [2**63], [2]),
        lambda m, x: m.strided_slice(x, [0, 1], [-2, None], [-99, None], [-2, -1]),
        lambda m, x: m.strided_slice(x, [0], [3], [None], [-1]),
        lambda m, x: m.select(x, 0, -1),
        lambda m, x: m.as_strided(x, (2, 2), (1, -1), 1),
        lambda m, x: m.expand(x, 2, axis=0),
    ],
)
def test_slices_compile_at_open_sizes(op):
    signature = [tf.TensorSpec([None, 3])]

    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(xops, x)
        return y, tape.gradient(y, x)

    compiled = tf.function(both, jit_compile=True, input_signature=signature)
    for rows in (1, 2, 7):
        x = np.arange(rows * 3, dtype="f4").reshape(rows, 3)
        (got, gradient), expected = compiled(x), op(xops.reference, x)
        assert_close(got, expected, 0)
        assert_close(
            gradient,
            np.bincount(expected.astype(int).ravel(), minlength=x.size).reshape(x.shape),
            0,
        )


def test_a_pattern_that_reaches_past_an_open_size_is_refused():
    fn = tf.function(
        lambda x: xops.as_strided(x, [3], [2]), input_signature=[tf.TensorSpec([None])]
    )
    assert fn(tf.range(5.0)).numpy().tolist() == [0, 2, 4]
    with pytest.raises(tf.errors.InvalidArgumentError, match="reaches outside"):
        fn(tf.range(4.0))


def test_gpus_are_named_by_cudas_numbers_whichever_are_visible(monkeypatch):
    from interop._adapters.tensorflow import _tensors

    cards = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in (1, 3)]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: cards)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda card: None)
    monkeypatch.setattr(_tensors, "_gpus", _tensors._gpus.__wrapped__)
    assert [_tensors.describe(f"/GPU:{i}") for i in (0, 1)] == ["cuda:1", "cuda:3"]
    assert (_tensors._own_number(3), _tensors.current_gpu()) == (1, 1)
    with pytest.raises(ValueError, match="set_visible_devices"):
        xops.interop.to(tf.ones(1), device="cuda:2")


def test_running_out_of_memory_names_tensorflows_setting():
    from interop._compile import raise_if_out_of_memory

    with pytest.raises(MemoryError, match="TF_FORCE_GPU_ALLOW_GROWTH"):
        raise_if_out_of_memory(RuntimeError("RESOURCE_EXHAUSTED"))


def test_xla_refuses_open_sizes_that_disagree():
    signature = [tf.TensorSpec([None, None]), tf.TensorSpec([None, None], tf.int32)]
    expand = tf.function(lambda x, d: xops.expand(x, d, max_len=4), signature, jit_compile=True)
    assert expand(tf.ones((2, 3)), tf.ones((2, 3), tf.int32)).shape == (2, 4)
    with pytest.raises(tf.errors.InvalidArgumentError):
        expand(tf.ones((2, 3)), tf.ones((3, 2), tf.int32))
