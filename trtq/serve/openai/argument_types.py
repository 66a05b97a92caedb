"""The types of a tool's arguments, for calls that write every value as bare text."""

import functools
import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from trtq.serve.protocol import Json

_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_BRANCHES = 8  # of one schema


def typed(tool: Json) -> Json:
    """Give each argument a plain `type`, since transformers follows no $ref and no enum."""
    root = tool["function"].get("parameters") or {}
    given = root.get("properties")
    keys = given if isinstance(given, dict) else {}
    properties = {key: {"type": list(_types(schema, root, 3))} for key, schema in keys.items()}
    return {"name": tool["function"]["name"], "parameters": {"properties": properties}}


def _types(schema: Any, root: Json, depth: int) -> Iterator[Any]:
    if not (isinstance(schema, dict) and depth):
        return
    yield from _entries(schema.get("type"))
    values = [schema["const"]] if "const" in schema else _entries(schema.get("enum"))
    yield from (_JSON_TYPES.get(type(value)) for value in values[:_MAX_BRANCHES])
    branches = [each for key in ("anyOf", "oneOf", "allOf") for each in _entries(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str):
        with suppress(KeyError, TypeError):
            branches.append(functools.reduce(operator.getitem, reference.split("/")[1:], root))
    for branch in branches[:_MAX_BRANCHES]:
        yield from _types(branch, root, depth - 1)


def _entries(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
