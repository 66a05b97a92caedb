"""Triton's /generate routes, answered over gRPC.

Triton's own cannot see a client hang up, gives overload the status 400, and crashes on a long
body that is called a form.
"""

import json
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from trtq.bundle.triton_config import INPUTS, RUNTIME_INPUTS
from trtq.serve import protocol
from trtq.serve.exchange import Exchange
from trtq.serve.protocol import Json, StatusError, whole
from trtq.serve.triton_client import Parameters, Tensors, TritonClient
from trtq.util.messages import brief

_MAX_KEYS = 128
_TYPES = {
    "TYPE_STRING": ((str,), "a string"),
    "TYPE_BOOL": ((bool,), "true or false"),
    "TYPE_FP32": ((int, float), "a number"),
}


async def generate(link: TritonClient, request: Request, *, streams: bool) -> Response:
    exchange, where = Exchange.of(request), request.path_params
    if where["model"] != link.model:
        raise StatusError(400, f"There is no model {brief(where['model'])}. Use {link.model}.")
    body = exchange.json()
    named = {"id": body.pop("id")} if isinstance(body.get("id"), str) else {}
    inputs, parameters = _split(body)
    if not streams or "stream" not in inputs:
        inputs["stream"] = [False]
    version = str(where.get("version", ""))
    responses = await exchange.begun(link.infer(protocol.TENSORS, inputs, parameters, version))
    generated = 0

    def noted(response: Json) -> list[Json]:
        nonlocal generated
        if {"num_input_tokens", "num_output_tokens"} <= response.keys():
            generated += response["num_output_tokens"]
            exchange.notes = {"prompt": response["num_input_tokens"], "output": generated}
        return [named | response]

    if streams:
        return exchange.events(responses, noted)
    (response,) = [response async for response in responses]
    return JSONResponse(noted(response)[0])


def _split(body: Json) -> tuple[Tensors, Parameters]:
    """As in Triton, a key that is no input is a parameter, at the top or under `parameters`."""
    nested = body.pop("parameters", None) or {}
    if not isinstance(nested, dict):
        raise StatusError(400, "parameters must be a JSON object.")
    if len(body) + len(nested) > _MAX_KEYS:
        raise StatusError(400, f"The body has more than {_MAX_KEYS} keys.")
    if twice := [name for name in nested if body.get(name) not in (None, nested[name])]:
        raise StatusError(400, f"{brief(twice[0])} is also under parameters. Give it once.")
    inputs: Tensors = {}
    parameters: Parameters = {}
    for name, value in (body | nested).items():
        if value is None or name.startswith("triton_"):
            continue
        if name in RUNTIME_INPUTS:  # which an older config.pbtxt lacks
            parameters[name] = _parameter(*_values(name, value))
        elif name not in INPUTS:
            parameters[name] = _parameter(value)
        elif values := _values(name, value):
            inputs[name] = values
    return inputs, parameters


def _values(name: str, value: Any) -> list[Any]:
    values = value if isinstance(value, list) else [whole(value)]
    if name in ("messages", "logit_bias") and any(isinstance(each, dict) for each in values):
        return [json.dumps(value, ensure_ascii=False)]
    if len(values) != 1 and name != "stop_words":
        raise StatusError(400, f"{name} has {len(values):,} values. Give one.")
    types, expected = _TYPES.get(INPUTS[name], ((int,), "a whole number"))
    for each in values:
        if type(each) not in types:
            raise StatusError(400, f"{name} is {brief(each)}, but must be {expected}.")
    return values


def _parameter(value: Any) -> str | int | bool:
    value = whole(value)
    if isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return json.dumps(value)
