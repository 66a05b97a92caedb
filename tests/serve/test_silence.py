"""Each way in which a model can stop answering while its processes live, on stand-ins."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from devtools.helpers import PATIENCE, wait_until
from trtq.runtime.engine_core import EngineThread
from trtq.runtime.request import Event
from trtq.serve.api_server import silence


@pytest.mark.parametrize(
    ("frozen", "found"),
    [("Triton", "Triton"), ("Python", "The model"), ("its intake", "The model"), (None, None)],
)
def test_silence_is_found_and_a_long_request_is_none(frozen, found, monkeypatch):
    beats, failures = [], []

    class Server:
        heartbeat = property(lambda _: beats.append(1) or frozen == "Python" or len(beats))
        fail = failures.append

    async def answer(is_frozen):
        await asyncio.sleep(PATIENCE if is_frozen else 0)
        return True

    client = SimpleNamespace(
        silence=PATIENCE,  # a request that is no stream has been open for long
        has_model=lambda: answer(frozen == "Triton"),
        is_responsive=lambda seconds: answer(frozen == "its intake"),
    )

    async def watch():
        task = asyncio.create_task(silence.watch_own(client, Server(), 0.05))
        while not task.done() and len(beats) < 40:  # which is four times the limit
            await asyncio.sleep(0.005)

    monkeypatch.setattr(silence, "_TICK_SECONDS", 0.005)
    asyncio.run(watch())
    assert failures == ([f"{found} has not answered for 0.05 s."] if found else [])


class Engine:
    scheduler, is_idle = SimpleNamespace(waiting=[], running=[]), False

    def __init__(self, step, require_device=lambda: None):
        self._step, self.require_device = step, require_device

    def step(self):
        self.is_idle = True
        return self._step()


def test_a_step_that_hangs_is_a_failure_until_it_ends():
    released = threading.Event()
    thread = EngineThread(Engine(lambda: released.wait(PATIENCE) and []))
    assert wait_until(lambda: thread.failure(0.05)) == "A step has taken over 0.05 s."
    assert thread.failure(PATIENCE) is None
    released.set()
    thread.stop(RuntimeError())
    assert thread.failure(0) is None


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_failed_step_is_a_failure_only_if_the_device_is_lost(is_lost):
    def require_device():
        if is_lost:
            raise RuntimeError("an illegal memory access")

    thread = EngineThread(Engine(lambda: [Event(None, error=RuntimeError())], require_device))
    assert thread.collect(PATIENCE)
    thread.stop(RuntimeError())
    lost = "The GPU takes no more work: an illegal memory access"
    assert thread.failure(PATIENCE) == (lost if is_lost else None)
