"""Where the ranks of a split bundle run, the secret that they share, and how long they wait."""

import ipaddress
import os
import secrets
import tempfile
from contextlib import suppress
from typing import NamedTuple

from trtq.bundle.layout import PLAN, REPORT, TRITON_CONFIG
from trtq.bundle.store import Bundle
from trtq.errors import TrtqError
from trtq.util.cache import cache_folder, key_of, source_key
from trtq.util.messages import brief

LOOPBACK = "127.0.0.1"
MAX_NODES = 256
_TIMEOUT = 30  # seconds
# How many times the timeout the ranks have for the rendezvous, for loading, and for any one step.
PATIENCE = 20
SECRET = "TRTQ_RANK_SECRET"
_MIN_SECRET_LENGTH = 16
_OWN_SECRET = secrets.token_hex()  # for ranks that this process starts


class Hosts(NamedTuple):
    nodes: int = 1
    address: str = LOOPBACK  # where rank 0 listens for the others
    port: int = 0  # 0 takes any that is free

    @staticmethod
    def parse(nodes: int, master: str | None) -> "Hosts":
        if master is None:
            if nodes > 1:
                raise TrtqError(
                    f"With {nodes} nodes, give --master HOST:PORT, where node 0 is to listen."
                )
            return Hosts()
        address, _, port = master.strip().rpartition(":")
        address = address.removeprefix("[").removesuffix("]")
        if not (address and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
            raise TrtqError(f"--master is {brief(master)}. Give HOST:PORT, such as 10.0.0.1:29500.")
        if not address.strip("0.:"):
            raise TrtqError(f"--master is {master}. Give an address that other nodes can reach.")
        return Hosts(nodes, address, int(port))

    def ranks_on(self, node: int, bundle: Bundle) -> range:
        gpus = bundle.manifest.contract.parallel.gpus
        if gpus % self.nodes:
            raise TrtqError(
                f"{bundle.manifest.model} is built for {gpus} GPU{'s' if gpus > 1 else ''}, which "
                f"{self.nodes} nodes cannot share evenly. Change --nodes, or build it with "
                "another target.tensor_parallel or target.pipeline_parallel."
            )
        if node >= self.nodes:
            raise TrtqError(f"--node-rank is {node}, but must be below --nodes, {self.nodes}.")
        each = gpus // self.nodes
        return range(node * each, (node + 1) * each)


def rank_timeout() -> int:
    """A rank may be silent for so many seconds."""
    text = os.environ.get("TRTQ_RANK_TIMEOUT") or str(_TIMEOUT)
    if not (text.isdecimal() and len(text) < 6 and int(text) >= 2):
        raise TrtqError(f"TRTQ_RANK_TIMEOUT is {brief(text)}. Use 2 to 99999 seconds.")
    return int(text)


def shared_secret(hosts: Hosts) -> str:
    if (given := os.environ.get(SECRET, "").strip()) and len(given) >= _MIN_SECRET_LENGTH:
        return given
    if hosts.nodes == 1:
        return _OWN_SECRET
    if not given and _is_loopback(hosts.address):
        return _secret_of_this_user()
    raise TrtqError(
        f"With {hosts.nodes} nodes, set {SECRET} to the same secret on each, of at least "
        f"{_MIN_SECRET_LENGTH} characters. `openssl rand -hex 16` makes one."
    )


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


def _secret_of_this_user() -> str:
    """Nodes that are all on this host share a file."""
    path = cache_folder() / f"rank-secret-{os.geteuid()}"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
        print(secrets.token_hex(), file=new, flush=True)
        os.link(new.name, path)  # of nodes that start together, only one succeeds
    if (found := path.lstat()).st_uid != os.geteuid() or found.st_mode & 0o077:
        raise TrtqError(f"{path} is not yours alone. Remove it, or set {SECRET}.")
    return path.read_text().strip()


def identity(bundle: Bundle) -> str:
    """Two hosts have one identity only if they compute the same model, with the same code."""
    manifest = bundle.manifest
    files = {n: f for n, f in manifest.files.items() if n not in (PLAN, REPORT, TRITON_CONFIG)}
    return key_of(source_key("trtq", "trtq_plugins"), manifest.contract, sorted(files.items()))
