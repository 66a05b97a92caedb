import sys

import pytest

from trtq.util.cache import source_key


@pytest.fixture
def package(tmp_path, monkeypatch):
    for name in ("__init__.py", "stage.py", "inner/page.html"):
        (tmp_path / "planted" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "planted" / name).write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "planted"
    sys.modules.pop("planted", None)
    source_key.cache_clear()


@pytest.mark.parametrize(
    ("name", "file"),
    [("planted.stage", "stage.py"), ("planted", "stage.py"), ("planted", "inner/page.html")],
)
def test_a_source_key_changes_with_its_code(package, name, file):
    before = source_key(name)
    (package / file).write_text("# changed")
    source_key.cache_clear()
    assert source_key(name) != before


@pytest.mark.parametrize("name", ["planted.moved", "planted.inner", "nowhere.stage"])
def test_code_that_was_moved_away_has_no_source_key(package, name):
    with pytest.raises(ModuleNotFoundError):
        source_key("planted.stage", name)
