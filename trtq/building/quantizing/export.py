"""Calibrates and exports with ModelOpt, in a child process."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtq.building.quantizing import loading, recipes
from trtq.util import child

UNREACHED = "unreached.json"


@dataclass(frozen=True)
class QuantizeJob(child.ChildJob):
    source: str
    out: str
    details: str  # a JSON file with the `samples`, and the `formats` of what is quantized
    algorithm: str
    fp8_block: int
    kv_cache: bool

    def run(self) -> None:
        child.report("loading ModelOpt")
        details = loading.read_details(self.details)
        samples = loading.tokenize(self.source, details["samples"])
        import modelopt.torch.quantization as mtq
        import torch
        from modelopt.torch.export import export_hf_checkpoint

        from trtq.building.quantizing import simulation

        simulation.install()
        model = loading.load_model(self.source)
        names = loading.names_in(model, details["formats"])
        formats = {names[unit]: format_ for unit, format_ in details["formats"].items()}
        settings = recipes.settings(formats, self.algorithm, self.fp8_block, self.kv_cache)

        def calibrate(model: Any) -> None:
            for done, ids in enumerate(samples):
                child.report("calibrating", done, len(samples))
                model(torch.tensor([ids], device=model.device), use_cache=False)
            child.report("choosing scales")

        with torch.no_grad():
            with loading.counting_experts(model, names) as unreached:
                mtq.quantize(model, settings, calibrate)
            child.report("exporting")
            export_hf_checkpoint(model, export_dir=self.out)
        Path(self.out, UNREACHED).write_text(json.dumps(unreached))


if __name__ == "__main__":
    child.serve(QuantizeJob)
