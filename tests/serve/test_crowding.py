"""Clients that take much or send nothing must not keep the others from being answered."""

import asyncio
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from devtools.helpers import PATIENCE, wait_until
from devtools.serving import (
    connections,
    free_ports,
    grpc_stream,
    http,
    is_closed,
    metrics,
    post,
    wait_for,
    wait_until_idle,
)
from trtq import TrtqError
from trtq.serve.sockets import bound, share
from trtq.util import connections as limited

pytestmark = pytest.mark.xdist_group("api server")
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
MORE_MEMORY = 512 * 2**20  # for each process
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"  # a greeting, and no settings
# 12 choices of 4,091 tokens with 21 logprobs each are 98% of the limit.
ECHOES = {"prompt": [[7] * 4090] * 12, "echo": True, "logprobs": 20, "max_tokens": 1}
TOO_MANY = {"n": 16, "logprobs": True, "top_logprobs": 20, "max_tokens": 4000}


def slow_schema(factor):
    schema = {"type": "integer", "multipleOf": factor}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


# What runs beside the idle connections: a path, a body, and the statuses that it may get.
COSTLY = [
    (COMPLETE, {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "logprobs": 5}, {200}),
    (COMPLETE, ECHOES, {200}),
    (CHAT, HI | TOO_MANY, {400}),
    # The server remembers a schema's cost, so no other test has these.
    *((CHAT, HI | slow_schema(89999999 - 2 * n), {400, 429}) for n in range(6)),
]


@contextmanager
def memory_capped(server):
    parent = psutil.Process(server.process.pid)
    (triton,) = parent.children()
    with ExitStack() as stack:
        for process in (parent, triton, *triton.children()):
            before = process.rlimit(resource.RLIMIT_DATA)
            stack.callback(process.rlimit, resource.RLIMIT_DATA, before)
            cap = process.memory_info().data + MORE_MEMORY
            process.rlimit(resource.RLIMIT_DATA, (cap, before[1]))
        yield


def assert_answers(server):
    http.close()  # so that each needs a new connection
    for path in ("/health", "/v2/health/live"):
        assert http.get(server.url + path, timeout=PATIENCE).status_code == 200
    assert post(server, CHAT, HI).json()["usage"]["completion_tokens"]
    assert "requests_running" in metrics(server)
    client, replies = grpc_stream(
        server, server.model, server.headers, text_input="a", max_tokens=1
    )
    assert replies.get(timeout=PATIENCE).as_numpy("num_output_tokens") == 1
    client.close()


def test_with_1024_files_and_capped_memory_a_crowd_leaves_health_and_chat_answering(api_server):
    assert psutil.Process(api_server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
    cancelled = wait_until_idle(api_server)["requests_total cancelled"]
    long = {"max_tokens": 4000, "ignore_eos": True}
    stream = post(api_server, COMPLETE, long | {"prompt": "a", "stream": True}, stream=True)
    client, _ = grpc_stream(
        api_server, api_server.model, api_server.headers, text_input="a", **long
    )
    wait_for(api_server, requests_running=2)

    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {api_server.key}\r\n"
    beginnings = {
        api_server.port: (b"", head.encode(), f"{head}content-length: 9\r\n\r\n{{".encode()),
        api_server.port + 1: (b"", HTTP2[:5], HTTP2),
        api_server.port + 2: (
            b"",
            b"GET /met",
            b"GET /metrics HTTP/1.1\r\nhost: localhost\r\n\r\n",
        ),
    }
    with memory_capped(api_server), ExitStack() as stack, ThreadPoolExecutor(len(COSTLY)) as pool:
        for port, kinds in beginnings.items():
            crowds = [stack.enter_context(connections(port, 400, first)) for first in kinds]
            wait_until(lambda crowds=crowds: all(map(is_closed, crowds[0])))
        # Those that were being answered have kept their connections.
        assert metrics(api_server)["requests_total cancelled"] == cancelled
        stream.close()
        client.stop_stream(cancel_requests=True)

        costly = [pool.submit(post, api_server, path, body) for path, body, _ in COSTLY]
        assert_answers(api_server)
        for future, (*_, statuses) in zip(costly, COSTLY, strict=True):
            assert (reply := future.result()).status_code in statuses, reply.text[:200]
        assert_answers(api_server)
    assert "Traceback" not in "".join(api_server.log)
    http.close()
    wait_until_idle(api_server)


def with_a_port(limit, idle_seconds, test):
    """`test` gets a function that connects, and returns the client's and the server's side."""

    async def run():
        accepted = asyncio.Queue()

        def protocol_factory(connection):
            accepted.put_nowait(connection)
            return asyncio.Protocol()

        async def connect():
            client = stack.enter_context(socket.create_connection(port.getsockname()))
            connection = await accepted.get()
            await until(lambda: hasattr(connection, "transport"))
            return client, connection

        with socket.create_server(("127.0.0.1", 0)) as port, ExitStack() as stack:
            server = await limited.Connections(limit, idle_seconds).listen(port, protocol_factory)
            async with asyncio.timeout(60):
                await test(connect)
            server.close()

    asyncio.run(run())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_a_new_connection_takes_the_place_of_the_longest_idle_and_never_of_a_busy_one():
    async def test(connect):
        clients, served = zip(*[await connect() for _ in range(4)], strict=True)
        with served[0].busy():
            served[1].renew()
            _, last = await connect()
            await until(lambda: any(map(is_closed, clients)))
            assert list(map(is_closed, clients)) == [False, False, True, False]
            with served[1].busy(), served[3].busy(), served[3].busy():
                with pytest.raises(limited.Crowded, match="3 connections"), last.busy():
                    pass
                await connect()  # as a health check would
            with served[3].busy():
                pass

    with_a_port(4, PATIENCE, test)


def test_a_connection_is_closed_if_it_is_idle_or_reads_nothing(monkeypatch):
    async def test(connect):
        _, busy = await connect()
        with busy.busy():
            idle, _ = await connect()
            await until(lambda: is_closed(idle))
            assert not busy.transport.is_closing()
            busy.transport.write(bytes(2**25))
            await until(busy.transport.is_closing)

    monkeypatch.setattr(limited, "UNREAD_SECONDS", 0.2)
    with_a_port(4, 0.2, test)


def test_a_port_is_its_servers_alone_before_that_listens_and_free_as_soon_as_it_stops():
    port = free_ports()
    for _ in range(2):  # the second time, a connection of the first still lingers
        with bound("127.0.0.1", port) as claim:
            with pytest.raises(TrtqError, match="another --port"):
                bound("127.0.0.1", port)
            share(claim, True)
            claim.listen()
            with socket.create_connection(("127.0.0.1", port)):
                claim.accept()[0].close()
