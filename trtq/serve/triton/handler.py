"""Every Triton request from its arrival to its last response, each with exactly one outcome."""

import json
import math
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from trtq.errors import TrtqError
from trtq.runtime.engine_core import EngineThread
from trtq.runtime.request import Event, Request
from trtq.runtime.scheduler import QueueFull
from trtq.runtime.session import Session
from trtq.serve import protocol
from trtq.serve.budget import Budget
from trtq.serve.protocol import StatusError
from trtq.serve.tensors import TensorReply
from trtq.serve.triton import reply as asks
from trtq.serve.triton.grammar import Grammars, SchemaError
from trtq.serve.triton.request_state import Client, Outputs, Reply, is_news

_READERS = 8  # threads, for each of the two kinds of request
_QUICK = 2**16  # characters of plain text, which are tokenized in milliseconds
_FEW_ECHOED = 2**13  # logprobs, which are written in milliseconds
_MAX_ECHOED = 2**23  # by all open requests
_MAX_VALUES = 1024  # in a tensor that is worth reading
# By HTTP status: an outcome, and Triton's code for it. Any other status is a refusal.
_OUTCOMES = {
    **dict.fromkeys((429, 503), ("unavailable", "UNAVAILABLE")),
    499: ("cancelled", "CANCELLED"),
    500: ("failed", "INTERNAL"),
}
OUTCOMES = ("completed", "refused", "unavailable", "cancelled", "failed")


