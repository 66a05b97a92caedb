"""The estimated cost of a bundle's steps, as `trtq inspect` asks for it and shows it."""

import re

from trtq.backends.interface import Cost, DecodeStep, Prefill
from trtq.backends.registry import backend_of
from trtq.bundle.store import Bundle
from trtq.cli.output import say, table
from trtq.errors import TrtqError
from trtq.util.messages import brief, human_bytes

_DEFAULT_CONTEXT = 1024
_MAX_ROWS = 2**16


def contexts_of(
    bundle: Bundle, batch: int | None, context: int | None, listed: str | None
) -> list[int]:
    """Each row's cached tokens, from `--batch` and `--context` or from `--contexts`."""
    if listed is None:
        usual = min(_DEFAULT_CONTEXT, bundle.manifest.contract.max_seq_len - 1)
        return [context or usual] * min(batch or 1, _MAX_ROWS)
    if batch or context:
        raise TrtqError("--contexts gives the whole batch. Leave out --batch and --context.")
    contexts: list[int] = []
    for part in listed.lower().split(","):
        if not (found := re.fullmatch(r"\s*([1-9]\d{0,8})\s*x\s*([1-9]\d{0,8})\s*", part, re.A)):
            raise TrtqError(
                f"--contexts has {brief(part)}. Give rows times their cached tokens, each at least "
                "1, as in 1x32768,63x1024."
            )
        contexts += [int(found[2])] * min(int(found[1]), _MAX_ROWS - len(contexts))
    return contexts


def estimated(
    bundle: Bundle, contexts: list[int], prompt: int | None, skew: float
) -> tuple[DecodeStep | None, Prefill | None]:
    if not 0 <= skew <= 4:  # which NaN is not
        raise TrtqError(f"--skew is {skew}. Give 0 for even routing, or up to 4.")
    backend = backend_of(bundle)
    if obstacle := backend.why_no_costs(bundle):
        if prompt:
            raise TrtqError(f"A prompt cannot be modelled, because {obstacle}.")
        return None, None
    costs = backend.costs(bundle)
    prefill = costs.prefill(prompt, skew) if prompt else None
    return costs.decode_step(contexts, skew), prefill


def show_costs(step: DecodeStep | None, prefill: Prefill | None) -> None:
    if step:
        _show(f"Decoding at batch {step.batch} after up to {step.context:,} tokens", step)
    if prefill:
        steps = "one step" if prefill.steps == 1 else f"{prefill.steps:,} steps"
        _show(f"A prompt of {prefill.tokens:,} tokens, in {steps}", prefill)
    if step or prefill:
        say(
            "floor: the weights that the tokens are expected to need and the KV cache, once each, "
            "and the state read once and written once",
            "dim",
        )


def _show(title: str, cost: Cost) -> None:
    say(f"\n{title}: about {cost.milliseconds:,.1f} ms on the {cost.card}", "bold")
    say(f"This is {cost.basis}.")
    say(
        f"{cost.kernels:,} kernels, and {cost.runtime_kernels:,} of the runtime's, move "
        f"{human_bytes(cost.bytes)}, which is {cost.ratio:.2f} times the floor of "
        f"{human_bytes(cost.floor_bytes)}."
    )
    table(
        (
            (name, *map(human_bytes, (moved, floor, max(0, moved - floor))))
            for name, moved, floor in cost.sources
        ),
        *("source", "moved>", "floor>", "excess>"),
    )
    if cost.collective_bytes or cost.pipeline_bytes:
        say(
            "These are for one rank of each pipeline stage, summed. They send "
            f"{human_bytes(cost.collective_bytes)} to the other ranks of their stages, and "
            f"{human_bytes(cost.pipeline_bytes)} passes from stage to stage."
        )
    by_type = ", ".join(f"{_flops(a.flops)} in {a.operands}" for a in cost.arithmetic if a.flops)
    say(
        f"They compute {_flops(cost.flops)}, which is {cost.flops_ratio:.2f} times the floor of "
        f"{_flops(cost.floor_flops)}: {by_type}."
    )
    table(
        (
            (
                part.name,
                f"{part.milliseconds:,.2f}",
                f"{part.kernels:,}",
                *map(human_bytes, (part.bytes, part.floor_bytes)),
                *map(_flops, (part.flops, part.floor_flops)),
            )
            for part in cost.operations
        ),
        *("operation", "ms>", "kernels>", "moved>", "floor>", "computed>", "floor>"),
    )


def _flops(count: int) -> str:
    for prefix, unit in (("P", 10**15), ("T", 10**12), ("G", 10**9), ("M", 10**6)):
        if count >= unit:
            return f"{count / unit:.1f} {prefix}FLOP"
    return f"{count:,} FLOP"
