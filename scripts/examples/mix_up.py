"""What happens when probabilities reach a sampler that expects logits. Needs torch, TensorFlow."""

import warnings

import numpy as np
import tensorflow as tf
import torch

import xops

DRAWS = 20_000
logits = np.tile(np.array([10] + [1e-4] * 135, np.float32), (50, 1))
probs = torch.tensor(logits).softmax(-1).numpy()

torch.manual_seed(0)
tf.random.set_seed(0)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    draws = {
        "torch.multinomial(probs)": torch.multinomial(torch.tensor(probs), DRAWS, True),
        "tf.random.categorical(probs)": tf.random.categorical(probs, DRAWS),
        "xops.categorical(probs=probs)": xops.categorical(probs=probs, num_samples=DRAWS, seed=0),
        "xops.categorical(logits=probs)": xops.categorical(logits=probs, num_samples=DRAWS, seed=0),
    }
for call, samples in draws.items():
    print(f"{call:32} gives class 0 in {np.mean(np.asarray(samples) == 0):.1%} of draws")
print("xops warned:", caught[-1].message)
