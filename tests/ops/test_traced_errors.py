"""What the host can see is refused under a JAX trace too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops

pytestmark = pytest.mark.host_only

SCORES = np.zeros((2, 5, 3), "f4")

CASES = {
    "3 frames for 5 tokens": lambda x: xops.monotonic_durations(x.mT),
    r"token_lengths\[1\] is 9": lambda x: xops.monotonic_durations(x, token_lengths=[1, 9]),
    "Row 1 of scores has 2 frames": lambda x: xops.monotonic_durations(x, frame_lengths=[5, 2]),
    r"frame_lengths\[0\] is 6": lambda x: xops.monotonic_durations(
        x, token_lengths=x[:, 0, 0] + 1, frame_lengths=[6, 2]
    ),
    r"scale\[1\] is -1": lambda x: xops.scale_durations(x[0, :2], [1, -1]),
    r"durations\[1\] is -2": lambda x: xops.scale_durations([1, -2], x[0, 0, 0]),
    r"durations\[0, 1\] is -2": lambda x: xops.expand(x[:1, :2], [[1, -2]]),
    "3 classes, fewer than the 4": lambda x: xops.categorical(
        logits=x, seed=0, num_samples=4, replace=False
    ),
    "0 classes": lambda x: xops.categorical(logits=x[..., :0], seed=0),
    "Row 1 of logits holds NaN": lambda x: xops.categorical(
        logits=np.array([[0, 1], [np.nan, 1]]), seed=x[0, 0, 0].astype(int)
    ),
    "logits holds NaN": lambda x: xops.next_token([np.nan, 1], seed=x[0, 0, 0].astype(int)).token,
    "its own draft, 0, no weight": lambda x: xops.verify_draft(
        x[0, :2], [0], draft_probs=[[0, 1, 1]], seed=0
    )[0],
    "with no history": lambda x: xops.adjust_logits(x, presence_penalty=1),
}


@pytest.mark.parametrize("words", CASES)
@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_it_raises(transform, words):
    with pytest.raises(ValueError, match=words):
        transform(lambda x: CASES[words](x).sum() + x.sum())(SCORES)


def test_unless_unchecked_or_traced():
    unchecked = jax.jit(lambda x: xops.monotonic_durations(x.mT, check=False))
    assert not unchecked(SCORES).any()
    search = jax.jit(
        lambda x, t: xops.monotonic_durations(x, token_lengths=t, frame_lengths=[2, 0])
    )
    assert search(SCORES, jnp.array([2, 1])).tolist() == [[1, 1, 0], [0, 0, 0]]
