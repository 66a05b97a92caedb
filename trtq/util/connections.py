"""A port's connections, limited in number and in idle time, so that a silent one shuts nobody out.

A connection is idle unless its owner marks it busy, which it does only for a whole request from a
known client. So one that sends slowly is idle too.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from trtq.errors import TrtqError

UNREAD_SECONDS = 60  # for which a peer may take nothing of what it is sent
_BACKLOG = 2048
_AT_ONCE = 8  # asyncio accepts so many in a turn of its loop, before any of them is counted


class Crowded(TrtqError):
    """Too many of a port's connections are busy."""


class Connections:
    """At the limit, a new connection takes the place of the one that has been idle for longest."""

    def __init__(self, limit: int, idle_seconds: float) -> None:
        self._limit, self._idle_seconds = limit, idle_seconds
        self._idle: dict[Connection, asyncio.TimerHandle] = {}  # oldest first
        self._busy: Counter[Connection] = Counter()

    async def listen(
        self, port: socket.socket, protocol_factory: Callable[["Connection"], asyncio.Protocol]
    ) -> asyncio.Server:
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self, protocol_factory), sock=port, backlog=_AT_ONCE
        )
        port.listen(_BACKLOG)
        return server

    def add(self, connection: "Connection") -> None:
        if len(self._idle) + len(self._busy) >= self._limit:
            self.remove(oldest := next(iter(self._idle)))
            oldest.transport.abort()
        self._rest(connection)

    def remove(self, connection: "Connection") -> None:
        self._busy.pop(connection, None)
        if timer := self._idle.pop(connection, None):
            timer.cancel()

    def renew(self, connection: "Connection") -> None:
        if connection in self._idle:
            self.remove(connection)
            self._rest(connection)

    @contextmanager
    def busy(self, connection: "Connection") -> Iterator[None]:
        if connection in self._idle:
            if len(self._busy) >= (limit := self._limit * 3 // 4):  # the rest are for health checks
                raise Crowded(f"{limit:,} connections have requests open. Try again later.")
            self._idle.pop(connection).cancel()
            self._busy[connection] = 0
        if connection in self._busy:  # or else it has been lost
            self._busy[connection] += 1
        try:
            yield
        finally:
            if self._busy[connection] > 1:
                self._busy[connection] -= 1
            elif self._busy.pop(connection, None):
                self._rest(connection)

    def _rest(self, connection: "Connection") -> None:
        loop = asyncio.get_running_loop()
        self._idle[connection] = loop.call_later(self._idle_seconds, connection.transport.close)


class Connection(asyncio.Protocol):
    """A connection counts itself, and hands all else to the protocol that the factory makes."""

    def __init__(
        self, port: Connections, protocol_factory: Callable[["Connection"], asyncio.Protocol]
    ):
        self._port, self._inner = port, protocol_factory(self)

    def renew(self) -> None:
        """Start the connection's idle time anew."""
        self._port.renew(self)

    def busy(self) -> AbstractContextManager[None]:
        return self._port.busy(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport, own = transport, transport.get_extra_info("socket")
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(UNREAD_SECONDS * 1000))
        own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._port.add(self)
        self._inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.remove(self)
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
