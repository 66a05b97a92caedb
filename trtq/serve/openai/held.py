"""The logprobs that the front holds for all its clients together, until they have read them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from trtq.serve.protocol import CompletionDelta, StatusError

MAX_HELD = 2**30  # bytes
_SMALL = 2**20  # bytes that a request may hold even then
_A_PIECE = 1024  # bytes, besides its logprobs


@dataclass
class Held:
    size: int = 0


class Share:
    """One request's part of it."""

    def __init__(self, held: Held) -> None:
        self._held, self._size = held, 0

    def add(self, size: int) -> None:
        self._held.size += size
        self._size += size
        if size > 0 and self._held.size > MAX_HELD and self._size > _SMALL:
            message = "Too many logprobs are waiting to be read. Try again later, or ask for fewer."
            raise StatusError(429, message)

    def release(self) -> None:
        self.add(-self._size)

    async def read_ahead(
        self, responses: AsyncGenerator[list[CompletionDelta]]
    ) -> AsyncGenerator[list[CompletionDelta]]:
        """The same responses. They are counted as they arrive, even if the client reads none."""
        waiting: deque[list[CompletionDelta]] = deque()
        changed = asyncio.Event()

        async def read() -> None:
            try:
                async with aclosing(responses):
                    async for pieces in responses:
                        self.add(_size(pieces))
                        waiting.append(pieces)
                        changed.set()
            except Exception:
                waiting.clear()
                self.release()
                raise
            finally:
                changed.set()

        reader = asyncio.create_task(read())
        try:
            while waiting or not reader.done():
                if waiting:
                    yield (pieces := waiting.popleft())
                    self.add(-min(self._size, _size(pieces)))
                else:
                    changed.clear()
                    await changed.wait()
            reader.result()
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)


def _size(pieces: list[CompletionDelta]) -> int:
    return sum(_A_PIECE + sum(map(len, piece["scores"].values())) for piece in pieces)
