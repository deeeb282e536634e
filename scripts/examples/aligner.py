"""Trains a small aligner with no duration labels, and then speaks with what it has learnt.

Each step scores every frame under every phoneme, searches for the best alignment, pools the pitch
by it, fits the duration and pitch predictors, and expands the phonemes to rebuild the frames.
"""

import torch
from torch import Tensor, nn

import xops

torch.manual_seed(0)
PHONEMES, MELS, BATCH, TOKENS = 12, 16, 16, 24

# A toy language: each phoneme has its own spectrum, pitch and usual length, and none repeats.
spectra, pitches = torch.randn(PHONEMES, MELS), 1 + torch.rand(PHONEMES)
usual = torch.randint(3, 10, (PHONEMES,))
phonemes = torch.randint(1, PHONEMES, (BATCH, TOKENS)).cumsum(1) % PHONEMES
token_lengths = torch.randint(TOKENS // 2, TOKENS + 1, (BATCH,))
is_token = torch.arange(TOKENS) < token_lengths[:, None]
truth = (usual[phonemes] + torch.randint(-1, 2, (BATCH, TOKENS))) * is_token
mel, frame_lengths = xops.expand(spectra[phonemes], truth, return_lengths=True)
mel += 0.3 * torch.randn_like(mel)
is_frame = torch.arange(mel.shape[1]) < frame_lengths[:, None]
# A fifth of the frames are unvoiced, and have a pitch of 0.
pitch = xops.expand(pitches[phonemes], truth) * (torch.rand(is_frame.shape) > 0.2)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.spectrum = nn.Parameter(torch.zeros(PHONEMES, MELS))
        self.log_duration = nn.Parameter(torch.zeros(PHONEMES))
        self.pitch = nn.Parameter(torch.zeros(PHONEMES))

    def align(self, prior: float) -> Tensor:
        scores = -0.5 * torch.cdist(mel, self.spectrum[phonemes]).square()  # (B, L, T)
        # Until the spectra mean something, a prior keeps the path near the diagonal.
        frames = torch.arange(mel.shape[1])[:, None] / frame_lengths[:, None, None]
        tokens = (torch.arange(TOKENS) + 0.5) / token_lengths[:, None, None]
        return xops.monotonic_durations(
            scores - prior * (frames - tokens).square(),
            token_lengths=token_lengths,
            frame_lengths=frame_lengths,
        )

    def loss(self, durations: Tensor) -> Tensor:
        rebuilt = xops.expand(self.spectrum[phonemes], durations, max_len=mel.shape[1])
        token_pitch = xops.pool_by_duration(pitch, durations, ignore=0)
        return (
            (rebuilt - mel)[is_frame].square().sum(-1).mean()
            + (self.log_duration[phonemes][is_token] - durations[is_token].log()).square().mean()
            + (self.pitch[phonemes] - token_pitch)[token_pitch > 0].square().mean()
        )


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
for step in range(60):
    optimizer.zero_grad()
    model.loss(model.align(prior=300 * 0.8**step)).backward()
    optimizer.step()

with torch.no_grad():
    recovered = (model.align(prior=0) == truth)[is_token].float().mean()
    predicted = xops.scale_durations(model.log_duration.exp()[phonemes] * is_token)
    spoken = xops.expand(model.spectrum[phonemes], predicted)
    assert torch.equal(predicted, usual[phonemes] * is_token)
    torch.testing.assert_close(model.pitch, pitches, rtol=0, atol=0.01)
    torch.testing.assert_close(spoken, xops.expand(spectra[phonemes], predicted), rtol=0, atol=0.15)
print(f"The search recovered {recovered:.1%} of {is_token.sum()} durations exactly.")
print("The predictors learnt each phoneme's usual length and its pitch.")
