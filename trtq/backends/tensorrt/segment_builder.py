"""The child process that builds segments' engines. One takes less time than a process to start."""

import functools
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from trtq.backends.tensorrt.network import build_engine, embed_weights
from trtq.core.calls import ROWS
from trtq.core.contract import Weight
from trtq.core.schema import Schema
from trtq.errors import TrtqError
from trtq.util import child

ORDER_FILE = "order.json"


class SegmentOrder(Schema):
    label: str
    graph: str
    rows: tuple[int, int, int]  # min, opt and max
    constants: dict[str, Weight]  # by the segment's own name for each


@dataclass(frozen=True)
class SegmentsJob(child.ChildJob):
    """Each of the `folders` has an order, and gets its engine."""

    module: str
    sm: int | None  # None builds for the local GPU
    checkpoint: str
    folders: list[str]

    def run(self) -> None:
        trt = importlib.import_module(self.module)
        for folder in map(Path, self.folders):
            build = functools.partial(self._build, trt, folder)
            # An engine's bytes depend on the heap, so each starts from the same one. A build on the
            # GPU is not repeatable anyway, and a fork would need a CUDA context of its own.
            child.in_fork(build) if self.sm else build()

    def _build(self, trt: Any, folder: Path) -> None:
        order = SegmentOrder.model_validate_json((folder / ORDER_FILE).read_bytes())
        (folder / ORDER_FILE).unlink()
        child.report(order.label)
        model, ranges = onnx.load(order.graph), {ROWS: order.rows}
        embedded = embed_weights(model, order.constants, self.checkpoint)
        try:
            build_engine(trt, model, embedded, ranges, folder, sm=self.sm, is_segment=True)
        except TrtqError as error:
            raise type(error)(f"for {order.label}, {error}") from None


if __name__ == "__main__":
    child.serve(SegmentsJob)
