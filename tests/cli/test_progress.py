"""Progress where stderr is a log."""

import io
import re

import pytest
from rich.console import Console

from devtools.helpers import cli, wait_until, write_yaml
from trtq.cli import progress_view
from trtq.cli.progress_view import showing_progress

pytestmark = pytest.mark.usefixtures("engines_only")


@pytest.fixture
def log(monkeypatch):
    file = io.StringIO()
    monkeypatch.setattr(progress_view, "err", Console(file=file, force_terminal=False))
    return file.getvalue


def test_a_log_gets_counts_and_a_heartbeat_without_them(log, monkeypatch):
    monkeypatch.setattr(progress_view, "LOG_SECONDS", 0.01)
    with showing_progress() as progress, progress.task("compile") as update:
        wait_until(lambda: log().count("compile: working") >= 2)
        update("attention", 12, 1252)
        wait_until(lambda: "attention" in log())
    lines = log().splitlines()
    assert lines[0] == "compile ..."
    assert re.fullmatch(r"compile: attention, 12 of 1,252 \(\d:\d\d:\d\d elapsed\)", lines[-1])


def test_many_updates_do_not_flood_a_log(log, monkeypatch):
    monkeypatch.setattr(progress_view, "LOG_SECONDS", 10**6)
    with showing_progress() as progress, progress.task("package") as update:
        for done in range(10_000):
            update("a file", done, 10_000)
    assert log() == "package ...\n"


def test_a_terminal_gets_bars_and_no_lines(monkeypatch):
    file = io.StringIO()
    terminal = Console(file=file, force_terminal=True, force_interactive=True, _environ={})
    monkeypatch.setattr(progress_view, "err", terminal)
    with showing_progress() as progress, progress.task("compile") as update:
        update("attention", 1, 4)
        wait_until(lambda: "25%" in file.getvalue())
    assert "compile ..." not in file.getvalue()


def test_the_builder_has_a_heartbeat_on_stderr(fp8_llama, tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(progress_view, "LOG_SECONDS", 0.01)
    result = cli("build", write_yaml(tmp_path, model=fp8_llama), "--until", "build")
    assert re.search(r"^engines: the \w+.*, \d of 8 \(\S+ elapsed\)$", result.stderr, re.M)
    assert "elapsed" not in result.stdout
