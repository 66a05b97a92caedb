"""A compiled kernel, and what launching it needs to know."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class KernelError(RuntimeError):
    """A kernel cannot be compiled, loaded or launched."""


@dataclass(frozen=True)
class Cubin:
    image: bytes
    symbol: str
    threads: int
    shared_bytes: int
    parameters: list[str]  # in order; Triton adds two scratch pointers after them
    parameter_bytes: list[int]  # read back from the image, so with those two
    report: dict[str, Any]  # registers, spills and instructions, from the compiler's output

    def facts(self) -> str:
        return json.dumps({key: value for key, value in vars(self).items() if key != "image"})

    def write(self, folder: Path, name: str) -> None:
        (folder / f"{name}.cubin").write_bytes(self.image)
        (folder / f"{name}.json").write_text(self.facts())

    @staticmethod
    def read(folder: Path, name: str) -> "Cubin":
        facts = json.loads((folder / f"{name}.json").read_bytes())
        return Cubin((folder / f"{name}.cubin").read_bytes(), **facts)
