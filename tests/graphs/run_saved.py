"""Runs saved models where xops cannot be imported: run_saved.py FOLDER TARGET...

It reads the inputs from FOLDER/inputs.pickle, and writes FOLDER/results.pickle: for each target and
each set of inputs, the results, or the text of the error.
"""

import pickle
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["xops", "interop", "jax", "jaxlib"]))
FOLDER = Path(sys.argv[1])


def onnx(name):
    import onnxruntime

    session = onnxruntime.InferenceSession(FOLDER / f"{name}.onnx")
    return lambda inputs: session.run(None, inputs)


def paddle_layer():
    import paddle

    layer = paddle.jit.load(str(FOLDER / "model"))
    layer.eval()
    return lambda inputs: [y.numpy() for y in layer(*map(paddle.to_tensor, inputs.values()))]


def paddle_predictor():
    from paddle import inference

    config = inference.Config(str(FOLDER / "model.json"), str(FOLDER / "model.pdiparams"))
    predictor = inference.create_predictor(config)

    def run(inputs):
        for name, array in inputs.items():
            predictor.get_input_handle(name).copy_from_cpu(array)
        predictor.run()
        return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]

    return run


def saved_model():
    import tensorflow as tf

    model = tf.saved_model.load(str(FOLDER))

    def run(inputs):
        """The gradient of `x` comes last."""
        tensors = {name: tf.constant(array) for name, array in inputs.items()}
        with tf.GradientTape() as tape:
            tape.watch(tensors["x"])
            results = model.serve(*tensors.values())
            loss = sum(tf.reduce_sum(y * y) for y in results if y.dtype.is_floating)
        return [y.numpy() for y in (*results, tape.gradient(loss, tensors["x"]))]

    return run


def tflite():
    import tensorflow as tf

    runner = tf.lite.Interpreter(str(FOLDER / "model.tflite")).get_signature_runner()

    def run(inputs):
        results = runner(**inputs)
        return [results[f"output_{i}"] for i in range(len(results))]

    return run


LOADERS = {
    "dynamo": lambda: onnx("dynamo"),
    "torchscript": lambda: onnx("torchscript"),
    "paddle_layer": paddle_layer,
    "paddle_predictor": paddle_predictor,
    "saved_model": saved_model,
    "tflite": tflite,
}


def outcome(run, inputs):
    try:
        return run(inputs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


cases, results = pickle.loads((FOLDER / "inputs.pickle").read_bytes()), {}
for target in sys.argv[2:]:
    run = LOADERS[target]()
    results[target] = {name: outcome(run, inputs) for name, inputs in cases.items()}
(FOLDER / "results.pickle").write_bytes(pickle.dumps(results))
