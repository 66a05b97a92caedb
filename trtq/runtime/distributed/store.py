"""The keys and values of the rendezvous. Rank 0 holds them, for those who know the secret.

torch's TCPStore would let anyone read and write. Here each side first proves that it knows the
secret, by an HMAC of both sides' random challenges. After that, each line is one call in JSON.
"""

import asyncio
import hmac
import json
import secrets
import socket
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from trtq.errors import TrtqError
from trtq.runtime.distributed.hosts import SECRET, Hosts, shared_secret
from trtq.util.connections import Connection, Connections

LOADED, LEAVING = "loaded", "leaving"  # keys: every rank has, and a node has been told to stop
MAX_STRANGERS = 64  # connections that have proved nothing yet
STRANGER_SECONDS = 10
_MAX_BYTES = 2**20  # in a line
_RETRY_SECONDS = 0.1


class Unreachable(TrtqError):
    """Rank 0's store did not answer."""


def _proof(secret: str, side: str, *challenges: bytes) -> bytes:
    message = b" ".join([side.encode(), *challenges])
    return hmac.new(secret.encode(errors="replace"), message, "sha256").hexdigest().encode()


class Store:
    """A client makes one call at a time. `seconds` limits each, and the wait for rank 0."""

    def __init__(self, hosts: Hosts, seconds: float, *, waits: bool = True) -> None:
        self.port, self._where = hosts.port, f"{hosts.address}:{hosts.port}"
        self.held: dict[str, str] = {}  # for rank 0, all values
        self._lock, deadline = threading.Lock(), time.monotonic() + seconds
        secret = shared_secret(hosts)
        while True:
            with suppress(OSError, UnicodeError):
                return self._connect(hosts, secret, seconds)
            if not waits or time.monotonic() > deadline:
                raise Unreachable(f"Rank 0 did not answer at {self._where}.")
            time.sleep(_RETRY_SECONDS)

    def _connect(self, hosts: Hosts, secret: str, seconds: float) -> None:
        with socket.create_connection((hosts.address, hosts.port), seconds) as own:
            self._file = own.makefile("rwb")  # which keeps the socket open
        weakref.finalize(self, _close, self._file).atexit = False
        self._unanswered, ours = 0, secrets.token_hex().encode()
        theirs = self._exchange(ours)
        proof = self._exchange(_proof(secret, "rank", ours, theirs))
        if not hmac.compare_digest(proof, _proof(secret, "holder", ours, theirs)):
            raise TrtqError(
                f"Node 0 at {self._where} has another secret. Set the same {SECRET} on every node."
            )

    def _exchange(self, line: bytes) -> bytes:
        self._file.write(line + b"\n")
        self._unanswered += 1  # more than one if Ctrl-C ended an earlier wait
        self._file.flush()
        while self._unanswered:
            if not (answer := self._file.readline(_MAX_BYTES)).endswith(b"\n"):
                raise ConnectionResetError
            self._unanswered -= 1
        return answer[:-1]

    def _call(self, *call: object) -> Any:
        try:
            with self._lock:
                return json.loads(self._exchange(json.dumps(call).encode()))
        except OSError:
            raise Unreachable(f"Rank 0 did not answer at {self._where}.") from None

    def set(self, key: str, value: str | bytes) -> None:
        self._call("set", key, _as_text(value))

    def set_once(self, key: str, value: str) -> None:
        self._call("set_once", key, _as_text(value))

    def get(self, key: str) -> bytes:
        """It waits for the key."""
        return bytes.fromhex(self._call("get", key, None))

    def add(self, key: str, number: int) -> int:
        return self._call("add", key, number)

    def check(self, keys: list[str]) -> bool:
        return all(self._call("has", key, None) for key in keys)


def _as_text(value: str | bytes) -> str:
    return (value.encode(errors="replace") if isinstance(value, str) else value).hex()


def _close(file: Any) -> None:
    with suppress(OSError):
        file.close()


class _StoreServer:
    """It runs on a thread of its own."""

    def __init__(self, secret: str) -> None:
        self._secret = secret
        self.values: dict[str, str] = {}
        self._strangers = Connections(MAX_STRANGERS, STRANGER_SECONDS)
        self._changed, self.closing = asyncio.Condition(), asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        def speak(connection: Connection) -> asyncio.Protocol:
            reader = asyncio.StreamReader(_MAX_BYTES)
            return asyncio.StreamReaderProtocol(reader, partial(self._serve, connection))

        server = await self._strangers.listen(listener, speak)
        await self.closing.wait()
        server.close()

    async def _serve(
        self, connection: Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError, ValueError, EOFError, asyncio.CancelledError):
            if await self._admits(reader, writer):
                self._strangers.remove(connection)
                while line := await reader.readline():
                    writer.write(json.dumps(await self._answer(*json.loads(line))).encode() + b"\n")
        writer.close()

    async def _admits(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        ours = secrets.token_hex().encode()
        theirs = (await reader.readexactly(len(ours) + 1))[:-1]
        writer.write(ours + b"\n")
        wanted = _proof(self._secret, "rank", theirs, ours)
        is_right = hmac.compare_digest((await reader.readexactly(len(wanted) + 1))[:-1], wanted)
        writer.write(_proof(self._secret, "holder", theirs, ours) * is_right + b"\n")
        return is_right

    async def _answer(self, call: str, key: str, value: Any) -> object:
        values = self.values
        async with self._changed:
            if call == "has":
                return key in values
            if call == "get":
                await self._changed.wait_for(lambda: key in values)
                return values[key]
            self._changed.notify_all()
            if call == "add":
                total = int(bytes.fromhex(values.get(key, "")) or 0) + value
                values[key] = _as_text(str(total))
                return total
            if call == "set" or key not in values:
                values[key] = value
            return None


def hold(hosts: Hosts, seconds: float) -> Store:
    """Start the server, and return rank 0's own client. The server ends when that is freed."""
    server = _StoreServer(shared_secret(hosts))
    try:
        family, _, _, _, address = socket.getaddrinfo(hosts.address, hosts.port)[0]
        listener = socket.create_server((str(address[0]), hosts.port), family=family)
    except (OSError, UnicodeError) as error:
        raise TrtqError(
            f"Rank 0 cannot listen on {hosts.address}:{hosts.port}: "
            f"{getattr(error, 'strerror', error)}. On node 0, --master must be an address of that "
            "host, with a free port."
        ) from None
    loop = asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(server.run(listener))

    threading.Thread(target=run, name="trtq store", daemon=True).start()
    store = Store(hosts._replace(port=listener.getsockname()[1]), seconds)
    store.held = server.values
    weakref.finalize(store, loop.call_soon_threadsafe, server.closing.set).atexit = False
    return store
