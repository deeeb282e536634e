"""After `warm_up`, no smaller call compiles."""

import numpy as np
import pytest
from harness import native
from harness.machine import compiles
from support import tensor

import xops
from interop import _cpu, _device
from interop._rehearsal import Rehearsal

pytestmark = pytest.mark.needs("torch")


def ones(*shape, gradient=False):
    return tensor("torch", np.ones(shape, "f4")).requires_grad_(gradient)


def integers(rng, below, *shape):
    return tensor("torch", rng.integers(0, below, shape))


def durations(rng, b, t, n):
    """They add up to `n` in the first row, sometimes all in one token."""
    counts = rng.multinomial(n, np.eye(t)[0] if rng.random() < 0.5 else np.ones(t) / t, b)
    return tensor("torch", counts)


def request(rng, b, n):
    return {
        "prompt": [[1] * int(k) for k in [n * 30, *rng.integers(0, n * 30, b - 1)]],
        "generated": [[2] * n * 9] * b,
        "repetition_penalty": [1.1] * b,
        "bias": [dict.fromkeys(range(n * 4), 1.0), *[None] * (b - 1)],
        "seed": [None if rng.random() < 0.2 else 7 for _ in range(b)],
        "top_k": rng.choice([0, 5, 5, 5, 80], b).tolist(),
    }


def on_device(rng, b, t, n):
    histories = {"prompt": integers(rng, 9, b, t * 9), "generated": integers(rng, 9, b, n)}
    return histories | {"presence_penalty": ones(b)}


# From a generator, B, T and L to a call's arguments.
CALLS = {
    "expand": lambda r, b, t, n: ((ones(b, t, 3, gradient=True), durations(r, b, t, n)), {}),
    "expand (B, C, T)": lambda r, b, t, n: ((ones(b, 3, t), durations(r, b, t, n)), {"axis": -1}),
    "expand (one duration)": lambda r, b, t, n: ((ones(b, t), 2), {"axis": 1, "max_len": n}),
    "pool_by_duration": lambda r, b, t, n: ((ones(b, n, gradient=True), durations(r, b, t, n)), {}),
    "alignment": lambda r, b, t, n: ((durations(r, b, t, n),), {}),
    "gaussian_expand": lambda r, b, t, n: ((ones(b, t, 2), durations(r, b, t, n)), {}),
    "scale_durations": lambda r, b, t, n: ((ones(b, t), ones(b)), {}),
    "monotonic_durations": lambda r, b, t, n: ((ones(b, n, t),), {"check": False}),
    "categorical": lambda r, b, t, n: ((), {"logits": ones(b, 9) * 2, "return_logprobs": True}),
    "categorical (top-k)": lambda r, b, t, n: ((), {"logits": ones(1, 70) * 2, "top_k": 99 // b}),
    "categorical (B, K, V)": lambda r, b, t, n: (
        (),
        {"logits": ones(b, 2, 9) * 2, "temperature": np.ones((b, 1))},
    ),
    "filter_logits": lambda r, b, t, n: ((ones(b, 9, gradient=True),), {"top_k": min(t, 8)}),
    "adjust_logits": lambda r, b, t, n: ((ones(b, 9),), on_device(r, b, t, n)),
    "next_token": lambda r, b, t, n: ((ones(b, 100),), request(r, b, n)),
    "verify_draft": lambda r, b, t, n: (
        (ones(b, t // 4 + 1, 9), integers(r, 9, b, t // 4)),
        {"seed": 1},
    ),
    "verify_draft (a request's options)": lambda r, b, t, n: (
        (ones(b, t // 4 + 1, 9), integers(r, 9, b, t // 4)),
        {
            "seed": 1,
            "generated": [[1] * n] * b,
            "stop_tokens": [[8] * t] * b,
            "return_logprobs": True,
        }
        | {"bitmask": tensor("torch", np.full((b, t // 4 + 1, 1), 255, "i4"))},
    ),
    "next_token (top_logprobs)": lambda r, b, t, n: (
        (ones(b, 100),),
        {"top_logprobs": [n * 3] * b},
    ),
    "logprobs": lambda r, b, t, n: ((ones(b, 9, gradient=True), integers(r, 9, b, t)), {}),
    "scale_durations (total)": lambda r, b, t, n: ((ones(b, t),), {"total": integers(r, 9, b)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_names_every_program_of_a_smaller_call(path, monkeypatch, name):
    """To compile all of them would take minutes, so only those of a few calls are compiled."""
    op, rng, named, used = getattr(xops, name.split()[0]), np.random.default_rng(0), set(), set()
    monkeypatch.setattr(Rehearsal, "compile", lambda self, programs: named.update(programs) or ())
    args, options = CALLS[name](rng, 5, 12, 24)
    assert xops.warm_up(op, *args, **options) == len(named)

    on_host, on_a_device = _cpu.program, _device.program_for
    monkeypatch.setattr(_cpu, "program", lambda *key: used.add(key) or on_host(*key))
    monkeypatch.setattr(
        _device, "program_for", lambda key, *a: used.add(key) or on_a_device(key, *a)
    )
    for sizes in [(1, 1, 1), (3, 7, 23), (4, 8, 16)]:
        args, options = CALLS[name](rng, *sizes)
        result = op(*args, **options)
        if args and args[0].requires_grad:
            result.backward(result.detach().clone())
    assert used and used <= named


def test_no_smaller_call_compiles_and_no_generator_advances(path):
    torch, x = native.load("torch"), ones(3, 7) * 2
    generator = torch.Generator().manual_seed(0)
    states = generator.get_state(), torch.get_rng_state()
    assert xops.warm_up(xops.categorical, logits=x, seed=generator) >= 3
    xops.warm_up(xops.categorical, logits=x)
    assert generator.get_state().equal(states[0]) and torch.get_rng_state().equal(states[1])
    with compiles() as seen:
        for rows in (1, 2, 3):
            xops.categorical(logits=x[:rows], seed=generator), xops.categorical(logits=x[:rows])
    assert not seen


@pytest.mark.host_only
def test_what_it_refuses():
    with pytest.raises(TypeError, match="call it once instead"):
        xops.warm_up(xops.select, np.ones(3), 0, 0)
    with pytest.raises(ValueError, match="expected the same batch"):
        xops.warm_up(xops.expand, np.ones((2, 3)), np.ones((3, 3), int))
    with pytest.raises(ValueError, match="temperature has shape"):
        xops.warm_up(xops.categorical, logits=np.ones((2, 3)), temperature=[1, 1, 1])
