"""Scores each module in each format with ModelOpt's `auto_quantize`, in a child process."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtq.building.quantizing import loading, recipes
from trtq.util import child

MAX_STEPS = 32  # of MAX_SAMPLE_TOKENS each
Scores = dict[str, dict[str, float]]  # the KL that each unit would add, in each format


@dataclass(frozen=True)
class ScoreJob(child.ChildJob):
    source: str
    out: str  # the JSON file for the `Scores`
    details: str  # a JSON file with the `samples`, and the `formats` that each unit can have

    def run(self) -> None:
        child.report("loading ModelOpt")
        details = loading.read_details(self.details)
        # Every step rounds all weights anew, so short samples are joined into few steps.
        joined = list(itertools.chain(*loading.tokenize(self.source, details["samples"])))
        size = loading.MAX_SAMPLE_TOKENS
        steps = [joined[start : start + size] for start in range(0, len(joined), size)]
        model = loading.load_model(self.source)
        Path(self.out).write_text(json.dumps(_score(model, steps[:MAX_STEPS], details["formats"])))


def _score(model: Any, steps: list[list[int]], formats: dict[str, list[str]]) -> Scores:
    """The targets are drawn from the model itself.

    The squared gradients then estimate its Fisher information, so that half of a score is the KL
    that the rounding adds. The text's own next tokens would give a score no such unit.
    """
    import modelopt.torch.quantization as mtq
    import torch
    from modelopt.torch.quantization.algorithms import AutoQuantizeGradientSearcher

    from trtq.building.quantizing import simulation

    simulation.install()
    AutoQuantizeGradientSearcher.quant_grouping_rules = []  # trtq groups them by their scores
    names, draws = loading.names_in(model, formats), torch.Generator().manual_seed(0)
    candidates = sorted({format_ for own in formats.values() for format_ in own})
    done, total = itertools.count(), len(steps) * (len(candidates) + 1)

    def forward(model: Any, ids: list[int]) -> Any:
        child.report("scoring the formats", next(done), total)
        return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0]

    def loss(logits: Any, ids: list[int]) -> Any:
        targets = torch.multinomial(logits.detach().float().softmax(-1).cpu(), 1, generator=draws)
        return -logits.float().log_softmax(-1).gather(1, targets.to(logits.device)).sum()

    spaces: dict[tuple[str, ...], list[str]] = {}
    for unit, own in formats.items():
        spaces.setdefault(tuple(own), []).append(names[unit])
    searched = set(names.values())
    _, state = mtq.auto_quantize(
        model,
        {"effective_bits": 16},
        quantization_formats=[(recipes.candidate(format_), format_) for format_ in candidates],
        module_search_spaces=[
            {
                "module_name_patterns": modules,
                "quantization_formats": [(recipes.candidate(f), f) for f in own],
            }
            for own, modules in spaces.items()
            if len(own) < len(candidates)
        ],
        disabled_layers=[name for name, _ in model.named_modules() if name not in searched],
        data_loader=steps,
        forward_step=forward,
        loss_func=loss,
        num_calib_steps=len(steps),
        num_score_steps=len(steps),
    )
    found, tokens = {}, sum(map(len, steps))
    for module in state["candidate_stats"].values():
        found[module["module_names"][0]] = {
            str(recipe).partition("(")[0]: score / (2 * tokens)
            for recipe, score in zip(module["formats"], module["scores"], strict=True)
        }
    return {unit: {f: found[names[unit]][f] for f in own} for unit, own in formats.items()}


if __name__ == "__main__":
    child.serve(ScoreJob)
