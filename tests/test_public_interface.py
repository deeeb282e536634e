"""What has been released stays as it is."""

import dataclasses
import inspect

import pytest

import xops

FILTERS = "temperature=1.0, top_k=None, top_p=None, min_p=None"
ADJUSTING = (
    "prompt=None, generated=None, repetition_penalty=None, frequency_penalty=None, "
    "presence_penalty=None, bias=None, bitmask=None, no_repeat_ngram_size=None, "
    "min_tokens=None, stop_tokens=None"
)
OPS = {
    "expand": "(encodings, durations, *, max_len=None, axis=None, pad_value=0, "
    "return_lengths=False, check=True)",
    "scale_durations": "(durations, scale=1.0, *, rounding='half_even', min_duration=0, "
    "total=None, check=True)",
    "alignment": "(durations, *, max_len=None, dtype=None, check=True)",
    "pool_by_duration": "(frames, durations, *, axis=None, reduce='mean', ignore=None, check=True)",
    "gaussian_expand": "(encodings, durations, *, delta=0.1, max_len=None, axis=None, mask=None, "
    "return_lengths=False, check=True)",
    "monotonic_durations": "(scores, *, token_lengths=None, frame_lengths=None, check=True)",
    "strided_slice": "(x, axes, starts, ends, strides=None, *, copy=True)",
    "as_strided": "(x, shape, strides, offset=0, *, copy=True)",
    "select": "(x, dim, index, *, copy=True)",
    "categorical": "(*, logits=None, probs=None, seed=None, key=None, step=0, num_samples=None, "
    "replace=True, method='iid', temperature=1.0, top_k=None, top_p=None, min_p=None, "
    "return_logprobs=False, check=True)",
    "filter_logits": f"(logits, *, {FILTERS})",
    "adjust_logits": f"(logits, *, {ADJUSTING}, check=True)",
    "next_token": f"(logits, *, {ADJUSTING}, seed=None, key=None, step=None, {FILTERS}, "
    "top_logprobs=0, logprobs='raw', check=True)",
    "verify_draft": f"(logits, draft_tokens, *, draft_probs=None, {ADJUSTING}, seed=None, key=None, "
    f"step=None, {FILTERS}, return_logprobs=False, check=True)",
    "logprobs": f"(logits, tokens, *, {FILTERS}, return_entropy=False, check=True)",
}
MODULES = {
    "reference": OPS,
    "export": {
        "SliceSpec": "(input_shape, start, size, stride, output_shape)",
        "select_as_slice": "(shape, dim, index)",
        "strided_slice_as_slice": "(shape, axes, starts, ends, strides=None)",
        "tensorrt_slice": "(network, tensor, spec)",
        "onnx_slice": "(spec, dtype='float32')",
    },
    "interop": {
        "to": "(tree, framework=None, *, device=None, dtype=None, copy=None)",
        "wrap": "(fn)",
        "framework_of": "(x)",
        "device_of": "(x)",
        "shares_memory": "(a, b)",
        "synchronize": "(tree)",
    },
    "testing": {
        "crosscheck": "(op, candidate, *, framework='numpy', device='cpu', dtypes=None, "
        "trials=100, seed=0, skip=())",
    },
    "nn": {
        "LengthRegulator": "(max_len=None, *, axis=None, pad_value=0, return_lengths=False, "
        "rounding=None, min_duration=0, check=True)",
        "Sampler": "(*, temperature=1.0, top_k=None, top_p=None, min_p=None, num_samples=None, "
        "replace=True, method='iid', return_logprobs=False, check=True)",
    },
}


def signature(thing):
    parameters = list(
        inspect.signature(
            thing.__init__ if dataclasses.is_dataclass(thing) else thing
        ).parameters.values()
    )
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def test_the_top_level():
    assert set(xops.__all__) == {*OPS, *MODULES, "clear_cache", "warm_up"}
    public = {name for name in vars(xops) if not name.startswith("_")}
    assert public <= {*xops.__all__, "torch", "transformers"}
    assert signature(xops.warm_up) == "(op, *args, **options)"
    assert {name: signature(getattr(xops, name)) for name in OPS} == OPS


@pytest.mark.parametrize("name", MODULES)
def test_the_modules(name):
    module = getattr(xops, name)
    assert {entry: signature(getattr(module, entry)) for entry in module.__all__} == MODULES[name]
