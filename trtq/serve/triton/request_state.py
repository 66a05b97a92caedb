"""What each client is owed. A response costs more than a token, so waiting tokens share one."""

import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trtq.runtime.engine_core import Delivery
from trtq.runtime.request import Event, Request

Outputs = dict[str, str | int]  # by the name of a tensor


class Reply(ABC):
    """The answer to one Triton request, which may have several sequences generated."""

    requests: list[Request]
    streams: bool
    has_schema = False  # then `compile` and the last `outputs` may be slow
    echoed = 0  # logprobs of its prompts, each prompt's in one response

    def compile(self, closing: ExitStack) -> None:  # noqa: B027
        """Constrain the requests to their schema. `closing` gives its memory back."""

    @abstractmethod
    def outputs(self, events: list[Event]) -> Outputs:
        """The response for the events since the last one."""


@dataclass(eq=False)
class Client:
    sender: Any
    is_front: bool  # its errors start with an HTTP status
    arrived: float = field(default_factory=time.perf_counter)
    reply: Reply | None = None  # once its request has been read
    unfinished: int = 0  # of its sequences
    events: list[Event] = field(default_factory=list)  # not yet sent
    last_tokens: dict[Request, float] = field(default_factory=dict)
    error: Exception | None = None
    ticket: object = None  # by which the front may withdraw it
    is_withdrawn: bool = False
    closing: ExitStack = field(default_factory=ExitStack)
    writer: ThreadPoolExecutor | None = None  # one thread, if its responses are slow to write

    @property
    def is_cancelled(self) -> bool:
        return self.is_withdrawn or self.sender.is_cancelled()


class Gathered(NamedTuple):
    """Of any number of steps."""

    owed: dict[Client, None]  # each is to get one response
    tokens: int
    seconds: list[tuple[str, float]]  # by the name of a histogram


def is_news(event: Event) -> bool:
    return bool(event.text or event.finish or event.logprobs)


def gather(deliveries: list[Delivery], clients: dict[Request, Client]) -> Gathered:
    """Add the events to their clients, and take the requests that have ended out of `clients`."""
    owed: dict[Client, None] = {}
    tokens, seconds = 0, []
    for moment, events in deliveries:
        gaps = []
        for event in events:
            tokens += not event.error
            if (client := clients.get(event.request)) is None:  # it was cancelled
                continue
            assert client.reply
            if event.error:
                client.error = client.error or event.error
            else:
                if (last := client.last_tokens.get(event.request)) is None:
                    seconds.append(("time_to_first_token_seconds", moment - client.arrived))
                else:
                    gaps.append(moment - last)
                client.last_tokens[event.request] = moment
                client.events.append(event)
            if event.finish:
                seconds.append(("request_seconds", moment - client.arrived))
            if event.is_last:
                client.unfinished -= 1
                del clients[event.request]
            has_news = client.reply.streams and is_news(event)
            if has_news or client.error or not client.unfinished:
                owed[client] = None
        if gaps:  # one a step, because each observation is a call into the server
            seconds.append(("inter_token_seconds", max(gaps)))
    return Gathered(owed, tokens, seconds)
