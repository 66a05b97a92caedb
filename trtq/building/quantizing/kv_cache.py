"""What an FP8 KV cache costs, on the model that ModelOpt has just calibrated.

That model is loaded already, and on a GPU if there is one, so this takes three passes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trtq.building.quantizing import loading
from trtq.building.quantizing.samples import EVALUATION_TEXT, read_prose
from trtq.bundle.accuracy import KvCacheCost
from trtq.util import child

_TOKENS = 1024  # the harm of a large bias in K grows with the context, and 256 showed little of it
_ROWS = 64  # of logits, in float32 at once


class KvCacheTrial:
    """The trial must precede quantizing, because it keeps the original's predictions."""

    def __init__(self, model: Any, source: str) -> None:
        self._model = model
        trained = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        max_tokens = min(_TOKENS, trained or _TOKENS)
        self._ids = loading.tokenize(source, read_prose(EVALUATION_TEXT), max_tokens)[0]
        self._original = self._logits()

    def cost(self, weight_only: Iterable[str]) -> KvCacheCost:
        """`weight_only` are the modules whose inputs the build will not round."""
        parents = map(self._model.get_submodule, weight_only)
        with _disabled([q for parent in parents for q in _enabled(parent, "input_quantizer")]):
            fp8 = self._kl()
            with _disabled(_enabled(self._model, "_bmm_quantizer")):
                return KvCacheCost(tokens=len(self._ids), fp8_kl=fp8, unquantized_kl=self._kl())

    def _logits(self) -> Any:
        child.report("trying an FP8 KV cache")
        ids = torch.tensor([self._ids], device=self._model.device)
        return self._model(ids, use_cache=False).logits[0].split(_ROWS)

    def _kl(self) -> float:
        total = 0.0
        for pair in zip(self._original, self._logits(), strict=True):
            p, q = (rows.float().log_softmax(-1) for rows in pair)
            total += float((p.exp() * (p - q)).sum(-1).clamp(min=0).sum())
        return total / len(self._ids)


def leave_unquantized(model: Any) -> None:
    for quantizer in _enabled(model, "_bmm_quantizer"):
        quantizer.disable()
        quantizer.reset_amax()  # or the export would have its scale


def _enabled(parent: Any, suffix: str) -> list[Any]:
    return [q for name, q in parent.named_modules() if name.endswith(suffix) and q.is_enabled]


@contextmanager
def _disabled(quantizers: list[Any]) -> Iterator[None]:
    for quantizer in quantizers:
        quantizer.disable()
    yield
    for quantizer in quantizers:
        quantizer.enable()
