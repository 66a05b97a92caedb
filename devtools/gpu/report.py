"""The results of a visit to a GPU: the JSON file, the summary and the exit status."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from devtools.gpu.isolated import Result


def exit_status(results: Sequence[Result]) -> int:
    if any(result.status == "failed" for result in results):
        return 1
    return 0 if any(result.engine_ran for result in results) else 3


class Report:
    """The JSON file. It is whole at every moment, so a visit that is cut short loses nothing."""

    def __init__(self, path: Path, machine: dict[str, Any]) -> None:
        self._path, self._machine, self._start = path, machine, time.monotonic()
        self._rows: list[dict[str, Any]] = []
        self.results: list[Result] = []
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, result: Result) -> None:
        self.results.append(result)
        self._rows.append(asdict(result) | {"at": round(time.monotonic() - self._start, 1)})
        print(result, flush=True)

    def save(self, unfinished: list[str]) -> None:
        document = self._machine | {
            "engine_ran": any(result.engine_ran for result in self.results),
            "results": self._rows,
            "unfinished": unfinished,
        }
        partial = self._path.with_name(f".{self._path.name}.partial")
        partial.write_text(json.dumps(document, indent=1))
        partial.replace(self._path)

    def summarize(self, unfinished: list[str]) -> None:
        """Last, because a remote shell may show only the end of the output."""
        print(f"\n{self._machine['device']}; the results are in {self._path}")
        for result in self.results:
            if result.status == "failed" or result.name.endswith("works here"):
                print(str(result)[:200])
        counts = Counter(result.status for result in self.results)
        print(", ".join(f"{count} {status}" for status, count in sorted(counts.items())))
        if unfinished:
            print(f"Time ran out before {len(unfinished)} checks, from `{unfinished[0]}` on.")
        ran = any(result.engine_ran for result in self.results)
        print("An engine ran on the GPU." if ran else "No engine ran.")
