"""Serves requests that join and leave a batch, each with its own options.

It downloads distilbert/distilgpt2, and needs torch and transformers.
"""

import dataclasses
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import xops

torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()

DEFAULTS = {
    "seed": 0,
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "bias": {},
}


@dataclasses.dataclass
class Request:
    text: str
    arrives: int
    length: int
    options: dict[str, Any]
    tokens: list[int] = dataclasses.field(default_factory=list)
    cache: Any = None

    @property
    def prompt(self) -> list[int]:
        return tokenizer(self.text).input_ids

    def next_logits(self) -> torch.Tensor:
        """A real server batches the model too, with paged attention."""
        output = model(torch.tensor([self.tokens[-1:] or self.prompt]), past_key_values=self.cache)
        self.cache = output.past_key_values
        return output.logits[0, -1]


def sample(logits: torch.Tensor, batch: list[Request]) -> list[int]:
    """The whole sampler: each option is a list with a value for each request."""
    options: dict[str, Any] = {
        name: [(DEFAULTS | r.options)[name] for r in batch] for name in DEFAULTS
    }
    return xops.next_token(
        logits,
        prompt=[r.prompt for r in batch],
        generated=[r.tokens for r in batch],
        step=[len(r.tokens) for r in batch],
        logprobs=None,
        **options,
    ).token.tolist()


no_newlines = {tokenizer.convert_tokens_to_ids(word): -100 for word in ("Ċ", "ĊĊ")}
requests = [
    Request("The old lighthouse keeper", 0, 16, {"temperature": 0, "repetition_penalty": 1.3}),
    Request("My favourite recipe is", 0, 8, {"seed": 7, "temperature": 0.8, "top_k": 50}),
    Request("Once upon a time", 3, 14, {"seed": 8, "top_p": 0.9, "frequency_penalty": 0.5}),
    Request("The best way to learn is", 10, 10, {"seed": 9, "top_k": 9, "bias": no_newlines}),
]

sizes = []
for now in range(max(r.arrives + r.length for r in requests)):
    batch = [r for r in requests if r.arrives <= now and len(r.tokens) < r.length]
    logits = torch.stack([r.next_logits() for r in batch])
    for request, row, token in zip(batch, logits, sample(logits, batch), strict=True):
        assert sample(row[None], [request]) == [token]
        request.tokens.append(token)
    sizes.append(len(batch))

for request in requests:
    print(repr(request.text + tokenizer.decode(request.tokens)))
print(f"In batches of {sizes}, each request got the tokens that it gets alone.")

greedy = requests[0]
usual = model.generate(
    **tokenizer(greedy.text, return_tensors="pt"),
    do_sample=False,
    repetition_penalty=greedy.options["repetition_penalty"],
    max_new_tokens=greedy.length,
    pad_token_id=tokenizer.eos_token_id,
)
assert usual[0].tolist() == greedy.prompt + greedy.tokens
print("Greedy decoding with a repetition penalty is the same as generate's.")
