"""A loaded bundle: an executor, its pools and the tokenizer, for one request at a time."""

import functools
import operator
from collections.abc import Iterable, Iterator

import torch

from trtq.bundle import CHECKPOINT, Bundle
from trtq.dtypes import Array
from trtq.errors import TrtqError
from trtq.runtime.availability import why_no_engine
from trtq.runtime.engine import EngineExecutor
from trtq.runtime.executor import Executor
from trtq.runtime.runner import Row, Runner
from trtq.runtime.tokenizer import Prompt, Tokenizer
from trtq.text import brief

EXECUTORS = ("auto", "engine", "reference")


def open_executor(bundle: Bundle, name: str) -> Executor:
    if name == "engine":
        return EngineExecutor(bundle)
    from trtq.runtime.reference import ReferenceExecutor  # it loads all of ONNX's operators

    return ReferenceExecutor(bundle)


class Session:
    def __init__(self, bundle: Bundle, executor: str) -> None:
        if executor not in EXECUTORS:
            raise TrtqError(f"The executor is {brief(executor)}. Use {', '.join(EXECUTORS)}.")
        bundle.require_whole()
        self._bundle = bundle
        self.why_on_cpu = "it was asked for" if executor == "reference" else why_no_engine(bundle)
        if self.why_on_cpu and executor == "engine":
            raise TrtqError(
                f"The engines cannot run here: {self.why_on_cpu}. "
                "The reference executor runs the same graph on the CPU."
            )
        self.executor = "reference" if self.why_on_cpu else "engine"
        try:
            self.runner = Runner(bundle.manifest.contract, open_executor(bundle, self.executor))
        except torch.OutOfMemoryError:
            raise TrtqError(
                "The GPU has no room for the caches. Free some memory, or lower limits.max_seq_len."
            ) from None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._bundle.folder / CHECKPOINT)

    def _checked(self, tokens: Iterable[int], spare: int) -> list[int]:
        contract = self.runner.contract
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError:
            raise TrtqError("Token ids must be one flat sequence of integers.") from None
        if not ids:
            raise TrtqError("The prompt is empty. Give at least one token.")
        if len(ids) + spare > contract.max_seq_len:
            raise TrtqError(
                f"The prompt has {len(ids):,} tokens, and the bundle has room for "
                f"{contract.max_seq_len - spare:,}. Shorten it, or raise limits.max_seq_len."
            )
        for token in (min(ids), max(ids)):  # an engine would read out of bounds without a word
            if not 0 <= token < contract.vocab_size:
                raise TrtqError(f"Token id {token} is not in 0 to {contract.vocab_size - 1}.")
        return ids

    def logits(self, tokens: Iterable[int], chunk: int | None) -> Array:
        if chunk is not None:
            _require_count("chunk", chunk)
        return self.runner.logits(self._checked(tokens, 0), chunk)

    def stream(self, prompt: Prompt, max_tokens: int) -> Iterator[str]:
        _require_count("max_tokens", max_tokens)
        ids = self._checked(self.tokenizer.encode(prompt), 1)
        count = min(max_tokens, self.runner.contract.max_seq_len - len(ids))
        return self.tokenizer.decode(ids, self._greedy(ids, count))

    def _greedy(self, prompt: list[int], count: int) -> Iterator[int]:
        lease = self.runner.pools.reserve(len(prompt) + count)
        try:
            *_, logits = self.runner.feed(lease, prompt, None, every_logit=False)
            for remaining in range(count, 0, -1):
                best, token = logits[-1].max(0)
                if not best.isfinite():
                    raise TrtqError(
                        "The model gave logits that are not finite. In float16 that is usually an "
                        "overflow: set precision.dtype: bfloat16. Otherwise check the checkpoint."
                    )
                if int(token) in self.tokenizer.end_ids:
                    return
                yield int(token)
                if remaining > 1:
                    logits = self.runner.step([Row(lease, [int(token)])])
        finally:
            self.runner.pools.release(lease)


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise TrtqError(f"{name} is {brief(value)}, but must be a whole number of at least 1.")
