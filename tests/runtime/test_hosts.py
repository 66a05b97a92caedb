"""What the hosts of a split bundle must have in common."""

import importlib
import shutil
import threading
from pathlib import Path

import pytest

from devtools.helpers import PATIENCE, wait_until
from devtools.serving import connections, is_closed
from trtq import TrtqError
from trtq.bundle.store import Bundle
from trtq.runtime.distributed import store
from trtq.runtime.distributed.hosts import Hosts, identity, shared_secret
from trtq.util.cache import source_key

SECRET = "TRTQ_RANK_SECRET"


@pytest.mark.parametrize(
    ("package", "file"), [("trtq", "runtime/session.py"), ("trtq_plugins", "plugin.py")]
)
def test_hosts_must_have_the_same_source_in_any_folder(
    package, file, fp8_bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "trtq.runtime.distributed.hosts.source_key", source_key.__wrapped__
    )  # uncached
    bundle, spec = Bundle.open(fp8_bundle), importlib.import_module(package).__spec__
    ours, theirs = identity(bundle), shutil.copytree(Path(spec.origin).parent, tmp_path / package)
    monkeypatch.setattr(spec, "origin", str(theirs / "__init__.py"))
    assert identity(bundle) == ours
    with (theirs / file).open("a") as source:
        source.write("EDITED = True\n")
    assert identity(bundle) != ours


@pytest.mark.parametrize(("address", "secret"), [("192.0.2.1", ""), ("127.0.0.1", "too short")])
def test_hosts_need_a_secret(address, secret, monkeypatch):
    monkeypatch.setenv(SECRET, secret)
    with pytest.raises(TrtqError, match=f"set {SECRET} to the same secret on each, of at least 16"):
        shared_secret(Hosts(2, address, 1))


def test_nodes_on_one_host_share_a_secret_that_only_their_user_can_read(empty_cache, monkeypatch):
    monkeypatch.delenv(SECRET, raising=False)
    secret = shared_secret(Hosts(2))
    (file,) = empty_cache.iterdir()
    assert (len(secret), shared_secret(Hosts(2)), file.stat().st_mode & 0o777) == (
        64,
        secret,
        0o600,
    )
    file.chmod(0o644)
    with pytest.raises(TrtqError, match="is not yours alone"):
        shared_secret(Hosts(2))


def test_without_the_secret_nobody_reads_or_writes_the_store(monkeypatch):
    monkeypatch.setenv(SECRET, "the secret of node 0")
    held = store.hold(Hosts(2), PATIENCE)
    hosts = Hosts(2, port=held.port)
    with connections(held.port, 1, b'["set", "fault", "00"]\n' * 9) as (unproved,):
        wait_until(lambda: is_closed(unproved))
    monkeypatch.setenv(SECRET, "the secret of a stranger")
    with pytest.raises(TrtqError, match=f"another secret. Set the same {SECRET}"):
        store.Store(hosts, PATIENCE)
    assert held.held == {}


def test_a_rank_does_not_join_a_holder_that_admits_anyone(monkeypatch):
    proof = store._proof
    monkeypatch.setattr(  # the holder takes the rank's proof, and has none of its own
        store,
        "_proof",
        lambda secret, side, *rest: proof(
            "" if side == "holder" and threading.current_thread().daemon else secret, side, *rest
        ),
    )
    with pytest.raises(TrtqError, match="another secret"):
        store.hold(Hosts(), PATIENCE)


def test_silent_strangers_keep_no_rank_from_the_rendezvous():
    held = store.hold(Hosts(), PATIENCE)
    with connections(held.port, 1050, b"a") as crowd:
        rank = store.Store(Hosts(port=held.port), PATIENCE)
        wait_until(lambda: sum(not is_closed(each) for each in crowd) <= store.MAX_STRANGERS)
        threading.Timer(0.05, held.set, ("late", b"\0\xff")).start()
        assert rank.get("late") == b"\0\xff"
        for value in "12":
            rank.set_once("first", value)
        assert (held.get("first"), held.add("n", 2), rank.add("n", 3)) == (b"1", 2, 5)
