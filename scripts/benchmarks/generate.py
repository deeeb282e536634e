"""Transformers' `generate` on distilgpt2, with its own sampler and with xops's."""

import functools
from collections.abc import Iterator
from typing import Any

from harness import native

import xops
from benchmarks.cases import Case, Entry, Settings, Target

_OPTIONS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2}


def cases(settings: Settings) -> Iterator[Case]:
    if "torch" not in settings.frameworks or not native.is_installed("transformers"):
        return
    from transformers import AutoModelForCausalLM

    (rows, tokens), torch = settings.shape or (16, 32), native.load("torch")
    prompts = torch.tensor([[464, 3290 + row, 318] for row in range(rows)])
    ids = native.tensor("torch", prompts.numpy(), settings.device)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(ids.device)

    def generate(**options: Any) -> Any:
        # With no end of text, each run makes the same number of tokens.
        usual = {"max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **usual, **options)

    def entries(name: str) -> Iterator[Entry]:
        if name == "torch":
            sampler = xops.transformers.Sampler(**_OPTIONS)
            yield Entry("xops", functools.partial(generate, logits_processor=[sampler]), "xops")
            yield Entry("do_sample=True", functools.partial(generate, do_sample=True, **_OPTIONS))
            yield Entry("the model alone, greedy", generate, "context")

    def is_right(text: Any) -> bool:
        return bool(text.shape == (rows, 3 + tokens) and (text[:, :3] == prompts.numpy()).all())

    title = f"generate, distilgpt2: {rows} texts of {tokens} tokens"
    targets = [Target("Transformers' sampling", 1)]
    yield Case(title, entries, is_right, targets=targets, calls=tokens, tokens=rows * tokens)
