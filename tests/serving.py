"""Starting the real Triton server on loopback, with none of `trtq serve`'s help."""

import os
import shutil
import socket

import requests

from trtq.deploy.server import running, server_command

http = requests.Session()
http.trust_env = False


def free_ports():
    """The first of three in a row."""
    for port in range(20000 + os.getpid() % 3000 * 3, 32000, 3):
        try:
            for offset in range(3):
                socket.create_server(("127.0.0.1", port + offset)).close()
        except OSError:
            continue
        return port
    raise AssertionError


def tritonserver(folder, *arguments, **settings):
    """Started in `folder`. Returns a context in which it runs, and its HTTP port."""
    shutil.rmtree(folder / "backends", ignore_errors=True)
    (command, environment), port = server_command(folder), free_ports()
    for offset, service in enumerate(("http", "grpc", "metrics")):
        command += [f"--{service}-address=127.0.0.1", f"--{service}-port={port + offset}"]
    return running([*command, *arguments], environment | settings, folder, print), port
