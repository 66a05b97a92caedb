"""What an FP8 KV cache costs, on the model that ModelOpt has just calibrated.

That model is loaded already, and on a GPU if there is one, so this takes three short passes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trtq.building.quantizing import loading
from trtq.building.quantizing.samples import EVALUATION_TEXT, read_prose
from trtq.bundle.accuracy import KvCacheCost
from trtq.util import child

_TOKENS = 256


class KvCacheTrial:
    """Make it before the model is quantized, because it keeps the original's predictions."""

    def __init__(self, model: Any, source: str) -> None:
        self._model = model
        self._ids = loading.tokenize(source, read_prose(EVALUATION_TEXT))[0][:_TOKENS]
        self._original = self._logprobs()

    def cost(self, weight_only: Iterable[str]) -> KvCacheCost:
        """`weight_only` are the modules whose inputs the build will not round."""
        parents = map(self._model.get_submodule, weight_only)
        with _disabled([q for parent in parents for q in _enabled(parent, "input_quantizer")]):
            fp8 = self._kl()
            with _disabled(_enabled(self._model, "_bmm_quantizer")):
                return KvCacheCost(tokens=len(self._ids), fp8_kl=fp8, unquantized_kl=self._kl())

    def _logprobs(self) -> Any:
        child.report("trying an FP8 KV cache")
        ids = torch.tensor([self._ids], device=self._model.device)
        return self._model(ids, use_cache=False).logits[0].float().log_softmax(-1)

    def _kl(self) -> float:
        p, q = self._original, self._logprobs()
        return float((p.exp() * (p - q)).sum(-1).clamp(min=0).mean())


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
