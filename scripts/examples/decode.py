"""Serves requests that join and leave a batch, each with its own options, and then speculates.

It downloads distilbert/distilgpt2, and needs torch and transformers.
"""

import dataclasses
import functools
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


# Speculative decoding. The drafter guesses that the text goes on as it did after the same token.
def guess(text: list[int], count: int) -> list[int]:
    earlier = [i for i, token in enumerate(text[:-1]) if token == text[-1]]
    return text[earlier[-1] + 1 :][:count] if earlier else []


def verify(op: Any, logits: torch.Tensor, drafts: list[int], generated: list[int]) -> Any:
    history = {"prompt": prompt, "generated": generated, "stop_tokens": tokenizer.eos_token_id}
    return op(logits, drafts, **history, repetition_penalty=1.05, temperature=0, seed=0)


prompt, most_drafts, length = tokenizer("one, two, three, one, two, three, one").input_ids, 2, 16
largest = torch.zeros(most_drafts + 1, model.config.vocab_size), [0] * most_drafts, [0] * length
verify(functools.partial(xops.warm_up, xops.verify_draft), *largest)

text: list[int] = []
passes = 0
while len(text) < length and tokenizer.eos_token_id not in text:
    drafts = guess(prompt + text, most_drafts)
    logits = model(torch.tensor([prompt + text + drafts])).logits[0, -len(drafts) - 1 :]
    tokens, count = verify(xops.verify_draft, logits, drafts, text)
    text, passes = text + tokens[:count].tolist(), passes + 1

usual = model.generate(torch.tensor([prompt]), repetition_penalty=1.05, max_new_tokens=len(text))
assert usual[0].tolist() == prompt + text
print(f"Speculation gave generate's {len(text)} tokens in {passes} passes of the model.")
