"""Calibrates and exports with ModelOpt, in a child process."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtq.building.quantizing import loading, recipes
from trtq.util import child

UNREACHED, KV_CACHE_COST = "unreached.json", "kv_cache_cost.json"


@dataclass(frozen=True)
class QuantizeJob(child.ChildJob):
    source: str
    out: str
    details: str  # a JSON file: the `samples`, each unit's `formats`, and those `weight_only`
    algorithm: str
    fp8_block: int
    kv_cache: str  # fp8, unquantized, or auto

    def run(self) -> None:
        child.report("loading ModelOpt")
        details = loading.read_details(self.details)
        samples = loading.tokenize(self.source, details["samples"])
        import modelopt.torch.quantization as mtq
        import torch
        from modelopt.torch.export import export_hf_checkpoint

        from trtq.building.quantizing import experts, kv_cache, simulation

        simulation.install()
        model = loading.load_model(self.source)
        names = loading.names_in(model, details["formats"])
        formats = {names[unit]: format_ for unit, format_ in details["formats"].items()}
        has_scales = self.kv_cache != "unquantized"
        settings = recipes.settings(formats, self.algorithm, self.fp8_block, has_scales)
        unreached: dict[str, list[int]] = {}

        def calibrate(model: Any) -> None:
            with experts.reaching_every_expert(model, names, sum(map(len, samples))) as banks:
                for done, ids in enumerate(samples):
                    child.report("calibrating", done, len(samples))
                    model(torch.tensor([ids], device=model.device), use_cache=False)
            unreached.update({unit: bank.with_fewer_than(1) for unit, bank in banks.items()})
            child.report("choosing scales")

        with torch.no_grad():
            trial = kv_cache.KvCacheTrial(model, self.source) if self.kv_cache == "auto" else None
            mtq.quantize(model, settings, calibrate)
            if trial:
                cost = trial.cost(names[unit] for unit in details["weight_only"])
                Path(self.out, KV_CACHE_COST).write_text(json.dumps(cost.model_dump()))
                if not cost.keeps_fp8:
                    kv_cache.leave_unquantized(model)
            child.report("exporting")
            export_hf_checkpoint(model, export_dir=self.out)
        Path(self.out, UNREACHED).write_text(json.dumps(unreached))


if __name__ == "__main__":
    child.serve(QuantizeJob)
