import re

import pytest
from support import run


@pytest.mark.script
@pytest.mark.slow
@pytest.mark.needs("torch", "paddle", "tensorflow", "onnxruntime", "onnxscript", "tensorrt_rtx")
def test_the_example_ships_every_format():
    said = run("scripts/examples/deploy.py", uses_tensorflows_xla=True)
    ran = re.findall(r"([\w ]+): \(3, 17\) phonemes became", said)
    assert ran == ["onnxruntime", "Paddle Inference", "SavedModel", "TFLite"]
    assert re.search(r"TensorRT: built [\d,]+ bytes for \(-1, -1, 8\)", said)
