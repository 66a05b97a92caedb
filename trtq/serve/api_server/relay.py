"""Triton's metadata, statistics and metrics, fetched from its own HTTP sockets."""

import asyncio
import re
from collections import Counter
from pathlib import Path

import httpx2
from starlette.requests import Request
from starlette.responses import Response

from trtq.serve.exchange import Exchange
from trtq.serve.protocol import StatusError
from trtq.util.messages import brief

_MAX_BYTES = 2**16  # these routes take no prompts
_SECONDS = 60
_HEADERS = {"content-type": "application/json", "accept-encoding": "identity"}
# Triton's reasons for a failure, and the outcomes that the model counts under each.
_REASONS = {
    "REJECTED": ("refused", "unavailable"),
    "CANCELED": ("cancelled",),
    "BACKEND": ("failed",),
}


def _fetch(path: Path, method: str, target: str, body: bytes = b"") -> httpx2.Response:
    transport = httpx2.HTTPTransport(uds=str(path), verify=False)  # which loads no certificates
    try:
        with httpx2.Client(transport=transport, timeout=_SECONDS, headers=_HEADERS) as client:
            return client.request(method, f"http://localhost{target}", content=body)
    except httpx2.HTTPError:
        raise StatusError(503, "Triton did not answer.") from None


async def relay(path: Path, model: str, request: Request) -> Response:
    exchange = Exchange.of(request)
    # So Triton sees only paths that this server knows, and cannot take one for another route.
    if (named := request.path_params.get("model", model)) != model:
        raise StatusError(400, f"There is no model {brief(named)}. Use {model}.")
    if len(exchange.body) > _MAX_BYTES:
        raise StatusError(413, f"On this route a body may have {_MAX_BYTES:,} bytes.")
    if exchange.body:
        exchange.json()  # Triton's parser has no limit on nesting
    method, target = "POST" if request.method == "POST" else "GET", request.scope["path"].strip()
    got = await asyncio.to_thread(_fetch, path, method, target, bytes(exchange.body))
    return Response(got.content, got.status_code, media_type=got.headers.get("content-type"))


async def metrics(path: Path | None, answered: Counter[tuple[str, int]], _: Request) -> Response:
    """Serve Triton's metrics, if `path` has them, and the API server's own."""
    text = ""
    if path:
        text = _corrected((await asyncio.to_thread(_fetch, path, "GET", "/metrics")).text)
    name = "trtq_http_responses_total"
    text += f"# HELP {name} HTTP requests that have ended\n# TYPE {name} counter\n"
    for (route, status), count in sorted(answered.items()):
        text += f'{name}{{route="{route}",status="{status}"}} {count}\n'
    return Response(text, media_type="text/plain; version=0.0.4")


def _corrected(text: str) -> str:
    """Triton counts a success as soon as a decoupled model has taken a request."""
    counted = re.findall(r'^trtq_requests_total\{.*outcome="(\w+)".*\} (\S+)$', text, re.M)
    outcomes = Counter({outcome: int(float(count)) for outcome, count in counted})

    def failures(line: re.Match[str]) -> str:
        own = sum(outcomes[outcome] for outcome in _REASONS.get(line[2], ()))
        return f"{line[1]} {int(float(line[3])) + own}"

    successes = rf"\1 {outcomes['completed']}"
    text = re.sub(r"(?m)^(nv_inference_request_success\{.*\}) \S+$", successes, text)
    return re.sub(
        r'(?m)^(nv_inference_request_failure\{.*reason="(\w+)".*\}) (\S+)$', failures, text
    )
