"""Starting the real Triton server on loopback, with none of `trtq serve`'s help."""

import shutil
import socket

import requests

from trtq.serve.triton.server import running, server_command

http = requests.Session()
http.trust_env = False
_claims = []


def free_ports():
    """The first of three in a row, which no other test process will be given.

    Triton takes seconds to listen, so a port that is merely free could be given out twice. The
    claim is an abstract socket's name, which the kernel frees when this process ends.
    """
    for port in range(20000, 32000, 3):  # below the ports that the kernel gives to clients
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0trtq-tests-{port}")
            for offset in range(3):
                socket.create_server(("127.0.0.1", port + offset)).close()
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        return port
    raise AssertionError("no three ports in a row are free")


def tritonserver(folder, *arguments, **settings):
    """Started in `folder`. Returns a context in which it runs, and its HTTP port."""
    shutil.rmtree(folder / "backends", ignore_errors=True)
    (command, environment), port = server_command(folder), free_ports()
    for offset, service in enumerate(("http", "grpc", "metrics")):
        command += [f"--{service}-address=127.0.0.1", f"--{service}-port={port + offset}"]
    return running([*command, *arguments], environment | settings, folder, print), port
