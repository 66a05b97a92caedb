"""The scripts that install trtq and check an install, each against a planted fault."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from devtools.helpers import ROOT

TEXT = " w1 w2 w3 w4 w5 w6 w7 w8"
SERVER = """
import http.server, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(int(sys.argv[2]))
        self.end_headers()
        self.wfile.write(sys.argv[3].encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def server_that_answers(status, body):
    return [sys.executable, "-c", SERVER, "{port}", str(status), body]


def smoke_serve(text, command):
    script = [sys.executable, ROOT / "scripts/smoke_serve.py"]
    return subprocess.run([*script, "tiny", text, *command], capture_output=True, text=True)


def run(script, tmp_path, programs, *arguments, **variables):
    """Run a script with stand-ins for some programs, each given as the body of a shell script."""
    (tmp_path / "bin").mkdir()
    for name, body in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"} | variables
    command = ["bash", script, *arguments]
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


def test_a_server_passes_with_the_text_that_was_generated():
    body = json.dumps({"text_output": TEXT, "choices": [{"text": TEXT}]})
    result = smoke_serve(TEXT, server_that_answers(200, body))
    assert result.returncode == 0 and f"The server answered '{TEXT}'" in result.stdout


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (server_that_answers(200, '{"text_output": " w1 w1 w1"}'), "w1 w1 w1"),
        (server_that_answers(200, json.dumps({"text_output": TEXT})), "On /v1"),
        (server_that_answers(200, '{"error": "the model died"}'), "the model died"),
        (server_that_answers(500, "no such input"), "500: no such input"),
        ([sys.executable, "-c", "raise SystemExit(7)"], "exited with 7"),
    ],
    ids=["other text", "no /v1", "an error with status 200", "status 500", "no start"],
)
def test_a_server_fails_without_that_text(command, reason):
    result = smoke_serve(TEXT, command)
    assert result.returncode == 1 and reason in result.stderr.splitlines()[-1]


def test_an_empty_text_proves_nothing_of_a_server():
    result = smoke_serve("", server_that_answers(200, '{"text_output": ""}'))
    assert result.returncode == 1 and "no text" in result.stderr


@pytest.mark.parametrize(
    ("trtq", "status"),
    [(f"echo '{TEXT}'", 0), ("echo", 1), ("echo ' w1'", 1), (f"echo '{TEXT}'; exit 1", 1)],
)
def test_a_run_must_give_eight_words(tmp_path, trtq, status):
    assert run(ROOT / "scripts/smoke_run.sh", tmp_path, {"trtq": trtq}).returncode == status


def test_every_extra_is_checked_and_a_failed_job_fails_the_check(tmp_path):
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    shutil.copy(ROOT / "scripts/check_extras.sh", scripts)
    (scripts / "smoke_extra.sh").write_text('[ "$1" != run ]')
    result = run(scripts / "check_extras.sh", tmp_path, {"uv": "", "python": ""}, "oldest")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    expected = dict.fromkeys(["none", *project["optional-dependencies"]], "works")
    assert dict(re.findall(r"^(\S+) (\w+)", result.stdout, re.M)) == expected | {"run": "FAILED"}
    assert result.returncode == 1


def test_an_extra_that_does_not_install_fails_although_its_job_would_pass(tmp_path):
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    shutil.copy(ROOT / "scripts/check_extras.sh", scripts)
    (scripts / "smoke_extra.sh").write_text("true")
    programs = {"uv": '[[ $* != *"pip install"* ]]', "python": ""}
    result = run(scripts / "check_extras.sh", tmp_path, programs, "newest", "run")
    assert (result.returncode, "run FAILED" in result.stdout) == (1, True)


# Prints pip's arguments on one line, and then the constraints.
PYTHON = """
[ "$2" = pip ] || exit 0
echo "$@"
while [ "$1" != --constraint ]; do shift; done
cat "$2"
"""


@pytest.mark.parametrize(
    ("backend", "extra", "unpinned"),
    [
        ("", "tensorrt", None),
        ("tensorrt-rtx==1.8.0.1", "run", "tensorrt-rtx"),
        ("tensorrt==11.0.0.114", "tensorrt", "tensorrt"),
    ],
)
def test_an_image_gets_the_tested_versions_and_the_bundles_backend(
    tmp_path, backend, extra, unpinned
):
    result = run(ROOT / "scripts/image_install.sh", tmp_path, {"python3": PYTHON}, BACKEND=backend)
    command, *pins = result.stdout.splitlines()
    assert command.endswith(" ".join(filter(None, ["pip", backend, f"{ROOT}[{extra}]"])))
    dropped = set((ROOT / "constraints.txt").read_text().splitlines()) - set(pins)
    parts = ("", "-cu13", "-cu13-bindings", "-cu13-libs") if unpinned else ()
    assert {line.partition("==")[0] for line in dropped} == {unpinned + part for part in parts}


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt>=11", "tensorrt-llm==1.2.1", "11.4"])
def test_a_backend_without_an_exact_version_stops_the_image_build(tmp_path, backend):
    result = run(ROOT / "scripts/image_install.sh", tmp_path, {"python3": PYTHON}, BACKEND=backend)
    assert (result.returncode, result.stdout) == (2, "")
    assert "trtq inspect" in result.stderr
