"""How far one model's predictions of a text are from another's."""

import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trtq.bundle.accuracy import Accuracy
from trtq.config import LimitsSection, load_config
from trtq.core.dtypes import Array
from trtq.errors import TrtqError
from trtq.graph.lowering import lower
from trtq.planning.convert import convert
from trtq.runtime.executors.reference import GraphExecutor
from trtq.runtime.model_runner import ModelRunner
from trtq.runtime.text.tokenizer import Prompt, Tokenizer
from trtq.util.collector import collector_paused
from trtq.util.progress import Update
from trtq.verify.source import Source

MIN_TOKENS = 2  # one has no standard error
_CHUNK = 256  # tokens whose logits are held at once
_ROWS = 16  # of those, in float64
_BLOCK = 64  # neighbouring tokens err together, so the standard error is that of such blocks
_MIN_BLOCKS = 8
_CHARACTERS_A_TOKEN = 64  # more than any real text has on average


class EvalModel(NamedTuple):
    label: str  # its name in messages
    runner: ModelRunner
    tokenizer: Tokenizer | None


def planned_side(source: Source, folder: Path, longest: int, scratch: Path) -> EvalModel:
    """A checkpoint on the CPU, as its plan has it. `scratch` takes any converted weights."""
    limits = LimitsSection(max_batch_size=1, max_seq_len=longest)
    with collector_paused():
        plan, tensors, _ = convert(source.plan, source.tensors, scratch)
        graphs = lower(source.decoder, source.decoder.inventory, plan, tensors, limits)
    executor = GraphExecutor(
        graphs.contract, tensors.with_arrays(graphs.derived), graphs.by_stage[0]
    )
    tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").is_file() else None
    return EvalModel(source.label, ModelRunner(graphs.contract, executor), tokenizer)


def exact_side(
    folder: Path, label: str, longest: int, scratch: Path, like: Mapping[str, Any]
) -> EvalModel:
    """A checkpoint as it specifies itself, with all that is not quantized in float32.

    `like` is the other side's build config, whose word on keys and layouts holds here too.
    """
    settings = {key: like[key] for key in ("trust_keys", "layout") if key in like}
    settings |= {"target": {"gpu": "sm_120"}, "precision": {"dtype": "float32"}}
    source = Source.planned(load_config({"model": folder.absolute(), **settings}), label)
    return planned_side(source, folder, longest, scratch)


def tokens_of(tokenizer: Tokenizer, samples: Sequence[Prompt], max_tokens: int) -> list[int]:
    """The start of the samples, as one text: enough of it to score `max_tokens` tokens."""
    limit, parts = _CHARACTERS_A_TOKEN * (max_tokens + 1), list[str]()
    for number, sample in enumerate(samples, 1):
        try:
            parts.append(sample if isinstance(sample, str) else tokenizer.transcript(sample))
        except TrtqError as error:
            raise TrtqError(f"sample {number} of the text: {error}") from None
        if (limit := limit - len(parts[-1])) < 0:
            break
    text = "\n\n".join(parts)[: _CHARACTERS_A_TOKEN * (max_tokens + 1)]
    return tokenizer.encode(text)[: max_tokens + 1]


def compare(
    ours: EvalModel, theirs: EvalModel, samples: Sequence[Prompt], max_tokens: int, update: Update
) -> Accuracy:
    assert ours.tokenizer is not None
    tokens = tokens_of(ours.tokenizer, samples, max_tokens)
    _require_comparable(ours, theirs, tokens)
    # Some models read nothing well unless it follows their start token, so each window has it.
    start = tokens[:1] if tokens[:1] == ours.tokenizer.encode("")[:1] else []
    longest = min(side.runner.allocator.longest for side in (ours, theirs))
    measured: list[Array] = []
    for window in _windows(tokens, start if longest > 1 else [], longest):
        for rows in _measure(ours, theirs, window):
            measured.append(rows)
            update("tokens", sum(map(len, measured)), len(tokens) - 1)
    return summarize(np.concatenate(measured))


