"""Claiming ports, and writing addresses."""

import socket
from typing import NamedTuple

from trtq.errors import TrtqError


class Ports(NamedTuple):
    http: socket.socket
    grpc: socket.socket | None  # None for a Triton that somebody else runs
    metrics: socket.socket


def bound(host: str, port: int) -> socket.socket:
    """Claim a port without listening, so that clients are refused until the model is ready."""
    claim = None
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        claim = socket.socket(*kind)
        try:
            claim.bind(address)
        except OSError:  # perhaps for an earlier server's connections, which linger for a minute
            share(claim, True)
            claim.bind(address)
            share(claim, False)
    except (OSError, UnicodeError) as error:
        if claim:
            claim.close()
        raise TrtqError(
            f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}. The server "
            "takes three ports from --port on; choose another --port or --host."
        ) from None
    return claim


def share(claim: socket.socket, is_shared: bool) -> None:
    """Until it listens, a shared port can be bound again. Share it then, for the next server."""
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_shared)


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
