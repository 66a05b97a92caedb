"""Compares a quantized checkpoint, as the build will compute it, with its original."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtq.building.quantizing.samples import EVALUATION_TEXT, read_prose
from trtq.config import load_config
from trtq.util import child


@dataclass(frozen=True)
class MeasureJob(child.ChildJob):
    config: dict[str, Any]  # of a build of the quantized checkpoint
    original: str
    tokens: int
    out: str  # the JSON file for the `Accuracy`

    def run(self) -> None:
        child.report("loading both models")
        from trtq.verify import accuracy
        from trtq.verify.source import Source

        config, out = load_config(self.config), Path(self.out)
        longest = min(config.limits.max_seq_len, self.tokens)
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            source = Source.planned(config, "The quantized model")
            ours = accuracy.planned_side(source, Path(config.model), longest, Path(scratch))
            theirs = accuracy.exact_side(
                Path(self.original), "The original", longest, out.parent, self.config
            )
            text = read_prose(EVALUATION_TEXT)
            result = accuracy.compare(ours, theirs, text, self.tokens, child.report)
        out.write_text(result.model_dump_json())


if __name__ == "__main__":
    child.serve(MeasureJob)
