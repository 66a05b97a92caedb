"""The keys of config.json that every family reads."""

from collections.abc import Sequence
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field

from trtq.core.findings import Fault
from trtq.core.schema import Count, Positive, Schema, parse
from trtq.util.messages import brief

MAX_LAYERS = 1024
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS, strict=True)]
Index = Annotated[int, Field(ge=0, le=MAX_LAYERS, strict=True)]

T = TypeVar("T")


class ModelConfig(Schema):
    vocab_size: Count
    hidden_size: Count
    max_position_embeddings: Count | None = None
    tie_word_embeddings: bool = False
    num_nextn_predict_layers: Index | None = None

    # transformers 5 gathers these in `rope_parameters`; 4 spreads them out.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        return parse(cls, config, "config.json")


def one_of(key: str, value: object, supported: Sequence[T]) -> T:
    for choice in supported:
        if value == choice:
            return choice
    raise Fault(
        "option-unsupported",
        f"config.json's {key} is {brief(value)}. trtq supports {', '.join(map(str, supported))}.",
    )


def check(holds: object, rule: str) -> None:
    """Refuse a config whose keys contradict each other."""
    if not holds:
        raise Fault("config-invalid", f"config.json: {rule}.")


def per_layer(key: str, values: Sequence[object], layers: int, supported: Sequence[T]) -> list[T]:
    check(len(values) == layers, f"`{key}` has {len(values)} entries for {layers} layers")
    return [one_of(key, value, supported) for value in values]
