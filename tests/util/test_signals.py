"""The kernel may give a signal to any thread. Here it always goes to one that is not the main."""

import ctypes
import signal
import threading
from contextlib import suppress

import psutil
import pytest
from support.mock_hub import HANG, REPO, serving_hub

from devtools.helpers import (
    PATIENCE,
    PORTABLE,
    child_of,
    has_ended,
    started,
    wait_until,
    write_yaml,
)
from devtools.serving import free_ports
from trtq.util import signals
from trtq.util.threads import Workers


def without_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def assert_stops_on_a_signal_to_a_worker(process, number=signal.SIGTERM, status=143):
    wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
    threads = {thread.id for thread in psutil.Process(process.pid).threads()} - {process.pid}
    assert any(ctypes.CDLL(None).tgkill(process.pid, thread, number) == 0 for thread in threads)
    errors = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, "Traceback" in errors) == (status, False), errors


@pytest.mark.parametrize(
    ("module", "model", "sections"),
    [
        ("trtq.backends.tensorrt.builder", "fp8_llama", {"target": PORTABLE}),
        ("trtq.backends.tensorrt.kernels", "fp8_llama", {"target": {"gpu": "h100"}}),
        ("trtq.building.quantizing.export", "plain_llama", {"quantize": {}}),
    ],
    ids=["engines", "kernels", "quantize"],
)
def test_a_build_stops_while_it_waits_for_a_child(
    module, model, sections, request, tmp_path, empty_cache
):
    config = write_yaml(tmp_path, model=request.getfixturevalue(model), **sections)
    with started("build", config) as process:
        child = child_of(process, module)
        child.suspend()  # so that it cannot end by itself
        assert_stops_on_a_signal_to_a_worker(process)
    wait_until(lambda: has_ended(child))
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    "asked",
    [
        ("head", "config.json"),
        ("list", ""),
        ("range", "model.safetensors"),
        ("download", "model.safetensors"),
    ],
    ids=lambda asked: asked[0],
)
def test_a_build_stops_while_it_waits_for_the_hub(asked, fp8_llama, tmp_path, monkeypatch):
    with serving_hub(fp8_llama, tmp_path / "hub", monkeypatch) as hub:
        hub.faults[asked] = [HANG] * 100
        with started("build", write_yaml(tmp_path, model=REPO)) as process:
            wait_until(lambda: hub.hanging.is_set() or process.poll() is not None)
            assert_stops_on_a_signal_to_a_worker(process)
        assert hub.requests[asked] == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGHUP, 129), (signal.SIGINT, 0)])
def test_a_server_stops_and_takes_triton_with_it(fp8_bundle, number, status):
    pytest.importorskip("pytriton", reason="needs the serve extra")
    flags = ("--executor", "reference", "--port", free_ports())
    with started("serve", fp8_bundle, *flags, prepare=without_nohup) as process:
        assert any("curl" in line for line in process.stdout), process.stderr.read()
        children = psutil.Process(process.pid).children(recursive=True)
        assert_stops_on_a_signal_to_a_worker(process, number, status)
    wait_until(lambda: all(map(has_ended, children)))


def test_only_a_signal_that_somebody_meant_counts_as_a_second(monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with signals.noting_signals() as noted:
            monkeypatch.setattr(signals, "_ECHO_SECONDS", PATIENCE)
            for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGHUP):
                signal.raise_signal(number)
            assert noted == [signal.SIGTERM]
            monkeypatch.setattr(signals, "_ECHO_SECONDS", 0)
            for number in (signal.SIGHUP, signal.SIGINT):
                signal.raise_signal(number)
            assert noted == [signal.SIGTERM, signal.SIGINT]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
        with signals.noting_signals() as noted:
            signal.raise_signal(signal.SIGHUP)
        assert not noted
    finally:
        signal.signal(signal.SIGHUP, before)


def test_workers_keep_the_order_of_their_items():
    second_is_done = threading.Event()

    def work(item):
        assert item or second_is_done.wait(PATIENCE)
        second_is_done.set()
        return item * 10

    assert Workers(2).map(work, [0, 1, 2]) == [0, 10, 20]


def test_workers_start_nothing_after_an_error():
    seen = []
    with suppress(ZeroDivisionError), Workers(1) as pool:
        pool.map(lambda item: seen.append(item) or 1 / item, [1, 0, 2])
        pytest.fail("the error was lost")
    assert seen == [1, 0]
