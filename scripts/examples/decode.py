"""Decodes with distilbert/distilgpt2, which it downloads. Needs torch and transformers."""

import timeit
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import xops

torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
prompts = torch.tensor(tokenizer(["The old lighthouse keeper", "My favourite recipe is"]).input_ids)
STEPS = 12


def decode(tokens: torch.Tensor, **options: Any) -> torch.Tensor:
    cache, latest = None, tokens
    for step in range(STEPS):
        output = model(latest, past_key_values=cache, use_cache=True)
        latest = xops.categorical(logits=output.logits[:, -1], step=step, **options)[:, None]
        cache, tokens = output.past_key_values, torch.cat([tokens, latest], 1)
    return tokens


greedy = decode(prompts, temperature=0)
settings = {"do_sample": False, "max_new_tokens": STEPS, "pad_token_id": tokenizer.eos_token_id}
assert torch.equal(
    greedy, model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
)
print("Greedy, the same as generate:", repr(tokenizer.decode(greedy[0])))

filters: dict[str, Any] = {"top_k": 50, "top_p": 0.9}
together = decode(prompts, seed=[7, 8], temperature=[0.8, 1.2], **filters)
assert torch.equal(together[1], decode(prompts[1:], seed=[8], temperature=[1.2], **filters)[0])
print("Seeded, the same alone and in a batch:", repr(tokenizer.decode(together[1])))

logits = model(together).logits.flatten(0, 1)
samplers = {
    "xops": lambda: xops.categorical(logits=logits),
    "xops with top-k and top-p": lambda: xops.categorical(logits=logits, **filters),
    "torch.multinomial": lambda: torch.multinomial(logits.softmax(-1), 1),
}
for name, sampler in samplers.items():
    seconds = min(timeit.repeat(sampler, number=1, repeat=5))
    print(f"{name} took {seconds * 1e3:.2f} ms on these {tuple(logits.shape)} logits.")
