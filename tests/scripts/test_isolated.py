"""The runner of the GPU checks. The generators here are the checks that it runs."""

import math
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from devtools.gpu.isolated import Check, Result, Schedule


def passes():
    yield Result("", "passed", str(os.getpid()))


def crashes():
    yield Result("first", "passed", "")
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def fails_its_audit(engine):
    yield Result("audit", "failed", "")
    yield Result("engine", engine, "", engine_ran=True)


def raises():
    raise RuntimeError("an illegal\naddress")


def lacks_a_package():
    yield __import__("no_such_package")


def hangs():
    child = subprocess.Popen(["sleep", "3000"])
    yield Result("started", "passed", str(child.pid))
    child.wait()


def meets(folder, name, other):
    Path(folder, name).touch()
    while not Path(folder, other).exists():
        time.sleep(0.01)
    yield Result("", "passed", "")


def check(function, name=None, *arguments, **options):
    return Check(name or function.__name__, f"{__name__}:{function.__name__}", arguments, **options)


def results(folder, *checks, jobs=2, patience=math.inf):
    return {r.name: r for r in Schedule(checks, jobs, patience, folder).results(math.inf)}


def test_a_crash_or_an_error_costs_only_its_own_check(tmp_path):
    found = results(
        tmp_path,
        *map(check, (crashes, raises, lacks_a_package, passes)),
        check(raises, "excused", on_fault="not run"),
        check(passes, "after a crash", needs="crashes"),
        check(passes, "after a pass", needs="passes"),
    )
    assert found.pop("passes").detail != found.pop("after a pass").detail
    assert {name: (r.status, r.detail) for name, r in found.items()} == {
        "crashes: first": ("passed", ""),
        "crashes": ("failed", "its process ended with SIGKILL"),
        "raises": ("failed", "RuntimeError: an illegal address"),
        "excused": ("not run", "RuntimeError: an illegal address"),
        "lacks_a_package": ("not run", "no_such_package is not installed"),
        "after a crash": ("not run", "it needs `crashes`"),
    }
    assert found["crashes"].log == "last words\n"


def test_checks_run_side_by_side(tmp_path):
    pair = [check(meets, name, tmp_path, name, other) for name, other in ("ab", "ba")]
    assert [r.status for r in results(tmp_path, *pair).values()] == ["passed"] * 2


def test_a_timed_check_waits_until_it_is_alone_and_a_hang_is_stopped(tmp_path):
    checks = (
        check(meets, "a", tmp_path, "a", "b"),
        check(meets, "b", tmp_path, "b", "c", alone=True),
    )
    found = results(tmp_path, *checks, patience=2)
    assert [(r.status, r.detail) for r in found.values()] == [
        ("failed", "it was stopped after 2 s")
    ] * 2


def test_stopping_early_leaves_no_process_behind(tmp_path):
    schedule = Schedule([check(hangs), check(passes)], 1, math.inf, tmp_path)
    running = schedule.results(math.inf)
    grandchild = psutil.Process(int(next(running).detail))
    running.close()
    while grandchild.is_running() and grandchild.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert schedule.unfinished() == ["hangs", "passes"]


@pytest.mark.parametrize(("engine", "timing"), [("passed", "passed"), ("failed", "not run")])
def test_a_right_engine_is_timed_although_its_audit_failed(tmp_path, engine, timing):
    checks = check(fails_its_audit, "built", engine), check(passes, "timing", needs="built")
    assert results(tmp_path, *checks)["timing"].status == timing