def _require_comparable(ours: EvalModel, theirs: EvalModel, tokens: list[int]) -> None:
    sizes = [side.runner.contract.vocab_size for side in (ours, theirs)]
    remedy = "Give --against the model that the bundle was made from, or another bundle of it."
    if sizes[0] != sizes[1]:
        raise TrtqError(
            f"{ours.label} has a vocabulary of {sizes[0]:,} tokens, and {theirs.label} one of "
            f"{sizes[1]:,}. {remedy}"
        )
    if len(tokens) <= MIN_TOKENS:
        raise TrtqError(f"The text has {len(tokens)} tokens. Give a longer one, of 1,000 or more.")
    if max(tokens) >= sizes[0]:
        raise TrtqError(
            f"The tokenizer gives the id {max(tokens):,}, and {ours.label} has {sizes[0]:,} "
            "tokens. Check that tokenizer.json belongs to these weights."
        )
    assert ours.tokenizer is not None
    used = sorted(set(tokens))
    if theirs.tokenizer and _spell(theirs.tokenizer, used) != _spell(ours.tokenizer, used):
        raise TrtqError(f"{ours.label} and {theirs.label} have different tokenizers. {remedy}")


def _spell(tokenizer: Tokenizer, tokens: list[int]) -> list[str | None]:
    return [tokenizer.backend.id_to_token(token) for token in tokens]


def _windows(tokens: list[int], start: list[int], longest: int) -> Iterator[list[int]]:
    """Every token but the first is predicted in exactly one of them."""
    done = 1
    while done < len(tokens):
        context = start or tokens[done - 1 : done]
        yield context + tokens[done : done + longest]
        done += longest


def _measure(ours: EvalModel, theirs: EvalModel, window: list[int]) -> Iterator[Array]:
    """Each predicted token gets both models' surprise at it, the KL, and whether they agree."""
    chunk = min(_CHUNK, *(side.runner.contract.max_scored for side in (ours, theirs)))
    following = iter(window[1:])
    with (
        closing(_logprobs(ours, window[:-1], chunk)) as own,
        closing(_logprobs(theirs, window[:-1], chunk)) as reference,
    ):
        for q, p in zip(own, reference, strict=True):
            p = p.to(q.device)
            wanted = torch.tensor(list(itertools.islice(following, len(q))), device=q.device)
            columns = (
                -q.gather(1, wanted[:, None])[:, 0],
                -p.gather(1, wanted[:, None])[:, 0],
                (p.exp() * (p - q)).sum(-1).clamp(min=0),
                (q.argmax(-1) == p.argmax(-1)).double(),
            )
            yield torch.stack(columns, 1).cpu().numpy()


def _logprobs(
    side: EvalModel, tokens: list[int], chunk: int
) -> Generator[torch.Tensor, None, None]:
    with closing(side.runner.feed(tokens, chunk)) as chunks:
        for logits in chunks:
            if not logits.isfinite().all():
                raise TrtqError(
                    f"{side.label} gives logits that are not finite. `trtq verify` names the "
                    "block; if the type is float16, try precision.dtype: bfloat16."
                )
            for rows in logits.split(_ROWS):
                yield rows.double().log_softmax(-1)


def summarize(measured: Array) -> Accuracy:
    """Average the four columns of `_measure`."""
    count = len(measured)
    blocks = np.array_split(measured, min(count, max(count // _BLOCK, _MIN_BLOCKS)))
    means = measured.mean(0).tolist()
    spread = np.std([block.mean(0) for block in blocks], axis=0, ddof=1)
    errors = (spread / math.sqrt(len(blocks))).tolist()
    own, reference = (math.exp(min(mean, 700)) for mean in means[:2])
    return Accuracy(
        tokens=count,
        perplexity=own,
        perplexity_error=own * errors[0],
        reference_perplexity=reference,
        reference_perplexity_error=reference * errors[1],
        kl=means[2],
        kl_error=errors[2],
        top1_agreement=means[3],
        top1_agreement_error=errors[3],
    )