class RequestHandler:
    """Triton's thread calls `accept`, the thread that responds calls the rest."""

    def __init__(self, session: Session, worker: EngineThread) -> None:
        self._session, self._worker = session, worker
        self._grammars = Grammars(session.tokenizer, session.runner.contract.vocab_size)
        self._max_open = session.capacity + 4 * _READERS
        # A template or a long text can take seconds, and must not hold up the others.
        self._quick, self._slow = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(_READERS)
        # These mostly wait for a child process, and no request waits for one of them.
        self._schemas = ThreadPoolExecutor(self._max_open)
        self._echoes = Budget(_MAX_ECHOED, _FEW_ECHOED, "echoes with logprobs")
        self._lock = threading.Lock()
        self.clients: dict[Request, Client] = {}
        self.open: set[Client] = set()  # with those whose requests are still being read
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.is_closed = False  # to new requests

    def accept(self, incoming: Any) -> None:
        client = Client(incoming.get_response_sender(), is_front=False)
        try:
            parameters = json.loads(incoming.parameters() or "{}")
            kind = parameters.pop(protocol.FRONT, None)
            client.is_front, client.ticket = kind is not None, parameters.pop(protocol.TICKET, None)
            if kind == protocol.WITHDRAW:
                self._withdraw(client.ticket)
                return _send(client, {"text_output": ""}, is_last=True)
            if kind == protocol.DESCRIBE:
                return _send(client, {"text_output": asks.describe(self._session)}, is_last=True)
            if kind not in (None, protocol.TENSORS, protocol.ASK):
                raise TrtqError("The front and the model have different versions of trtq.")
            given = _inputs(incoming)
            with self._lock:
                if self.is_closed:
                    raise protocol.stopping()
                if len(self.open) >= self._max_open:
                    raise StatusError(429, "The queue is full. Try again later.")
                self.open.add(client)
        except Exception as error:
            return self._fail(client, error, is_reading=True)
        readers = self._quick if _is_quick(given) else self._slow
        readers.submit(self._read, client, kind, given, parameters)

    def _withdraw(self, ticket: object) -> None:
        with self._lock:
            for client in self.open:
                client.is_withdrawn |= bool(ticket) and client.ticket == ticket

    def _read(
        self, client: Client, kind: str | None, given: dict[str, Any], parameters: dict[str, Any]
    ) -> None:
        session = self._session
        try:
            if client.is_cancelled:
                raise StatusError(499, "Cancelled.")
            reply: Reply
            if kind == protocol.ASK:
                ask = asks.read_ask(given.get("text_input", ""))
                reply = asks.AskReply(session, self._grammars, ask)
            else:
                reply = TensorReply(session, given, parameters)
            client.closing.enter_context(self._echoes.holding(reply.echoed))
        except Exception as error:
            return self._fail(client, error, is_reading=True)
        if reply.has_schema:
            self._schemas.submit(self._compile, client, reply)
        else:
            self._submit(client, reply)

    def _compile(self, client: Client, reply: Reply) -> None:
        try:
            reply.compile(client.closing)
        except Exception as error:
            return self._fail(client, error, is_reading=True)
        self._submit(client, reply)

    def _submit(self, client: Client, reply: Reply) -> None:
        client.reply, client.unfinished = reply, len(reply.requests)
        with self._lock:  # so that no request is cancelled before it is submitted
            for request in reply.requests:
                self.clients[request] = client
                self._worker.submit(request)

    def answer(self, client: Client) -> None:
        """Send what it is owed."""
        reply = client.reply
        assert reply
        events, client.events = client.events, []
        is_last, error = not (client.unfinished or client.error), client.error
        if not client.writer and (reply.echoed > _FEW_ECHOED or (reply.has_schema and is_last)):
            client.writer = ThreadPoolExecutor(1)
            client.closing.callback(client.writer.shutdown, wait=False)
        self._in_turn(client, self._answer, reply, events, is_last, error)

    def _answer(
        self,
        client: Client,
        reply: Reply,
        events: list[Event],
        is_last: bool,
        error: Exception | None,
    ) -> None:
        try:
            if is_last or (reply.streams and any(map(is_news, events))):
                _send(client, reply.outputs(events), is_last=is_last)
        except Exception as own:
            error = error or own
        if error:
            self._fail(client, error)
        elif is_last:
            self._close(client, "completed")

    def _in_turn(self, client: Client, work: Callable[..., None], *arguments: object) -> None:
        """On the client's own thread, if it has one, and then only while it has no outcome."""

        def if_open() -> None:
            if client in self.open:
                work(client, *arguments)

        if client.writer is None:
            return work(client, *arguments)
        with suppress(RuntimeError):  # it has been closed
            client.writer.submit(if_open)

    def drop_cancelled(self) -> None:
        for client in self._generating():
            if client.is_cancelled:
                self._in_turn(client, self._fail, StatusError(499, "Cancelled."))

    def cut_off(self) -> None:
        for client in self._generating():
            self._in_turn(client, self._fail, protocol.stopping())

    def stop_reading(self) -> None:
        self.is_closed = True
        self._quick.shutdown()
        self._slow.shutdown()
        self._schemas.shutdown()

    def _generating(self) -> set[Client]:
        with self._lock:
            return set(self.clients.values())

    def _close(self, client: Client, outcome: str) -> None:
        client.closing.close()
        with self._lock:
            for request in client.reply.requests if client.reply else ():
                if self.clients.pop(request, None):
                    self._worker.abort(request)
            self.outcomes[outcome] += 1
            self.open.discard(client)

    def _fail(self, client: Client, error: Exception, *, is_reading: bool = False) -> None:
        status, message = 500, str(error)
        if isinstance(error, StatusError):
            status = error.status
        elif isinstance(error, QueueFull):
            status = 429
        elif isinstance(error, TrtqError if is_reading else SchemaError):
            status = 400
        elif not isinstance(error, TrtqError):
            message = f"{type(error).__name__}: {error}"
        outcome, code = _OUTCOMES.get(status, ("refused", "INVALID_ARG"))
        message = f"{status} {message}" if client.is_front else message
        message = message.replace("\0", " ").encode(errors="replace").decode()
        failure = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
        try:
            flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            client.sender.send(pb_utils.InferenceResponse(error=failure), flags=flags)
        finally:
            self._close(client, outcome)


def _inputs(incoming: Any) -> dict[str, Any]:
    given = {}
    for tensor in incoming.inputs():
        if (count := math.prod(tensor.shape())) > _MAX_VALUES:
            raise TrtqError(f"{tensor.name()} has {count:,} values. Give fewer.")
        name, values = tensor.name(), tensor.as_numpy().reshape(-1).tolist()
        try:
            values = [value.decode() if isinstance(value, bytes) else value for value in values]
        except UnicodeDecodeError:
            raise TrtqError(f"{name} is not valid UTF-8.") from None
        given[name] = values if name == "stop_words" else values[0]
    return given


def _is_quick(given: dict[str, Any]) -> bool:
    """Short, and with no template. A JSON request shows that without parsing."""
    text = given.get("text_input", "")
    is_plain = "messages" not in given and '"messages":' not in text
    return is_plain and len(text) < _QUICK


def _send(client: Client, outputs: Outputs, *, is_last: bool) -> None:
    tensors = [
        pb_utils.Tensor(name, np.array([[value.encode()]], dtype=object))
        if isinstance(value, str)
        else pb_utils.Tensor(name, np.array([[value]], dtype=np.int32))
        for name, value in outputs.items()
    ]
    flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_last else 0
    client.sender.send(pb_utils.InferenceResponse(tensors), flags=flags)
