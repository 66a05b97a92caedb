"""The child process that builds segments' engines. One takes less time than a process to start."""

import importlib
from dataclasses import dataclass
from pathlib import Path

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
    rows: tuple[int, int, int]  # the least, the usual and the most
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
            order = SegmentOrder.model_validate_json((folder / ORDER_FILE).read_bytes())
            (folder / ORDER_FILE).unlink()
            child.report(order.label)
            model = onnx.load(order.graph)
            embedded = embed_weights(model, order.constants, self.checkpoint)
            try:
                ranges = {ROWS: order.rows}
                build_engine(trt, model, embedded, ranges, folder, sm=self.sm, is_segment=True)
            except TrtqError as error:
                raise type(error)(f"for {order.label}, {error}") from None


if __name__ == "__main__":
    child.serve(SegmentsJob)
