"""The front's connection to the Triton model, over gRPC. Closing a stream cancels its request."""

import asyncio
import json
import re
import struct
import time
import uuid
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from trtq.bundle.triton_config import INPUTS
from trtq.errors import TrtqError
from trtq.serve import protocol
from trtq.serve.protocol import CompletionDelta, Description, GenerateRequest, StatusError

Tensors = dict[str, list[Any]]
Parameters = dict[str, str | int | bool]
_PACKING = {"BOOL": "?", "INT32": "i", "UINT64": "Q", "FP32": "f"}
_PARAMETERS = {bool: "bool_param", int: "int64_param", str: "string_param"}
OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
_PROBE_SECONDS = 5
_WITHDRAW_SECONDS = 30
_Inbox = asyncio.Queue[dict[str, Any] | StatusError | None]  # responses, and then how they ended


class TritonClient:
    def __init__(self, address: str, model: str) -> None:
        """Make it on the event loop that will use it."""
        self.address, self.model = address, model
        self._channel = grpc.aio.insecure_channel(address, OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._open: set[_Inbox] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._heard = time.monotonic()

    @property
    def silence(self) -> float:
        """For how many seconds requests have been open with no response to any of them."""
        return time.monotonic() - self._heard if self._open else 0.0

    def cut_off(self, error: StatusError) -> None:
        for inbox in self._open:
            inbox.put_nowait(StatusError(error.status, str(error)))

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        await self._channel.close()

    async def has_model(self) -> bool | None:
        """Whether Triton calls the model ready, or None if Triton itself is not."""
        options = {"timeout": _PROBE_SECONDS}
        try:
            request = service_pb2.ModelReadyRequest(name=self.model)
            if (await self._stub.ModelReady(request, **options)).ready:
                return True
            server = await self._stub.ServerReady(service_pb2.ServerReadyRequest(), **options)
        except grpc.aio.AioRpcError:
            return None
        return False if server.ready else None

    async def describe(self) -> Description:
        async with aclosing(self.infer(protocol.DESCRIBE, {"stream": [False]})) as responses:
            (response,) = [response async for response in responses]
        return Description.model_validate_json(response["text_output"])

    async def answers(self, seconds: float) -> bool:
        """Triton goes on calling a model ready after its Python has died."""
        try:
            await asyncio.wait_for(self.describe(), seconds)
        except (TimeoutError, TrtqError):
            return False
        return True

    async def ask(self, ask: GenerateRequest) -> AsyncGenerator[list[CompletionDelta]]:
        inputs = {"text_input": [ask.model_dump_json()]}
        async with aclosing(self.infer(protocol.ASK, inputs)) as responses:
            async for response in responses:
                yield json.loads(response["text_output"])

    async def infer(
        self, kind: str, inputs: Tensors, parameters: Parameters | None = None, version: str = ""
    ) -> AsyncGenerator[dict[str, Any]]:
        ticket = {protocol.TICKET: uuid.uuid4().hex}
        request = _request(inputs, (parameters or {}) | ticket | {protocol.FRONT: kind})
        request.model_version, inbox = version, _Inbox()
        if not self._open:
            self._heard = time.monotonic()
        self._open.add(inbox)
        call = self._start(self._call(request, kind, inbox))
        try:
            while isinstance(item := await inbox.get(), dict):
                yield item
        finally:
            self._open.remove(inbox)
            if not call.done():
                self._start(self._withdraw(call, ticket))
        if item:
            raise item

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        return task

    async def _call(self, request: Any, kind: str, inbox: _Inbox) -> None:
        """It reads to the call's end, whether or not anyone takes the responses."""
        request.model_name = self.model
        end: StatusError | None = StatusError(503, "Triton did not answer.")
        try:
            call = self._stub.ModelStreamInfer(iter([request]))
            while (response := await call.read()) is not grpc.aio.EOF:
                self._heard = time.monotonic()
                end = _error(response.error_message, kind) if response.error_message else None
                if not end:
                    inbox.put_nowait(_outputs(response.infer_response))
        except grpc.aio.AioRpcError as failure:
            end = end or StatusError(503, f"Triton did not answer: {failure.code().name}.")
        except (ValueError, struct.error):
            end = StatusError(503, "The model's outputs are not those of trtq.")
        finally:
            inbox.put_nowait(end)

    async def _withdraw(self, call: asyncio.Task[None], ticket: Mapping[str, str]) -> None:
        """Ask the model to end a request. Triton's own cancellation has races that leak."""
        request = _request({"stream": [False]}, {**ticket, protocol.FRONT: protocol.WITHDRAW})
        with suppress(TimeoutError):
            async with asyncio.timeout(_WITHDRAW_SECONDS):
                while not call.done():  # again, if it overtook the request
                    await self._call(request, protocol.WITHDRAW, _Inbox())
                    await asyncio.wait([call], timeout=1)
        call.cancel()


def _request(inputs: Tensors, parameters: Parameters) -> Any:
    request = service_pb2.ModelInferRequest()
    for name, values in inputs.items():
        kind = INPUTS[name].removeprefix("TYPE_")
        if kind == "STRING":
            texts = (value.encode() for value in values)
            kind, data = "BYTES", b"".join(struct.pack("<I", len(text)) + text for text in texts)
        else:
            try:
                data = struct.pack(f"<{len(values)}{_PACKING[kind]}", *values)
            except (struct.error, OverflowError):
                raise StatusError(400, f"{name} does not fit in its type, {kind}.") from None
        request.inputs.add(name=name, datatype=kind, shape=[1, len(values)])
        request.raw_input_contents.append(data)
    for name, value in parameters.items():
        setattr(request.parameters[name], _PARAMETERS[type(value)], value)
    return request


def _outputs(response: Any) -> dict[str, Any]:
    """As Triton's own /generate gives them. Each tensor holds one value."""
    outputs = {"model_name": response.model_name, "model_version": response.model_version}
    for tensor, data in zip(response.outputs, response.raw_output_contents, strict=True):
        is_text = tensor.datatype == "BYTES"
        outputs[tensor.name] = data[4:].decode() if is_text else struct.unpack("<i", data)[0]
    return outputs


def _error(message: str, kind: str) -> StatusError:
    if found := re.fullmatch(r"([45]\d\d) (.*)", message, re.S):
        return StatusError(int(found[1]), found[2])
    # Triton's own, which it has for bad tensors and for a model that is not loaded.
    is_bad = kind == protocol.TENSORS and not re.search("not ready|exiting", message)
    return StatusError(400 if is_bad else 503, message)
