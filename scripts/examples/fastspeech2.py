"""Transformers' FastSpeech2Conformer with xops as its length regulator."""

import timeit
from unittest import mock

import torch
from transformers import FastSpeech2ConformerConfig, FastSpeech2ConformerModel
from transformers.models.fastspeech2_conformer import modeling_fastspeech2_conformer as modeling

import xops


def length_regulator(
    encodings: torch.Tensor, durations: torch.Tensor, speaking_speed: float = 1.0
) -> torch.Tensor:
    if speaking_speed != 1:
        durations = xops.scale_durations(durations, speaking_speed)
    return xops.expand(encodings, durations)


torch.manual_seed(0)
sizes = {"hidden_size": 64, "encoder_layers": 1, "decoder_layers": 1}
sizes |= {f"{part}_linear_units": 64 for part in ("encoder", "decoder")}
sizes |= {f"{part}_predictor_channels": 32 for part in ("duration", "energy", "pitch")}
config = FastSpeech2ConformerConfig(**sizes, speech_decoder_postnet_units=32)
model = FastSpeech2ConformerModel(config).train()

durations = torch.randint(1, 8, (8, 30))
spectrogram = torch.randn(8, int(durations.sum(1).max()), config.num_mel_bins)
spectrogram[torch.arange(spectrogram.shape[1]) >= durations.sum(1, keepdim=True)] = -100
batch = {
    "input_ids": torch.randint(1, config.vocab_size, (8, 30)),
    "attention_mask": torch.ones(8, 30, dtype=torch.long),
    "spectrogram_labels": spectrogram,
    "duration_labels": durations,
    "pitch_labels": torch.randn(8, 30, 1),
    "energy_labels": torch.randn(8, 30, 1),
}


def step() -> list[torch.Tensor]:
    torch.manual_seed(1)  # The same dropout each time.
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    return [output.spectrogram, *(p.grad for p in model.parameters() if p.grad is not None)]


expected, before = step(), min(timeit.repeat(step, number=1, repeat=5))
with mock.patch.object(modeling, "length_regulator", length_regulator):
    got, after = step(), min(timeit.repeat(step, number=1, repeat=5))

assert torch.equal(got[0], expected[0])
torch.testing.assert_close(got[1:], expected[1:])
print(f"The spectrogram is identical, and {len(got) - 1} gradients agree.")
print(f"A training step took {before * 1e3:.0f} ms before, and {after * 1e3:.0f} ms with xops.")
