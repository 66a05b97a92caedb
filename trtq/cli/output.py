"""Printing. Names and messages come from users' files, so nothing is read as markup."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtq.core.findings import Finding

out = Console(markup=False, highlight=False, emoji=False)
if not (out.is_terminal or "COLUMNS" in os.environ):  # a log is not 80 columns wide
    out.width = 120
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

MAX_ROWS = 32
_STYLES = {
    **dict.fromkeys(("error", "failed"), "bold red"),
    **dict.fromkeys(("warning", "not run", "no"), "yellow"),
    **dict.fromkeys(("passed", "done", "reused", "yes", "fp8"), "green"),
    "nvfp4": "magenta",
    "note": "cyan",
}


def harmless(text: str) -> str:
    """Drop the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def styled(value: object) -> Text:
    return Text(harmless(str(value)), _STYLES.get(str(value), ""))


def say(text: str = "", style: str = "", console: Console = out) -> None:
    console.print(Text(harmless(text), style), soft_wrap=True)


def table(rows: Iterable[Iterable[object]], *headers: str, clip_last: bool = False) -> None:
    """A header that ends in `>` aligns its column to the right."""
    cells = [[styled(value) for value in row] for row in rows]
    if not cells:
        return
    grid = Table(box=None, show_header=bool(headers), pad_edge=False, header_style="dim")
    count = len(cells[0])
    for index, header in enumerate(headers or [""] * count):
        grid.add_column(
            header.removesuffix(">"),
            justify="right" if header.endswith(">") else "left",
            overflow="fold",
            no_wrap=index < count - 1 and all(len(row[index]) <= 44 for row in cells),
        )
    if clip_last:
        widths = [
            max(len(headers[i]), *(len(row[i]) for row in cells)) + 2 for i in range(count - 1)
        ]
        for row in cells:
            row[-1].truncate(max(out.width - sum(widths), 12), overflow="ellipsis")
    for row in cells:
        grid.add_row(*row)
    out.print(grid)


def clipped_table(rows: Sequence[Iterable[object]], *headers: str) -> None:
    """Show at most a screen of rows, each on one line."""
    table(rows[:MAX_ROWS], *headers, clip_last=True)
    if len(rows) > MAX_ROWS:
        say(f"and {len(rows) - MAX_ROWS:,} more rows; --json has them all")


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        text = harmless(f" {finding.code}: {finding}")
        out.print(Text.assemble(styled(finding.severity), text), soft_wrap=True)


def print_json(document: object) -> None:
    sys.stdout.write(json.dumps(document, indent=2) + "\n")
