"""Triton's /generate routes, answered over gRPC.

Triton's own cannot see a client hang up, gives overload the status 400, and crashes on a long
body that has `curl -d`'s content type.
"""

import json
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from trtq.bundle.triton_config import INPUTS
from trtq.serve.exchange import Exchange
from trtq.serve.protocol import Json, ModelResponse, StatusError, whole
from trtq.serve.tensors import MAX_VALUES, TensorAdapter
from trtq.serve.triton_client import TritonClient
from trtq.util.messages import brief

_TYPES = {
    "TYPE_STRING": ((str,), "a string"),
    "TYPE_BOOL": ((bool,), "true or false"),
    "TYPE_FP32": ((int, float), "a number"),
}
_FP32 = float(np.finfo(np.float32).max)
_RANGES = {"INT32": (-(2**31), 2**31 - 1), "UINT64": (0, 2**64 - 1), "FP32": (-_FP32, _FP32)}


async def generate(client: TritonClient, request: Request, *, streams: bool) -> Response:
    exchange, version = Exchange.of(request), request.path_params.get("version", "")
    if (model := request.path_params["model"]) != client.model:
        raise StatusError(400, f"There is no model {brief(model)}. Use {client.model}.")
    if version and await client.has_model(version) is False:
        raise StatusError(400, f"{model} has no version {version}.")
    body = exchange.json()
    head = {"id": body.pop("id")} if isinstance(body.get("id"), str) else {}
    inputs, parameters = _split(body)
    adapter = TensorAdapter(inputs if streams else inputs | {"stream": False}, parameters)
    responses = await exchange.begun(client.generate(adapter.request, version))

    def convert(response: ModelResponse) -> list[Json]:
        outputs = adapter.outputs(response["deltas"])
        exchange.notes = {"prompt": adapter.prompt_tokens, "output": adapter.output_tokens}
        return [head | {"model_name": model, "model_version": response["model_version"]} | outputs]

    if streams:
        return exchange.events(responses, convert)
    (response,) = [response async for response in responses]
    return JSONResponse(convert(response)[0])


def _split(body: Json) -> tuple[Json, Json]:
    """As in Triton, a key that is no input is a parameter, at the top or under `parameters`."""
    nested = body.pop("parameters", None) or {}
    if not isinstance(nested, dict):
        raise StatusError(400, "parameters must be a JSON object.")
    if twice := [name for name in nested if body.get(name) not in (None, nested[name])]:
        raise StatusError(400, f"{brief(twice[0])} is also under parameters. Give it once.")
    given = {name: value for name, value in (body | nested).items() if value is not None}
    return {name: _input(name, given.pop(name)) for name in INPUTS if name in given}, given


def _input(name: str, value: Any) -> Any:
    """The result is what the input's tensor would hold."""
    values, is_list = value if isinstance(value, list) else [whole(value)], name == "stop_words"
    if name in ("messages", "logit_bias") and any(isinstance(each, dict) for each in values):
        return json.dumps(value, ensure_ascii=False)
    if len(values) > MAX_VALUES if is_list else len(values) != 1:
        remedy = "Give fewer." if is_list else "Give one."
        raise StatusError(400, f"{name} has {len(values):,} values. {remedy}")
    types, expected = _TYPES.get(INPUTS[name], ((int,), "a whole number"))
    kind = INPUTS[name].removeprefix("TYPE_")
    for each in values:
        if type(each) not in types:
            raise StatusError(400, f"{name} is {brief(each)}, but must be {expected}.")
        if kind in _RANGES and not _RANGES[kind][0] <= each <= _RANGES[kind][1]:
            raise StatusError(400, f"{name} does not fit in its type, {kind}.")
    return values if is_list else values[0]
