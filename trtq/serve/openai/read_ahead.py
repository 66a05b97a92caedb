"""The logprobs that the API server holds for all its clients, until they have read them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from trtq.serve.budget import Budget, Share
from trtq.serve.protocol import ModelResponse

MAX_UNREAD = 2**30  # bytes
_SMALL = 2**20  # bytes that a request may hold even then
_DELTA_BYTES = 1024  # besides its logprobs


def unread_budget() -> Budget:
    refusal = "Too many logprobs are waiting to be read. Try again later, or ask for fewer."
    return Budget(MAX_UNREAD, _SMALL, refusal)


async def read_ahead(
    responses: AsyncGenerator[ModelResponse], share: Share
) -> AsyncGenerator[ModelResponse]:
    """Yield the responses, and count each as it arrives, even if the client reads none."""
    waiting = asyncio.Queue[ModelResponse | None]()

    async def read() -> None:
        try:
            async with aclosing(responses):
                async for response in responses:
                    share.add(_size(response))
                    waiting.put_nowait(response)
        except Exception:
            while not waiting.empty():
                waiting.get_nowait()
            share.release()
            raise
        finally:
            waiting.put_nowait(None)

    reader = asyncio.create_task(read())
    try:
        while response := await waiting.get():
            yield response
            share.release(_size(response))
        await reader
    finally:
        reader.cancel()
        await asyncio.gather(reader, return_exceptions=True)


def _size(response: ModelResponse) -> int:
    return sum(_DELTA_BYTES + sum(map(len, d["logprobs"].values())) for d in response["deltas"])
