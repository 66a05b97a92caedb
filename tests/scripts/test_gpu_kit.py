import random
import sys
import zipfile

import pytest

from devtools.gpu.kit import KitError, pack, unpack

PYTHON = "{}.{}".format(*sys.version_info)
MOST = 20_000
LIBRARY = random.Random(0).randbytes(50_000)


@pytest.fixture
def groups(tmp_path):
    for name, data in (("small", b"x = 1"), ("large", LIBRARY)):
        (tmp_path / name).mkdir()
        with zipfile.ZipFile(tmp_path / name / f"{name}.whl", "w") as wheel:
            wheel.writestr(f"{name}/file", data)
    return {name: tmp_path / name for name in ("small", "large")}


def test_a_group_is_unpacked_once_all_of_its_archives_have_arrived(groups, tmp_path, capsys):
    archives = pack(groups, PYTHON, tmp_path / "kit", MOST)
    assert [path.name.partition(".")[0] for path in archives] == [
        *("1-small", "2-large", "3-large", "4-large")
    ]
    assert max(path.stat().st_size for path in archives) <= MOST
    (tmp_path / "host").mkdir()
    for count, archive in enumerate(archives, 1):
        archive.rename(tmp_path / "host" / archive.name)
        folders = unpack(tmp_path / "host")
        assert len(folders) == (2 if count == 4 else 1)
    assert "2 of the 3 archives of large" in capsys.readouterr().out
    assert (folders[0] / "small/file").read_bytes() == b"x = 1"
    assert (folders[1] / "large/file").read_bytes() == LIBRARY


def test_a_cut_archive_and_another_pythons_kit_are_refused(groups, tmp_path):
    archive = pack(groups, PYTHON, tmp_path / "kit", MOST)[1]
    archive.write_bytes(archive.read_bytes()[:-900])
    with pytest.raises(KitError, match=r"2-large.* is damaged"):
        unpack(tmp_path / "kit")
    pack(groups, "3.4", tmp_path / "kit", MOST)
    with pytest.raises(KitError, match=rf"for Python 3\.4.*--python {PYTHON}"):
        unpack(tmp_path / "kit")
