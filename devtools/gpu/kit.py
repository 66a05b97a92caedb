"""Wheels for an offline host, in archives that are small enough to carry there."""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

MAX_BYTES = 60 * 2**20
GROUPS = {
    "wheels": (
        *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
        "msgspec",
        *("tritonclient", "protobuf"),  # its schema needs a protobuf as new as its own
    ),
    "tensorrt-rtx": (
        *("tensorrt-rtx", "tensorrt-rtx-cu13"),
        *("tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu13-libs"),
    ),
}
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")
_LABEL, _PIECE = "label.json", "piece"


class KitError(Exception):
    pass


def download(packages: Sequence[str], python: str, folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "--quiet"]
    host = [f"--python-version={python}", *(f"--platform={name}" for name in _PLATFORMS)]
    for package in packages:
        wheel = metadata.distribution(package).read_text("WHEEL") or ""
        # One that is pure Python may be published only as source, so pip makes its wheel here.
        if "py3-none-any" in wheel:
            command = ["wheel", "--wheel-dir", str(folder)]
        else:
            command = ["download", "--dest", str(folder), "--only-binary=:all:", *host]
        pinned = f"{package}=={metadata.version(package)}"
        subprocess.run([*pip, *command, "--no-deps", pinned], check=True)


def pack(groups: dict[str, Path], python: str, kit: Path, most: int = MAX_BYTES) -> list[Path]:
    """Each group is a folder of wheels. It becomes one zip file, cut into equal pieces."""
    kit.mkdir(parents=True, exist_ok=True)
    for stale in kit.glob("*.kit.zip"):
        stale.unlink()
    archives: list[Path] = []
    for group, wheels in groups.items():
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as whole:
            for wheel in sorted(wheels.glob("*.whl")):
                whole.write(wheel, wheel.name)
        data = file.getvalue()
        count = -(-len(data) // (most - 1024))  # the rest is for the label
        size, digest = -(-len(data) // count), hashlib.sha256(data).hexdigest()
        for index in range(count):
            label = {"group": group, "python": python, "digest": digest, "pieces": count}
            archives.append(kit / f"{len(archives) + 1}-{group}.kit.zip")
            with zipfile.ZipFile(archives[-1], "w") as archive:
                archive.writestr(_LABEL, json.dumps(label | {"index": index}))
                archive.writestr(_PIECE, data[index * size :][:size])
    return archives


def unpack(kit: Path) -> list[Path]:
    """A folder to import from, for each group whose archives have all arrived."""
    python = "{}.{}".format(*sys.version_info)
    pieces: dict[tuple[str, str, int], dict[int, bytes]] = {}
    for path in sorted(kit.glob("*.kit.zip")):
        try:
            with zipfile.ZipFile(path) as archive:
                label, piece = json.loads(archive.read(_LABEL)), archive.read(_PIECE)
        except (zipfile.BadZipFile, KeyError) as error:
            raise KitError(f"{path} is damaged ({error}). Copy it again.") from None
        if label["python"] != python:
            raise KitError(
                f"{path} is for Python {label['python']}, and this is {python}. "
                f"Pack it again with: python scripts/gpu_kit.py --python {python}"
            )
        group = label["group"], label["digest"], label["pieces"]
        pieces.setdefault(group, {})[label["index"]] = piece
    if not pieces:
        raise KitError(f"{kit} has no *.kit.zip archive. `make gpu-kit` writes them.")
    folders = []
    for (name, digest, count), found in pieces.items():
        if len(found) < count:
            print(f"The kit has {len(found)} of the {count} archives of {name}, so it is left out.")
            continue
        folders.append(kit.resolve() / "unpacked" / Path(digest).name[:16])
        if not folders[-1].is_dir():
            _install(b"".join(found[index] for index in range(count)), folders[-1])
    return folders


def _install(data: bytes, folder: Path) -> None:
    """These wheels have no scripts that matter, so unzipping them installs them."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    with zipfile.ZipFile(io.BytesIO(data)) as whole:
        for name in whole.namelist():
            with zipfile.ZipFile(io.BytesIO(whole.read(name))) as wheel:
                wheel.extractall(partial)
    partial.rename(folder)
