"""Children end with their block and with their parent, and a signal is told by the error's type."""

import errno
import os
import signal
import subprocess
import sys

import psutil
import pytest

from devtools.helpers import has_ended, wait_until
from trtq import TrtqError
from trtq.errors import NoRoomError
from trtq.runtime.distributed.node import WorkerJob
from trtq.util import child, processes
from trtq.util.progress import silent

WITH_A_CHILD = ["/bin/sh", "-c", "sleep 600 & echo $!; wait"]


def test_leaving_the_block_kills_what_the_program_started():
    with processes.supervised(WITH_A_CHILD) as process, process.stdout:
        grandchild = psutil.Process(int(process.stdout.readline()))
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: has_ended(grandchild))


def test_a_program_dies_with_a_parent_that_is_killed():
    program = (
        "from trtq.util.processes import supervised\n"
        "with supervised(['sleep', '600']) as p: print(p.pid, flush=True); p.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        sleeper = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_until(lambda: has_ended(sleeper))


@pytest.mark.parametrize(
    ("work", "status"),
    [(lambda: None, 0), (lambda: 1 / 0, 1), (lambda: os.kill(os.getpid(), 9), -9)],
)
def test_a_fork_gives_its_status_and_never_returns_itself(work, status):
    assert processes.run_in_fork(work) == status


@pytest.mark.parametrize(
    ("script", "is_crash", "is_short"),
    [("kill -KILL $$", True, True), ("kill -USR1 $$", True, False), ("exit 3", False, False)],
)
def test_the_error_says_by_its_type_how_a_child_ended(script, is_crash, is_short, tmp_path):
    process = processes.start(["/bin/sh", "-c", script])
    with pytest.raises(TrtqError) as raised:
        child.Children()._follow(process, "The job", tmp_path / "log", silent)
    assert isinstance(raised.value, child.ChildCrashed) == is_crash
    assert isinstance(raised.value, NoRoomError) == is_short


def test_a_child_that_cannot_be_started_is_an_error_with_a_remedy(monkeypatch, tmp_path):
    def refuse(*given, **options):
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr(child, "start_module", refuse)
    job = WorkerJob("bundle", 1, 1, "127.0.0.1", 0)
    with pytest.raises(TrtqError, match=r"temporarily unavailable\. Free some memory"):
        child.Children().run(job, "Rank 1", tmp_path / "log", silent)
