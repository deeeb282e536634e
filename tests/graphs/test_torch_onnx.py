import io

import numpy as np
import pytest
import torch
from support import assert_same

import xops

pytestmark = pytest.mark.needs("onnx", "onnxruntime", "onnxscript")


class Regulator(torch.nn.Module):
    def forward(self, x, predicted):
        durations = xops.scale_durations(predicted, 1.5, min_duration=1)
        frames, lengths = xops.expand(x, durations, pad_value=-1, return_lengths=True)
        return (
            frames,
            lengths,
            xops.expand(x.transpose(1, 2), durations, axis=-1, max_len=9),
            xops.select(frames, 1, -1),
            xops.select(x, 1, -1),
            xops.strided_slice(x, [1, 2], [99999, 1], [-99999, None], [-2, 2]),
            xops.strided_slice(x, [1], [-60], [-70], [-1]),
            *(
                xops.scale_durations(predicted, 0.5, rounding=r)
                for r in ("half_up", "ceil", "cumulative")
            ),
        )


def example(batch, tokens):
    rng = np.random.default_rng(tokens)
    x = rng.normal(size=(batch, tokens, 4)).astype("f4")
    return torch.tensor(x), torch.tensor(rng.integers(0, 9, (batch, tokens)) / 2).float()


def test_export_gives_standard_operators_for_any_size():
    import onnxruntime

    model, sizes = Regulator().eval(), {0: "batch", 1: "tokens"}
    program = torch.onnx.export(model, example(2, 5), dynamic_shapes=(sizes, sizes), verbose=False)
    graph = program.model_proto.graph
    assert {node.domain for node in graph.node} == {""}
    assert not {"Loop", "Scan", "SequenceAt"} & {node.op_type for node in graph.node}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for shape in [(2, 5), (3, 11), (1, 1), (7, 2)]:
        x, predicted = example(*shape)
        outputs = session.run(None, {"x": x.numpy(), "predicted": predicted.numpy()})
        for got, expected in zip(outputs, model(x, predicted), strict=True):
            assert_same(got, expected.numpy())


def test_an_op_with_no_standard_form_says_so():
    class Soft(torch.nn.Module):
        def forward(self, x, d):
            return xops.gaussian_expand(x, d)

    with pytest.raises(Exception, match="no form in standard ONNX"):
        torch.onnx.export(Soft().eval(), example(2, 5), io.BytesIO(), verbose=False)
