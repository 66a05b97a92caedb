"""Finding out that Triton or its model has frozen, which Triton's own health checks never do."""

import asyncio
from collections.abc import Awaitable, Callable

from trtq.serve.protocol import StatusError
from trtq.serve.triton.server import Server
from trtq.serve.triton_client import TritonClient

SILENT_SECONDS = 15  # before, and then while, a Triton that is not ours is asked if it lives
_TICK_SECONDS = 0.5


async def watch_remote(client: TritonClient) -> None:
    while True:
        await asyncio.sleep(1)
        if client.silence > SILENT_SECONDS and not await client.is_responsive(SILENT_SECONDS):
            client.fail_all(StatusError(503, "The model has stopped answering."))


async def watch_own(client: TritonClient, server: Server, seconds: int) -> None:
    """Watch our own Triton, and return after marking it as failed."""
    beat = 0

    async def triton_answers() -> bool:
        return await client.has_model() is not None

    async def model_answers() -> bool:
        nonlocal beat
        before, beat = beat, server.heartbeat
        # Only a request shows that it takes new ones. An idle model gets none, since they count.
        return beat != before and (
            client.silence < seconds / 2 or await client.is_responsive(seconds)
        )

    watches = {
        asyncio.create_task(_until_silent(triton_answers, seconds)): "Triton",
        asyncio.create_task(_until_silent(model_answers, seconds)): "The model",
    }
    try:
        done, _ = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        server.fail(f"{watches[done.pop()]} has not answered for {seconds} s.")
    finally:
        for watch in watches:
            watch.cancel()


async def _until_silent(answers: Callable[[], Awaitable[bool]], seconds: int) -> None:
    """Count ticks and read no clock, so that a pause of the whole machine is no silence."""
    silent, probe = 0.0, asyncio.ensure_future(answers())
    try:
        while silent < seconds:
            await asyncio.sleep(_TICK_SECONDS)
            silent += _TICK_SECONDS
            if probe.done():
                silent, probe = 0 if probe.result() else silent, asyncio.ensure_future(answers())
    finally:
        probe.cancel()
