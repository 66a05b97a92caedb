"""The logprobs of a prompt's own tokens, from the steps that prefill it."""

import torch

from trtq.runtime.request import Request
from trtq.runtime.sampling import Logprobs
from trtq.runtime.transfers import indices

_ROWS = 128  # at a time, since a chunk's logits alone can take a gigabyte


def score_prompt(request: Request, start: int, logits: torch.Tensor) -> None:
    """`logits` are those of a chunk at `start`. Unlike sampling, this waits for the device."""
    following = request.prompt[start + 1 :][: len(logits)]
    for first in range(0, len(following), _ROWS):
        tokens = indices(following[first : first + _ROWS], logits.device)
        logprobs = logits[first : first + len(tokens)].log_softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        values, ids = logprobs.topk(min(request.sampler.logprobs or 0, logits.shape[1]))
        rows = zip(chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
        for position, (own, others, theirs) in enumerate(rows, start + first + 1):
            request.prompt_scores[position] = Logprobs(own, dict(zip(others, theirs, strict=True)))
