"""Trains a small duration model, and ships it as ONNX, TensorRT, Paddle, a SavedModel and TFLite.

Each is saved for any batch and any number of phonemes, and then run at a size it has not seen.
"""

import logging
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import paddle
import tensorflow as tf
import tensorrt_rtx as trt
import torch

import xops
from xops import interop

# Importing Paddle turns it up.
logging.root.setLevel(logging.WARNING)


def speak(lookup: Callable[[Any, Any], Any], weights: Any, phonemes: Any) -> Any:
    """From `(B, T)` phonemes to `(B, L, 8)` spectra, in any framework."""
    durations = xops.scale_durations(lookup(weights["lengths"], phonemes), min_duration=1)
    return xops.expand(lookup(weights["spectra"], phonemes), durations)


def index(table: Any, phonemes: Any) -> Any:
    return table[phonemes]


class TorchModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterDict(
            {"lengths": torch.ones(12), "spectra": torch.zeros(12, 8)}
        )

    def forward(self, phonemes: torch.Tensor) -> torch.Tensor:
        return speak(index, self.weights, phonemes)


class PaddleModel(paddle.nn.Layer):
    def __init__(self, weights: Any) -> None:
        super().__init__()
        for name, weight in interop.to(weights, "paddle", copy=True).items():
            self.register_buffer(name, weight)

    def forward(self, phonemes: paddle.Tensor) -> paddle.Tensor:
        return speak(index, {"lengths": self.lengths, "spectra": self.spectra}, phonemes)


# A toy language: each of 12 phonemes has its own length and its own spectrum.
rng = np.random.default_rng(0)
lengths = rng.integers(1, 9, 12)
truth = {"lengths": lengths, "spectra": rng.standard_normal((12, 8), np.float32)}
seen, unseen = rng.integers(0, 12, (8, 30)), rng.integers(0, 12, (3, 17))
phonemes, durations, target = interop.to((seen, lengths[seen], speak(index, truth, seen)), "torch")

model = TorchModel()
optimiser = torch.optim.Adam(model.parameters(), 0.2)
for _ in range(200):
    optimiser.zero_grad()
    frames = xops.expand(model.weights["spectra"][phonemes], durations)
    timing = (model.weights["lengths"][phonemes] - durations).square().mean()
    ((frames - target).square().mean() + timing).backward()
    optimiser.step()
weights = interop.to(dict(model.eval().weights), "numpy")


def report(name: str, spectra: Any) -> None:
    np.testing.assert_allclose(spectra, speak(index, truth, unseen), atol=0.01)
    print(f"{name}: {unseen.shape} phonemes became {spectra.shape} spectra.")


def ship_onnx(folder: str) -> None:
    axes = ({0: "batch", 1: "tokens"},)
    torch.onnx.export(model, (phonemes,), dynamic_shapes=axes, verbose=False).save(
        f"{folder}/model.onnx"
    )
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    report("onnxruntime", session.run(None, {"phonemes": unseen})[0])


def ship_tensorrt(folder: str) -> None:
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(f"{folder}/model.onnx"), parser.get_error(0)
    profile = builder.create_optimization_profile()
    profile.set_shape("phonemes", min=(1, 1), opt=(8, 30), max=(32, 200))
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    print(f"TensorRT: built {plan.nbytes:,} bytes for {network.get_output(0).shape}; not run.")


def ship_paddle(folder: str) -> None:
    spec = paddle.static.InputSpec([None, None], "int64", "phonemes")
    paddle.jit.save(PaddleModel(weights), f"{folder}/model", [spec])
    config = paddle.inference.Config(f"{folder}/model.json", f"{folder}/model.pdiparams")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    report("Paddle Inference", predictor.run([paddle.to_tensor(unseen)])[0].numpy())


def ship_tensorflow(folder: str) -> None:
    module = tf.Module()
    module.weights = {name: tf.Variable(weight) for name, weight in weights.items()}

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int64)])
    def serve(phonemes: tf.Tensor) -> tf.Tensor:
        return speak(tf.gather, module.weights, phonemes)

    module.serve = serve
    tf.saved_model.save(module, folder, serve)
    loaded = tf.saved_model.load(folder)
    report("SavedModel", loaded.serve(unseen).numpy())

    lite = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
    run = tf.lite.Interpreter(model_content=lite).get_signature_runner()
    report("TFLite", run(phonemes=unseen)["output_0"])


with tempfile.TemporaryDirectory() as folder:
    for ship in (ship_onnx, ship_tensorrt, ship_paddle, ship_tensorflow):
        ship(folder)
