"""Turning parsed files into frozen, typed values, with errors that name the key."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trtq.core.findings import Fault
from trtq.util.messages import brief


def _no_bool_or_text(value: object) -> object:
    if isinstance(value, bool | str):
        raise ValueError(f"{brief(value)} should be a number")
    return value


Count = Annotated[int, Field(gt=0, le=2**31 - 1, strict=True)]
# Trainers multiply a context by a factor of RoPE, and save the product as 8192.0.
Context = Annotated[int, Field(gt=0, le=2**31 - 1), BeforeValidator(_no_bool_or_text)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]


class Schema(BaseModel):
    # Deferred, so that a command pays only for the schemas that it uses.
    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())


S = TypeVar("S", bound=Schema)


def describe_problem(problem: Any) -> str:
    """One of pydantic's errors, as a sentence."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"`{key}` is missing."
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"`{key}`: {reason}." if key else f"{reason}."
    expected = problem["msg"].replace("Input should be", "it should be")
    if problem["type"] in ("model_type", "dict_type"):
        expected = "it should be a mapping"
    return f"`{key}` is {brief(problem['input'])}, but {expected}."


def parse(schema: type[S], value: object, file: str) -> S:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise Fault("config-invalid", f"{file}: {describe_problem(error.errors()[0])}") from None
