"""What rank 0 tells the others. It travels as JSON followed by the bytes of its arrays."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from trtq.core.dtypes import Array
from trtq.core.shapes import Shape
from trtq.runtime.distributed.process_groups import ProcessGroup
from trtq.runtime.kv_cache.sizing import Sizes
from trtq.runtime.model_input import ModelInput, Restore, Save, SetTables, Zero


class Allocate(NamedTuple):
    """New pools, in the place of any that a rank has."""

    sizes: Sizes
    max_seq_len: int


class WarmUp(NamedTuple):
    longest: int | None  # None ends it


class ChangeWeights(NamedTuple):
    """For verification."""

    names: list[str]
    factor: float | None  # None loads them again


Message = ModelInput | Allocate | WarmUp | ChangeWeights
_KINDS = (ModelInput, Shape, Zero, Save, Restore, SetTables, Allocate, Sizes, WarmUp, ChangeWeights)
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in _KINDS}
_TYPES = {"int32": np.int32, "int64": np.int64}


def encode(message: Message) -> tuple[bytes, bytes]:
    arrays: list[bytes] = []

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays.append(value.tobytes())
            return {"$": value.dtype.name, "of": value.shape}
        if isinstance(value, _KINDS):
            return {"$": type(value).__name__, "of": [plain(field) for field in value]}
        if isinstance(value, dict):
            return {key: plain(entry) for key, entry in value.items()}
        if isinstance(value, list) and value and not isinstance(value[0], int | str):
            return [plain(entry) for entry in value]
        return value

    return json.dumps(plain(message)).encode(), b"".join(arrays)


def decode(text: bytes, data: Array) -> Message:
    end = 0

    def typed(value: dict[str, Any]) -> Any:
        nonlocal end
        if (name := value.get("$")) is None:
            return value
        if name in _BY_NAME:
            return _BY_NAME[name](*value["of"])
        array = np.frombuffer(data, _TYPES[name], math.prod(value["of"]), end)
        end += array.nbytes
        return array.reshape(value["of"]).copy()

    message: Message = json.loads(text, object_hook=typed)
    return message


def send(group: ProcessGroup, message: Message) -> None:
    text, data = encode(message)
    group.broadcast(torch.tensor([len(text), len(data)]))
    group.broadcast(torch.frombuffer(bytearray(text + data), dtype=torch.uint8))


def receive(group: ProcessGroup) -> Message:
    group.broadcast(lengths := torch.empty(2, dtype=torch.int64))
    text, data = lengths.tolist()
    group.broadcast(both := torch.empty(text + data, dtype=torch.uint8))
    return decode(both[:text].numpy().tobytes(), both[text:].numpy())
