"""The answer to one request: its choices and usage, whole or as a stream of chunks."""

import asyncio
import io
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable

from starlette.responses import JSONResponse, Response

from trtq.serve.exchange import Exchange, long_json
from trtq.serve.openai.bodies import Body
from trtq.serve.openai.held import Held, Share
from trtq.serve.protocol import CompletionDelta, GenerateRequest, Json
from trtq.serve.triton_client import TritonClient


class Choice(ABC):
    """It gets each of its pieces once, in order. Without a stream, there is only one."""

    @abstractmethod
    def convert(self, piece: CompletionDelta) -> Json:
        """An entry of `choices`, but for its `logprobs`."""


class _Joined:
    """The pieces of a choice that is not streamed. It has several if it has logprobs."""

    def __init__(self, first: CompletionDelta) -> None:
        self._first, self._text, self._tokens = first, io.StringIO(newline=""), 0
        self.scores: dict[str, bytearray] = {}

    def add(self, piece: CompletionDelta) -> None:
        self._text.write(piece["text"])
        self._tokens += piece["tokens"]
        for name, items in piece["scores"].items():
            array = self.scores.setdefault(name, bytearray())
            array += f",{items}".encode() if array and items else items.encode()

    def whole(self, last: CompletionDelta) -> CompletionDelta:
        text = self._text.getvalue()
        return self._first | {"text": text, "tokens": self._tokens, "finish": last["finish"]}


class Answer:
    def __init__(
        self, body: Body, ask: GenerateRequest, model: str, kind: str, choice: Callable[[], Choice]
    ) -> None:
        """`kind` is OpenAI's `object`."""
        self._body, self._ask = body, ask
        self._choices = [choice() for _ in range(len(ask.prompts) * ask.n)]
        self._unfinished = len(self._choices)
        self._prompt = self._cached = self._output = 0
        prefix = "chatcmpl" if kind.startswith("chat") else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def respond(self, link: TritonClient, exchange: Exchange, held: Held) -> Response:
        self._notes = exchange.notes = {"id": self._head["id"]}
        share, asked = Share(held), link.ask(self._ask)
        exchange.closing.callback(share.release)
        has_logprobs = self._ask.sampling["logprobs"] is not None
        if self._body.stream:
            asked = share.read_ahead(asked) if has_logprobs else asked
            return exchange.events(await exchange.begun(asked), self._chunks)
        choices = await self._whole(await exchange.begun(asked), share)
        reply = self._head | {"choices": choices, "usage": self._usage()}
        return long_json(reply) if has_logprobs else JSONResponse(reply)

    async def _whole(
        self, responses: AsyncIterator[list[CompletionDelta]], share: Share
    ) -> list[Json]:
        begun: dict[int, _Joined] = {}
        choices = []
        async for pieces in responses:
            for piece in pieces:
                share.add(sum(map(len, piece["scores"].values())))
                if (joined := begun.get(piece["index"])) is None:
                    joined = begun[piece["index"]] = _Joined(piece | {"scores": {}})
                joined.add(piece)
                if piece["finish"]:
                    choices.append(self._take(joined.whole(piece), joined.scores))
                    await asyncio.sleep(0)  # there may be many long ones to parse
        return sorted(choices, key=lambda choice: choice["index"])

    def _chunks(self, pieces: list[CompletionDelta]) -> list[Json]:
        options, chunks = self._body.stream_options, []
        for piece in pieces:
            scores = {name: bytearray(items, "ascii") for name, items in piece["scores"].items()}
            choice = self._take(piece, scores)
            if choice.get("delta") == {} and not (choice["finish_reason"] or choice["logprobs"]):
                continue  # the parser is holding its text
            chunks.append(self._head | {"choices": [choice]})
            if options.include_usage:
                chunks[-1]["usage"] = self._usage() if options.continuous_usage_stats else None
        if options.include_usage and not self._unfinished:
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        return chunks

    def _take(self, piece: CompletionDelta, scores: dict[str, bytearray]) -> Json:
        choice = self._choices[piece["index"]].convert(piece) | {"logprobs": scores or None}
        if "start" in piece and piece["index"] % self._ask.n == 0:  # each prompt counts once
            self._prompt += piece["start"]["prompt_tokens"]
            self._cached += piece["start"]["cached_tokens"]
        self._output += piece["tokens"]
        self._unfinished -= piece["finish"] is not None
        self._notes |= {"prompt": self._prompt, "cached": self._cached, "output": self._output}
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._output,
            "total_tokens": self._prompt + self._output,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
