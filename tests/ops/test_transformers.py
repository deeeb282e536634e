"""`xops.transformers.Sampler` inside `generate`, on distilgpt2."""

import numpy as np
import pytest
from harness import native
from harness.fitness import fit

import xops

pytestmark = [pytest.mark.needs("torch", "transformers"), pytest.mark.host_only]

PAD = 50256
BANS = {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2}
PROMPTS = [[464, 3290, 318, 262, 3290], [40, 588]]


@pytest.fixture(scope="module")
def generate():
    from transformers import AutoModelForCausalLM

    torch = native.load("torch")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()

    def run(prompts, sampler=None, tokens=8, **options):
        width = max(map(len, prompts))
        ids = torch.tensor([[PAD] * (width - len(row)) + row for row in prompts])
        options = {"do_sample": False, "logits_processor": [sampler] if sampler else None} | options
        found = model.generate(
            ids, attention_mask=ids != PAD, max_new_tokens=tokens, pad_token_id=PAD, **options
        )
        return found if "output_scores" in options else found[:, width:].tolist()

    return run


def test_greedy_equals_transformers_on_padded_batches_again_and_again(generate):
    sampler = xops.transformers.Sampler(temperature=0, pad_token_id=PAD, **BANS)
    for prompts in (PROMPTS, PROMPTS[::-1], PROMPTS[1:]):
        assert generate(prompts, sampler) == [generate([row], **BANS)[0] for row in prompts]
    assert generate(PROMPTS[:1], sampler, prompt_lookup_num_tokens=3) == generate(
        PROMPTS[:1], **BANS
    )


def test_a_text_that_is_fed_back_is_a_new_prompt(generate):
    options = {"seed": 3, "top_k": 20, "frequency_penalty": 9.0}
    sampler = xops.transformers.Sampler(**options)
    (first,) = generate(PROMPTS[1:], sampler)
    longer = [PROMPTS[1] + first]
    assert generate(longer, sampler) == generate(longer, xops.transformers.Sampler(**options))
    assert generate(PROMPTS[1:], sampler) == [first]


def test_it_draws_from_transformers_distribution(generate):
    options = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, **BANS}
    found = generate(
        PROMPTS[:1],
        tokens=1,
        do_sample=True,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    sampler, ids = xops.transformers.Sampler(**options), found.sequences[:, :-1].expand(64, -1)
    native.load("torch").manual_seed(0)
    drawn = [sampler(ids, found.logits[0].expand(64, -1)) for _ in range(30)]
    assert all((scores.isfinite().sum(1) == 1).all() for scores in drawn)
    tokens = np.concatenate([scores.argmax(1) for scores in drawn])
    assert fit(tokens, found.scores[0][0].double().softmax(0).numpy()) > 1e-4


def test_in_a_loop_of_ones_own_padding_is_no_token():
    torch = native.load("torch")
    options = {"repetition_penalty": 9.0, "min_tokens": 1, "stop_tokens": 1, "pad_token_id": 0}
    sampler = xops.transformers.Sampler(temperature=0, **options)
    ids, scores = (
        torch.tensor([[0, 0, 2], [2, 0, 2], [2, 2, 0]]),
        torch.tensor([[5.0, 6, 0, 4]] * 3),
    )
    first = sampler(ids, scores).argmax(1)
    assert first.tolist() == [0, 3, 0]
    assert sampler(torch.cat([ids, first[:, None]], 1), scores).argmax(1).tolist() == [1, 1, 1]
    assert sampler(ids, scores).argmax(1).equal(first)


def test_what_it_refuses():
    with pytest.raises(TypeError, match="finds it itself"):
        xops.transformers.Sampler(prompt=[1])
    with pytest.raises(TypeError, match="topk"):
        xops.transformers.Sampler(topk=1)
