"""The calls whose results lie in this folder. Never change a case: add one.

`python released_cases.py` writes the files of the cases that have none. The draws and the first ten
programs were written by commit 67e9328.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

import xops

HERE = Path(__file__).parent

_ROWS = {
    "seed": [0, 1, -1, 2**63, 2**40, 7],
    "step": [0, 1, 2, 3, 2**33, 5],
    "temperature": [1, 0, 0.5, 1.3, 1, 2],
    "top_k": [0, 5, 50, 300, 4000, 0],
    "top_p": [1, 0.9, 0.8, 1, 0.95, 0.3],
    "min_p": [0, 0, 0.01, 0.1, 0, 0],
}

# name: (the input's name, classes, dtype, options)
DRAWS = {
    "few classes": ("logits", 20, "f4", {}),
    "blocks": ("logits", 300, "f4", {}),
    "long rows": ("logits", 9001, "f4", {}),
    "bfloat16": ("logits", 9001, ml_dtypes.bfloat16, {"top_k": 40}),
    "float16": ("logits", 300, "f2", {"temperature": 0.7}),
    "float64": ("logits", 300, "f8", {"min_p": 0.05}),
    "greedy": ("logits", 300, "f4", {"temperature": 0}),
    "key": ("logits", 300, "f4", {"seed": None, "key": np.array([3, 4], "u4")}),
    "a key for each row": (
        "logits",
        300,
        "f4",
        {"seed": None, "key": np.arange(24, dtype="u4").reshape(6, 4)},
    ),
    "top-k with top-p": ("logits", 9001, "f4", {"top_k": 50, "top_p": 0.9}),
    "top-k past the candidates": ("logits", 9001, "f4", {"top_k": 2000}),
    "top-p": ("logits", 9001, "f4", {"top_p": 0.2}),
    "options for each row": ("logits", 9001, "f4", _ROWS),
    "weights": ("probs", 300, "f4", {}),
    "counts": ("probs", 300, "i4", {"temperature": 0.8, "top_p": 0.7}),
    "a few draws": ("logits", 300, "f4", {"num_samples": 3}),
    "many draws": ("probs", 300, "f4", {"num_samples": 40}),
    "stratified": ("logits", 300, "f4", {"num_samples": 9, "method": "stratified", "top_k": 30}),
    "systematic": ("probs", 300, "f4", {"num_samples": 9, "method": "systematic"}),
    "without replacement": ("logits", 300, "f4", {"num_samples": 4, "replace": False}),
    "most of the classes": ("probs", 20, "f4", {"num_samples": 9, "replace": False}),
    "log-probabilities": ("logits", 300, "f4", {"top_k": 9, "return_logprobs": True}),
}


def draws(name, convert=lambda x: x):
    kind, classes, dtype, options = DRAWS[name]
    # Only the legacy generator's stream is frozen across NumPy's versions.
    logits = np.random.RandomState(classes).standard_normal((6, classes)) * 2
    x = convert((logits if kind == "logits" else np.exp(logits) * 9).astype(dtype))
    found = []
    for i in range(8):
        given = {"seed": 2**35 * i + 11, "step": i, **options}
        given["step"] = np.add(options.get("step", 0), i).tolist()
        samples = xops.categorical(**{kind: x}, **given)
        found.append((samples[0] if options.get("return_logprobs") else samples).tolist())
    return found


X = np.random.RandomState(0).standard_normal((2, 3, 4)).astype("f4")
DURATIONS = np.array([[2, 0, 1], [1, 3, 0]])

# `m` is xops, or its reference.
PROGRAMS = {
    "expand": lambda m, x, d: m.expand(x, d, pad_value=-1.0, return_lengths=True),
    "scale_durations": lambda m, x, d: [
        m.scale_durations(d, 1.5, rounding="half_up", min_duration=2)
    ],
    "alignment": lambda m, x, d: [m.alignment(d, max_len=5, dtype="float16")],
    "pool_by_duration": lambda m, x, d: [
        m.pool_by_duration(x, d, axis=-1, reduce="sum"),
        m.pool_by_duration(x, d, ignore=float(X[0, 0, 0])),
    ],
    "gaussian_expand": lambda m, x, d: [m.gaussian_expand(x, d, delta=0.3, max_len=5, mask=d != 3)],
    "strided_slice": lambda m, x, d: [m.strided_slice(x, [1, 2], [1, None], [9, None], [1, -2])],
    "as_strided": lambda m, x, d: [m.as_strided(x, (3, 4), (2, 1), 1)],
    "select": lambda m, x, d: [m.select(x, -1, -2)],
    "categorical": lambda m, x, d: m.categorical(
        logits=x, seed=d, step=3, num_samples=2, temperature=0.7, top_k=3, return_logprobs=True
    ),
    "filter_logits": lambda m, x, d: [m.filter_logits(x, temperature=0.5, top_p=0.8, min_p=0.1)],
    "monotonic_durations": lambda m, x, d: [
        m.monotonic_durations(x.mT, token_lengths=d[:, 0] + 1, frame_lengths=[4, 3])
    ],
    "adjust_logits": lambda m, x, d: [m.adjust_logits(x, **_request(d), bias=x[0, 0])],
    "next_token": lambda m, x, d: m.next_token(
        x, **_request(d), bias={2: 1.5}, seed=d, step=3, top_k=3, top_p=0.9, top_logprobs=2
    ),
    "verify_draft": lambda m, x, d: m.verify_draft(
        x, d[:, :2], draft_probs=x[:, 1:].exp(), seed=[5, 6], step=2, temperature=0.7, top_k=3
    ),
}


def _request(d):
    amounts = {"repetition_penalty": 1.3, "frequency_penalty": 0.25, "presence_penalty": [0, 1, 2]}
    return {"prompt": d[..., None], "generated": d[..., None] - 1, "bitmask": [0b1101], **amounts}


def outcome(fn):
    """The results of `fn(x, durations)` on torch tensors, and then their gradient."""
    import torch

    x = torch.tensor(X, requires_grad=True)
    results = list(fn(x, torch.tensor(DURATIONS)))
    losses = [r.nan_to_num(0, 0, 0).square().sum() for r in results if r.requires_grad]
    results += torch.autograd.grad(sum(losses), x) if losses else []
    return [result.tolist() for result in results]


def stored(name):
    return json.loads((HERE / f"{name}.json").read_text())


def _write():
    import torch

    class Program(torch.nn.Module):
        def forward(self, x, d):
            return list(PROGRAMS[name](xops, x, d))

    outcomes, drawn = stored("programs"), stored("draws")
    drawn |= {name: draws(name) for name in DRAWS if name not in drawn}
    for name in [name for name in PROGRAMS if name not in outcomes]:
        program = torch.export.export(Program(), (torch.tensor(X), torch.tensor(DURATIONS)))
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, HERE / "programs" / f"{name}.pt2")
        outcomes[name] = outcome(program.module())
    for file, content in [("programs", outcomes), ("draws", drawn)]:
        lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in content.items()]
        (HERE / f"{file}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    _write()
