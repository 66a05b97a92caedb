"""What the hosts of a split bundle must have in common."""

import importlib
import shutil
from pathlib import Path

import pytest

from trtq.bundle.store import Bundle
from trtq.runtime.ranks.hosts import identity
from trtq.util.cache import source_key


@pytest.mark.parametrize(
    ("package", "file"), [("trtq", "runtime/session.py"), ("trtq_plugins", "plugin.py")]
)
def test_hosts_must_have_the_same_source_in_any_folder(
    package, file, fp8_bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr("trtq.runtime.ranks.hosts.source_key", source_key.__wrapped__)  # uncached
    bundle, spec = Bundle.open(fp8_bundle), importlib.import_module(package).__spec__
    ours, theirs = identity(bundle), shutil.copytree(Path(spec.origin).parent, tmp_path / package)
    monkeypatch.setattr(spec, "origin", str(theirs / "__init__.py"))
    assert identity(bundle) == ours
    with (theirs / file).open("a") as source:
        source.write("EDITED = True\n")
    assert identity(bundle) != ours
