"""xops's sampler as one argument to Transformers' `generate`. This module imports Transformers."""

import inspect
import math
import sys
from typing import Any, NamedTuple

from transformers import LogitsProcessor, LogitsProcessorList

from interop._extend import Tensor
from xops._sampling.decode import next_token
from xops._sampling.penalties import BANS, PENALTIES

__all__ = ["Sampler"]


class _Text(NamedTuple):
    prompt: Tensor
    """With -1 for its padding."""
    ids: Tensor
    """All that the last call was given."""

    def leads_to(self, ids: Tensor) -> bool:
        """Assisted generation goes back to an earlier token, so `ids` may be the shorter."""
        known = ids.shape[1] - 1
        if known < self.prompt.shape[1] or ids.device != self.ids.device:
            return False
        return bool(self.ids[:, :known].equal(ids[:, :known]))


class Sampler(LogitsProcessor):
    """Draws with `xops.next_token`, and leaves only the drawn class finite.

    Use it as `model.generate(..., do_sample=False, logits_processor=[Sampler(top_p=0.9)])`. It
    finds the prompt and the generated tokens itself, so one serves any number of calls.

    Args:
        pad_token_id: What the prompts are padded with, on either side. Padding is not penalised.
        **options: Those of `next_token`, but for `prompt`, `generated` and `step`.
    """

    def __init__(self, *, pad_token_id: int | None = None, **options: Any) -> None:
        if own := sorted(options.keys() & {"prompt", "generated", "step"}):
            raise TypeError(f"{own[0]} was given, but Sampler finds it itself. Leave it out.")
        inspect.signature(next_token).bind(None, **options)
        self._pad_token_id = pad_token_id
        self._options: dict[str, Any] = options | {"logprobs": None, "top_logprobs": 0}
        self._needs_history = any(options.get(name) is not None for name in PENALTIES + BANS)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # The ids alone cannot tell a text that goes on from one that is fed back as a new prompt.
        # But each `generate` calls its processors from a list of its own, which can hold its text.
        caller = sys._getframe(1).f_locals.get("self")
        prompt = self._prompt(
            input_ids, caller if isinstance(caller, LogitsProcessorList) else self
        )
        generated = input_ids[:, prompt.shape[1] :]
        history = {"prompt": prompt, "generated": generated} if self._needs_history else {}
        token = next_token(scores, step=generated.shape[1], **history, **self._options).token
        return scores.new_full(scores.shape, -math.inf).scatter_(1, token.clamp(min=0)[:, None], 0)

    def _prompt(self, ids: Tensor, owner: object) -> Tensor:
        texts: dict[int, _Text] = vars(owner).setdefault("_xops_texts", {})
        text = texts.get(id(self))
        prompt = text.prompt if text is not None and text.leads_to(ids) else self._unpadded(ids)
        texts[id(self)] = _Text(prompt, ids.clone())
        return prompt

    def _unpadded(self, ids: Tensor) -> Tensor:
        """The same id inside a prompt is a token: many models pad with their end of text."""
        if self._pad_token_id is None:
            return ids.clone()
        so_far = (ids != self._pad_token_id).cumsum(1)
        is_outside = (ids == self._pad_token_id) & ((so_far == 0) | (so_far == so_far[:, -1:]))
        return ids.masked_fill(is_outside, -1)
