import functools

import jax.numpy as jnp
import numpy as np
import paired_cases
import pytest
import tensorflow as tf
from graph_cases import DURATIONS, X, sampling, wrapped
from saved_cases import BAD, GOOD, INPUTS, assert_right, model, open_shape, run_without_xops
from support import assert_close

import xops


def eager_gradient(inputs):
    x, *others = map(tf.constant, inputs.values())
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = sum(tf.reduce_sum(y * y) for y in model(xops, x, *others) if y.dtype.is_floating)
    return tape.gradient(loss, x).numpy()


def test_a_saved_model_and_tflite_run_at_other_sizes_without_xops(tmp_path):
    module = tf.Module()
    signature = [tf.TensorSpec(open_shape(name), INPUTS[name][0], name) for name in INPUTS]
    module.serve = tf.function(lambda *inputs: model(xops, *inputs), input_signature=signature)
    tf.saved_model.save(module, str(tmp_path), module.serve)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
    assert converter.target_spec.supported_ops == {tf.lite.OpsSet.TFLITE_BUILTINS}
    (tmp_path / "model.tflite").write_bytes(converter.convert())

    results, _ = run_without_xops(tmp_path, "saved_model", "tflite")
    reloaded = results["saved_model"]
    for case in GOOD:
        assert_right(reloaded[case][:-1], case)
    assert_close(reloaded["larger"][-1], eager_gradient(GOOD["larger"]), 1e-4)
    for case in BAD:
        assert reloaded[case].startswith("InvalidArgumentError") and "negative" in reloaded[case]
    # The converter drops assertions.
    for case in GOOD | BAD:
        assert_right(results["tflite"][case], case)


def test_a_saved_model_holds_sampling_and_wrapped_functions_as_stablehlo(tmp_path):
    def both(x, d):
        return sampling(x, d) + wrapped(x, d)

    module, (x, d) = tf.Module(), map(tf.constant, (X, DURATIONS[1]))
    module.both = tf.function(both, input_signature=[*map(tf.TensorSpec.from_tensor, (x, d))])
    tf.saved_model.save(module, str(tmp_path))
    graph = (tmp_path / "saved_model.pb").read_bytes()
    assert b"XlaCallModule" in graph and b"PyFunc" not in graph

    def outcome(fn):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = fn(x, d)
            loss = sum(tf.reduce_sum(y * y) for y in results if y.dtype.is_floating)
        return [*results, tape.gradient(loss, x)]

    reloaded = tf.saved_model.load(str(tmp_path))
    for got, expected in zip(outcome(reloaded.both), outcome(both), strict=True):
        assert_close(got, expected.numpy())


def test_a_function_that_needs_python_cannot_be_saved(tmp_path):
    unrolled = xops.interop.wrap(lambda x: jnp.stack([x[i] for i in range(len(x))]))
    module = tf.Module()
    module.fn = tf.function(lambda x: unrolled(x), input_signature=[tf.TensorSpec([None])])
    assert_close(module.fn(tf.ones(3)), np.ones(3), 0)
    with pytest.raises(ValueError, match=r"no form in standard TensorFlow.*fix its sizes"):
        tf.saved_model.save(module, str(tmp_path))


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_in_tflite_sizes_that_disagree_fail_and_float16_keeps_the_results(tmp_path):
    module = tf.Module()
    signature = [
        tf.TensorSpec([None] * len(axes), dtype, name)
        for name, (dtype, axes) in paired_cases.INPUTS.items()
    ]
    module.serve = tf.function(lambda *given: paired_cases.model(xops, *given), signature)
    tf.saved_model.save(module, str(tmp_path), module.serve)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))

    def run(file, inputs):
        results = tf.lite.Interpreter(model_content=file).get_signature_runner()(**inputs)
        return [results[f"output_{i}"] for i in range(len(results))]

    whole = functools.partial(run, converter.convert())
    paired_cases.assert_right(whole, 1e-4)
    broadcast = paired_cases.inputs(pace=(1, 1))
    assert_close(whole(broadcast)[5], xops.scale_durations(broadcast["predicted"], 0.5), 0)
    paired_cases.assert_refuses_every_mismatch(whole)
    converter.optimizations, converter.target_spec.supported_types = (
        [tf.lite.Optimize.DEFAULT],
        [tf.float16],
    )
    paired_cases.assert_right(functools.partial(run, converter.convert()), 1e-2)
