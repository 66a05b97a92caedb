"""The routes under /v1."""

import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from trtq.serve.exchange import Exchange
from trtq.serve.openai.bodies import ChatBody, CompletionBody, checked
from trtq.serve.openai.chat import chat
from trtq.serve.openai.completions import complete
from trtq.serve.openai.read_ahead import unread_budget
from trtq.serve.protocol import Description, StatusError
from trtq.serve.triton_client import TritonClient
from trtq.util.messages import brief


class OpenAiRoutes:
    def __init__(self, client: TritonClient, name: str, description: Description) -> None:
        self._client, self._name, self._description = client, name, description
        self._unread = unread_budget()
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "trtq",
            "max_model_len": description.max_model_len,
        }

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self._chat, methods=["POST"], name="chat"),
            Route("/v1/completions", self._complete, methods=["POST"], name="completions"),
            Route("/v1/models", self._models, name="models"),
            Route("/v1/models/", self._models, name="models"),
            Route("/v1/models/{name:path}", self._model, name="models"),
        ]

    def _require_served(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"There is no model {brief(name)}. This server has {brief(self._name)}."
            raise StatusError(404, message, "model", "model_not_found")

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def _model(self, request: Request) -> Response:
        self._require_served(request.path_params["name"])
        return JSONResponse(self._card)

    async def _complete(self, request: Request) -> Response:
        exchange = Exchange.of(request)
        body = checked(CompletionBody, exchange.json())
        self._require_served(body.model)
        answer = complete(body, self._name, self._description)
        return await answer.respond(self._client, exchange, self._unread)

    async def _chat(self, request: Request) -> Response:
        exchange = Exchange.of(request)
        body = checked(ChatBody, sent := exchange.json())
        self._require_served(body.model)
        answer = chat(body, sent.get("tools") or [], self._name, self._description)
        return await answer.respond(self._client, exchange, self._unread)
