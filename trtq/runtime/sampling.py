"""Choosing each row's next token from its logits."""

import random
from collections.abc import Collection, Sequence
from typing import Annotated

import torch
from pydantic import Field

from trtq.core.schema import Schema

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_COLDEST = 1e-5  # below this, a temperature means greedy


class Sampling(Schema):
    """Greedy by default. With `top_k` or `top_p` alone, the temperature is 1."""

    max_tokens: Annotated[int, Field(ge=1, strict=True)] = 128
    min_length: Annotated[int, Field(ge=0)] = 0  # no end token before so many
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=0)] = 0  # 0: no limit
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    seed: Annotated[int, Field(ge=0)] | None = None
    stop_words: Annotated[
        tuple[Annotated[str, Field(max_length=256)], ...], Field(max_length=64)
    ] = ()


class Sampler:
    """One request's settings and history. Its choices do not depend on any other request."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], end_ids: Collection[int]) -> None:
        self.settings, self.end_ids, self._prompt = settings, end_ids, prompt
        narrowed = settings.top_k or settings.top_p < 1
        temperature = (
            float(bool(narrowed)) if settings.temperature is None else settings.temperature
        )
        self.temperature = temperature if temperature >= _COLDEST else 0.0
        self.random = random.Random(settings.seed)
        self._length = 0
        # By token: how often it was generated, and whether the prompt or the output has it.
        self._history: tuple[torch.Tensor, torch.Tensor] | None = None

    def adjust(self, logits: torch.Tensor) -> None:
        """Apply the penalties and the least length, in place."""
        settings = self.settings
        if (
            settings.repetition_penalty != 1
            or settings.frequency_penalty
            or settings.presence_penalty
        ):
            if self._history is None:
                self._history = torch.zeros_like(logits), torch.zeros_like(logits, dtype=torch.bool)
                self._history[1][list(self._prompt)] = True
            (counts, seen), factor = self._history, settings.repetition_penalty
            logits.copy_(
                torch.where(logits < 0, logits * factor, logits / factor).where(seen, logits)
            )
            logits -= counts * settings.frequency_penalty + (counts > 0) * settings.presence_penalty
        if self._length < settings.min_length:
            logits[[token for token in self.end_ids if 0 <= token < len(logits)]] = -torch.inf

    def record(self, token: int) -> None:
        self._length += 1
        if self._history:
            self._history[0][token] += 1
            self._history[1][token] = True


def sample(logits: torch.Tensor, samplers: Sequence[Sampler]) -> list[int | None]:
    """A token for each row, or None where its logits are not finite. Waits for the device once."""
    for row, sampler in enumerate(samplers):
        sampler.adjust(logits[row])
    best, tokens = logits.max(-1)
    if rows := [row for row, sampler in enumerate(samplers) if sampler.temperature]:
        tokens[rows] = _draw(logits[rows], [samplers[row] for row in rows])
    chosen = tokens.where(best.isfinite(), -1).tolist()
    for sampler, token in zip(samplers, chosen, strict=True):
        if token >= 0:
            sampler.record(token)
    return [token if token >= 0 else None for token in chosen]


def _draw(logits: torch.Tensor, samplers: list[Sampler]) -> torch.Tensor:
    """Temperature, then top-k, then top-p, and then one uniform number a row picks the token."""
    vocab = logits.shape[1]
    settings = [
        (s.temperature, min(s.settings.top_k or vocab, vocab), s.settings.top_p, s.random.random())
        for s in samplers
    ]
    temperature, top_k, top_p, uniform = logits.new_tensor(settings, dtype=torch.float64).T[
        ..., None
    ]
    ranked, order = logits.topk(max(row[1] for row in settings))
    weights = ((ranked - ranked[:, :1]).double() / temperature).exp()
    weights *= torch.arange(weights.shape[1], device=logits.device) < top_k
    totals = weights.cumsum(-1)
    kept = (weights * (totals - weights < top_p * totals[:, -1:])).sum(-1, keepdim=True)
    rank = (totals < uniform * kept).sum(-1, keepdim=True)
    return order.gather(1, rank.minimum((weights > 0).sum(-1, keepdim=True) - 1).clamp(min=0))[:, 0]
