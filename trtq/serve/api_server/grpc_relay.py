"""The gRPC port. It checks the key, and passes the calls that clients may make on to Triton.

gRPC's own listener cannot drop a silent connection to make room. So the API server accepts, and
carries each connection's bytes to a gRPC server of its own on a Unix socket.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from trtq.serve.api_server.access import Access
from trtq.serve.protocol import MAX_BYTES, StatusError
from trtq.serve.triton_client import OPTIONS, PROBE_SECONDS
from trtq.util.connections import UNREAD_SECONDS, Connection, Crowded

MAX_CALLS = 4096
_SERVICE = "/inference.GRPCInferenceService/"
_RELAYED = frozenset(
    _SERVICE + name
    for name in (
        *("ModelInfer", "ModelStreamInfer", "ModelStatistics"),
        *("ServerMetadata", "ModelMetadata", "ModelConfig", "RepositoryIndex"),
    )
)
_CHECK = "/grpc.health.v1.Health/Check"  # which Kubernetes calls
_SERVING = {True: b"\x08\x01", False: b"\x08\x02"}  # its reply
_PROBES = (_CHECK, *(_SERVICE + name for name in ("ServerLive", "ServerReady", "ModelReady")))
_MAX_PROBES = 8  # whose messages are being read, since they need no key
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_BYTES),
    ("grpc.max_concurrent_streams", 1024),
    ("grpc.max_connection_idle_ms", 60_000),  # a polite end, before the port's own limit
)
_CODES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}
_CHUNK = 2**16
_IsReady = Callable[[str | None, str], Awaitable[bool]]  # for a model and a version, or ""


class GrpcRelay:
    """Make the relay on the event loop that will use it."""

    def __init__(
        self,
        triton: str,
        path: Path,
        access: Access,
        is_live: Callable[[], bool],
        is_ready: _IsReady,
    ) -> None:
        self._path, self._access, self._is_live, self._is_ready = path, access, is_live, is_ready
        self._channel = grpc.aio.insecure_channel(triton, OPTIONS)
        self._server = grpc.aio.server(handlers=[self], options=_OPTIONS)
        self._connections: dict[str, Connection] = {}  # by what gRPC calls the peer
        self._probes = asyncio.Semaphore(_MAX_PROBES)
        self._open = 0

    async def start(self) -> None:
        self._server.add_insecure_port(f"unix:{self._path}")
        await self._server.start()

    async def close(self) -> None:
        await self._server.stop(grace=0.5)
        await self._channel.close()

    def protocol_factory(self, connection: Connection) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(
            asyncio.StreamReader(), partial(self._carry, connection)
        )

    async def _carry(
        self, connection: Connection, outer: asyncio.StreamReader, to_outer: asyncio.StreamWriter
    ) -> None:
        async with AsyncExitStack() as stack:
            stack.enter_context(suppress(OSError, asyncio.CancelledError))
            stack.callback(to_outer.close)
            if not (first := await outer.read(_CHUNK)):
                return
            own = stack.enter_context(socket.socket(socket.AF_UNIX))
            own.bind("")  # the system chooses a name
            own.setblocking(False)
            own.connect(str(self._path))
            peer = f"unix-abstract:{own.getsockname()[1:].decode()}"
            self._connections[peer] = connection
            stack.callback(self._connections.pop, peer)
            inner, to_inner = await asyncio.open_unix_connection(sock=own)
            stack.callback(to_inner.transport.abort)
            to_inner.write(first)
            ways = [
                asyncio.create_task(_copy(*way)) for way in ((outer, to_inner), (inner, to_outer))
            ]
            for way in ways:
                stack.callback(way.cancel)
            await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)

    def service(self, details: Any) -> Any:
        """gRPC gets each call's handler here. On the wire, every kind of call is two streams."""
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, details.method))

    async def _serve(self, method: str, requests: AsyncIterator[bytes], context: Any) -> None:
        try:
            if method in _PROBES:
                return await context.write(await self._probe(method, context))
            metadata = dict(context.invocation_metadata())
            self._access.require_key(metadata.get("authorization", ""))
            if method not in _RELAYED:
                raise StatusError(403, "trtq serve has inference, health, metadata and statistics.")
            if self._open >= MAX_CALLS:
                raise Crowded(f"{MAX_CALLS:,} calls are open. Try again later.")
            if connection := self._connections.get(context.peer()):
                with connection.busy():
                    await self._relay(method, metadata, requests, context)
        except StatusError as error:
            await context.abort(grpc.StatusCode[_CODES[error.status]], str(error))
        except Crowded as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "The client is too slow.")
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "")

    async def _relay(
        self, method: str, metadata: dict[str, str], requests: AsyncIterator[bytes], context: Any
    ) -> None:
        passed = [item for item in metadata.items() if item[0] == "triton_grpc_error"]
        call = self._channel.stream_stream(method)(requests, metadata=passed)
        self._open += 1
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                async with asyncio.timeout(UNREAD_SECONDS):
                    await context.write(response)
        finally:
            self._open -= 1
            call.cancel()

    async def _probe(self, method: str, context: Any) -> bytes:
        if method.endswith("ServerLive"):
            return service_pb2.ServerLiveResponse(live=self._is_live()).SerializeToString()
        request = service_pb2.ModelReadyRequest()
        if method.endswith("ModelReady"):
            async with asyncio.timeout(PROBE_SECONDS), self._probes:
                message = await context.read()
            try:
                request.ParseFromString(message or b"")
            except DecodeError:
                raise StatusError(400, "The message is no ModelReadyRequest.") from None
        is_ready = await self._is_ready(request.name or None, request.version)
        if method == _CHECK:
            return _SERVING[is_ready]
        return service_pb2.ModelReadyResponse(ready=is_ready).SerializeToString()  # as the server's


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_CHUNK):
            writer.write(data)
            await writer.drain()
