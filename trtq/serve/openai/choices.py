"""The answer to one request: its choices and usage, whole or as a stream of chunks."""

import asyncio
import io
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence

from starlette.responses import JSONResponse, Response

from trtq.serve.budget import Budget, Share
from trtq.serve.exchange import Exchange, long_json
from trtq.serve.openai.bodies import Body
from trtq.serve.openai.read_ahead import read_ahead
from trtq.serve.protocol import CompletionDelta, GenerateRequest, Json, ModelResponse
from trtq.serve.triton_client import TritonClient

# It makes an entry of `choices`, but for its `logprobs`, from each of one choice's deltas in order.
# Without a stream, there is only one.
Converter = Callable[[CompletionDelta], Json]


class Answer:
    def __init__(
        self,
        body: Body,
        request: GenerateRequest,
        model: str,
        kind: str,
        converters: Sequence[Converter],
    ) -> None:
        """`kind` is OpenAI's `object`. There is a converter for each choice."""
        self._body, self.request, self._converters = body, request, converters
        self._unfinished = len(converters)
        self._prompt = self._cached = self._output = 0
        prefix = "chatcmpl" if kind.startswith("chat") else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def respond(self, client: TritonClient, exchange: Exchange, unread: Budget) -> Response:
        self._notes = exchange.notes = {"id": self._head["id"]}
        share = Share(unread, exchange.closing)
        responses = client.generate(self.request)
        has_logprobs = self.request.sampling["logprobs"] is not None
        if self._body.stream:
            responses = read_ahead(responses, share) if has_logprobs else responses
            return exchange.events(await exchange.begun(responses), self._chunks)
        choices = await self._whole(await exchange.begun(responses), share)
        reply = self._head | {"choices": choices, "usage": self._usage()}
        return long_json(reply) if has_logprobs else JSONResponse(reply)

    async def _whole(self, responses: AsyncIterator[ModelResponse], share: Share) -> list[Json]:
        """A choice that is not streamed still has several deltas if it has logprobs."""
        begun: dict[int, tuple[CompletionDelta, io.StringIO, dict[str, bytearray]]] = {}
        choices = []
        async for response in responses:
            for delta in response["deltas"]:
                if "start" in delta:
                    empty = delta | {"tokens": 0, "logprobs": {}}
                    begun[delta["index"]] = empty, io.StringIO(newline=""), defaultdict(bytearray)
                whole, text, arrays = begun[delta["index"]]
                text.write(delta["text"])
                whole["tokens"] += delta["tokens"]
                for name, items in delta["logprobs"].items():
                    share.add(len(items))
                    arrays[name] += (f",{items}" if arrays[name] and items else items).encode()
                if delta["finish"]:
                    whole |= {"text": text.getvalue(), "finish": delta["finish"]}
                    choices.append(self._take(whole, arrays))
                    await asyncio.sleep(0)  # there may be many long ones to parse
        return sorted(choices, key=lambda choice: choice["index"])

    def _chunks(self, response: ModelResponse) -> list[Json]:
        options, chunks = self._body.stream_options, []
        for delta in response["deltas"]:
            arrays = {name: bytearray(items, "ascii") for name, items in delta["logprobs"].items()}
            choice = self._take(delta, arrays)
            if choice.get("delta") == {} and not (choice["finish_reason"] or choice["logprobs"]):
                continue  # the parser is holding its text
            chunks.append(self._head | {"choices": [choice]})
            if options.include_usage:
                chunks[-1]["usage"] = self._usage() if options.continuous_usage_stats else None
        if options.include_usage and not self._unfinished:
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        return chunks

    def _take(self, delta: CompletionDelta, logprobs: dict[str, bytearray]) -> Json:
        choice = self._converters[delta["index"]](delta) | {"logprobs": logprobs or None}
        if "start" in delta and delta["index"] % self.request.n == 0:  # each prompt counts once
            self._prompt += delta["start"]["prompt_tokens"]
            self._cached += delta["start"]["cached_tokens"]
        self._output += delta["tokens"]
        self._unfinished -= delta["finish"] is not None
        self._notes |= {"prompt": self._prompt, "cached": self._cached, "output": self._output}
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._output,
            "total_tokens": self._prompt + self._output,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
