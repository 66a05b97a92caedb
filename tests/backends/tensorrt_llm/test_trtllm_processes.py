"""Around `trtllm-build` and TensorRT-LLM's runtime.

Both are STAND-INS here, but in the last test. They prove how trtq starts, follows and stops a
process, and what its Triton model sends; and nothing about TensorRT-LLM.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests
from support.trtllm_environment import stand_in_environment
from tokenizers import Tokenizer

import trtq
from devtools.helpers import build, cli, cli_json, contents, editing_json, write_yaml
from devtools.serving import http, tritonserver
from trtq.backends.tensorrt_llm.backend import TensorRtLlm
from trtq.backends.tensorrt_llm.commands import triton_command
from trtq.bundle.store import Bundle
from trtq.core import gpus

pytestmark = pytest.mark.filterwarnings("ignore:arithmetic-changed")
TARGET = {"gpu": "h100", "backend": "tensorrt-llm", "tensor_parallel": 2}
STAND_IN_BUILDER = """
import json, os, pathlib, subprocess, sys, time
flags, mode = dict(zip(sys.argv[1::2], sys.argv[2::2])), os.environ["STAND_IN"]
config = json.loads(pathlib.Path(flags["--checkpoint_dir"], "config.json").read_text())
assert "PYTHONPATH" not in os.environ and sys.prefix.endswith("theirs")
print("a stand-in for trtllm-build", *sys.argv[1:])
if mode == "fail":
    sys.exit("RuntimeError: out of luck")
if mode == "hang":
    worker = subprocess.Popen(["sleep", "600"])
    pathlib.Path(os.environ["STAND_IN_PIDS"]).write_text(f"{os.getpid()} {worker.pid}")
    time.sleep(600)
pathlib.Path(flags["--output_dir"], "config.json").write_text("{}")
for rank in range(config["mapping"]["world_size"] - (mode == "forget")):
    pathlib.Path(flags["--output_dir"], f"rank{rank}.engine").write_text("no engine")
    print("Total time of building Unnamed Network 0")
"""
AS_IF_ON_AN_H100 = "from trtq.core import gpus; gpus.local_gpu = lambda: gpus.CARDS['h100']"


@pytest.fixture
def stand_in(tmp_path, monkeypatch, fp8_llama, empty_cache):
    script = stand_in_environment(tmp_path / "theirs", "1.2.1", STAND_IN_BUILDER)
    monkeypatch.setattr(gpus, "local_gpu", lambda: gpus.CARDS["h100"])
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "ours"))
    monkeypatch.setenv("STAND_IN_PIDS", str(tmp_path / "pids"))
    monkeypatch.setenv("STAND_IN", "work")
    return write_yaml(tmp_path, model=fp8_llama, target=TARGET)


def assert_gone(pids):
    for pid in map(int, pids.read_text().split()):
        deadline = time.monotonic() + 10
        while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_a_stand_ins_engines_and_log_end_up_in_the_bundle(stand_in, monkeypatch):
    report = cli_json("build", stand_in)
    assert [e["path"] for e in report["engines"]] == [
        f"tensorrt_llm/engines/rank{n}.engine" for n in (0, 1)
    ]
    log = (stand_in.parent / "bundle/tensorrt_llm/engines/build.log").read_text()
    assert " ".join(report["tensorrt_llm"]["build_flags"]) in log
    monkeypatch.setenv("STAND_IN", "fail")
    assert {s["name"]: s["status"] for s in cli_json("build", stand_in)["stages"]}[
        "build"
    ] == "reused"


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("fail", "exited with 1: RuntimeError: out of luck"),
        ("forget", "wrote no rank1.engine"),
        ("hang", "silent for 1 s"),
    ],
)
def test_a_stand_in_that_fails_leaves_the_bundle_and_a_log(stand_in, mode, message, monkeypatch):
    before = contents(trtq.build(stand_in, until="lower"))
    monkeypatch.setenv("STAND_IN", mode)
    monkeypatch.setenv("TRTQ_BUILD_TIMEOUT", "1" if mode == "hang" else "60")
    said = cli("build", stand_in, status=1).stderr
    assert message in said
    with open(said.partition("Its output is in ")[2].strip()) as log:  # noqa: PTH123
        assert "a stand-in" in log.read()
    assert contents(stand_in.parent / "bundle") == before
    if mode == "hang":
        assert_gone(stand_in.parent / "pids")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_a_stand_in_and_its_workers(stand_in, number, monkeypatch):
    monkeypatch.setenv("STAND_IN", "hang")
    # A shell ignores SIGINT for what it starts in the background, and Python would inherit that.
    program = (
        f"{AS_IF_ON_AN_H100}; import signal; signal.signal(2, signal.default_int_handler); "
        "from trtq.cli.main import main; main()"
    )
    pids = stand_in.parent / "pids"
    with subprocess.Popen(
        [sys.executable, "-c", program, "build", stand_in], stderr=subprocess.PIPE, text=True
    ) as process:
        while not (pids.exists() and pids.read_text()):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert not (stand_in.parent / "bundle").exists()
    assert_gone(pids)


@pytest.mark.skipif(TensorRtLlm().installed_version() is not None, reason="needs it absent")
def test_without_tensorrt_llm_a_build_stops_with_the_container_command(fp8_llama, tmp_path):
    path = write_yaml(tmp_path, model=fp8_llama, target=TARGET, output="a $(b), c")
    folder = tmp_path / "a $(b), c" / "tensorrt_llm"
    command = shlex.split(cli("build", path, status=1).stderr.splitlines()[-1])
    image = command.index("trtllm-build") - 1
    assert command[image].endswith("/nvidia/tritonserver:26.07-trtllm-python-py3")
    assert f'type=bind,"src={folder}",dst=/model' in command[:image]
    assert command[image + 1 : image + 6] == [
        "trtllm-build",
        "--checkpoint_dir",
        "checkpoint",
        "--output_dir",
        "engines",
    ]
    assert (folder / "checkpoint" / "rank1.safetensors").is_file()

    (folder / "engines").mkdir()  # as that command would
    for name in ("config.json", "rank0.engine", "rank1.engine"):
        (folder / "engines" / name).write_text("no engine")
    with editing_json(folder.parent / "manifest.json") as manifest:  # as the first release wrote it
        del manifest["tensorrt_llm"]["serve_arguments"]
    assert "trtllm-serve" not in cli("inspect", folder.parent).stdout
    for source in (path, folder.parent):
        assert len(cli_json("build", source)["engines"]) == 2
    other = ("--set", "limits.max_seq_len=99")
    assert "left as it is" in cli("build", path, *other, status=1).stderr
    assert "engines are gone" in cli("build", path, *other, "--until", "lower").stdout
    said = cli("build", path, "--set", "target.version=1.3.0", status=1).stderr
    assert "release:1.3.0 trtllm-serve checkpoint --config llm_api.yaml" in said
    assert not (folder / "engines").exists()
    (folder / "llm_api.yaml").write_text("mine: true")
    cli("build", folder.parent, "--until", "lower", "--set", "target.tensor_parallel=1")
    assert "tensor_parallel_size: 1" in (folder / "llm_api.yaml").read_text()
    assert (folder / "llm_api.yaml.edited").read_text() == "mine: true"
    assert trtq.load(folder.parent, "reference").generate("Hi", max_tokens=2)


# Each answers with the prompt's own tokens after the BOS, and notes what it was asked.
STAND_IN_RUNTIME = """
import json, pathlib, types
SamplingParams = dict
class Result(list):
    finished = True
class LLM:
    def __init__(self, model, **options):
        self.note, self.options = pathlib.Path(model, "asked.json"), options
    def generate_async(self, ids, settings, streaming):
        self.note.write_text(json.dumps(self.options | settings))
        outputs = (types.SimpleNamespace(token_ids=ids[1:n + 1]) for n in range(1, len(ids)))
        updates = [types.SimpleNamespace(outputs=[output]) for output in outputs]
        return Result(updates[: settings["max_tokens"]])
    def shutdown(self):
        pass
"""
STAND_IN_BACKEND = """
import json, pathlib, numpy as np, triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            given = {t.name(): t.as_numpy().ravel().tolist() for t in request.inputs()}
            asked = {name: values[0] for name, values in given.items()}
            pathlib.Path("checkpoint/asked.json").write_text(json.dumps(asked))
            sender = request.get_response_sender()
            for token in given["input_ids"][1:][: given["request_output_len"][0]]:
                tensors = {"output_ids": [[[token]]], "sequence_length": [[1]]}
                tensors = [pb.Tensor(n, np.array(v, np.int32)) for n, v in tensors.items()]
                sender.send(pb.InferenceResponse(tensors))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.mark.parametrize("version", ["1.2.1", "1.3.0"])
def test_the_real_triton_serves_text_around_a_stand_in(fp8_llama, version, tmp_path):
    pytest.importorskip("pytriton", reason="needs the serve extra")
    folder = (
        build(fp8_llama, tmp_path / "b", "lower", target=TARGET | {"version": version})
        / "tensorrt_llm"
    )
    if version == "1.3.0":
        (folder / "triton/text/1/tensorrt_llm.py").write_text(STAND_IN_RUNTIME)
    else:
        config = folder / "triton/tensorrt_llm/config.pbtxt"
        config.write_text(config.read_text().replace('"tensorrtllm"', '"python"'))
        (folder / "triton/tensorrt_llm/1/model.py").write_text(STAND_IN_BACKEND)
    starting, port = tritonserver(folder, "--model-repository=triton", "--exit-timeout-secs=1")
    url = f"http://127.0.0.1:{port}/v2/models/text/generate"

    def generate(**body):
        reply = http.post(url, json=body, timeout=60).json()
        return reply.get("error") or (reply["text_output"], reply["finish_reason"])

    with starting:
        assert generate(text_input="Grüße, Welt", max_tokens=7) == ("Grüße", "length")
        assert generate(text_input="one two</s>three") == ("one two", "stop")
        assert generate(text_input="one two", stop_words=["e t"], temperature=0.5, seed=3) == (
            "on",
            "stop",
        )
        asked = json.loads((folder / "checkpoint" / "asked.json").read_text())
        assert (asked["temperature"], asked["seed"]) == (0.5, 3)
        assert asked.get("tensor_parallel_size", asked.get("end_id")) == 2
        assert "1 to 255 tokens" in generate(text_input="x" * 300)
        lines = http.post(
            f"{url}_stream", json={"text_input": "für", "stream": True}, timeout=60
        ).content
        pieces = [json.loads(line[5:]) for line in lines.splitlines() if line]
        assert [piece["text_output"] for piece in pieces] == ["f", "ü", "r", ""]
        # Four bytes, and the end token that a runtime keeps back when it stops early.
        assert sum(piece["num_output_tokens"] for piece in pieces) == 5
        http.close()


# It gives no first token until a whole batch has arrived, or its time is up.
STAND_IN_BATCH = """
import threading, numpy as np, triton_python_backend_utils as pb
class TritonPythonModel:
    batch = threading.Barrier(40, timeout=60)
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.answer, args=(request.get_response_sender(),)).start()
    def answer(self, sender):
        tensors = {"output_ids": [[[70]]], "sequence_length": [[1]]}
        try:
            self.batch.wait()
            tensors = [pb.Tensor(n, np.array(v, np.int32)) for n, v in tensors.items()]
            sender.send(pb.InferenceResponse(tensors))
        except threading.BrokenBarrierError:
            sender.send(pb.InferenceResponse(error=pb.TritonError("the batch was not filled")))
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def test_the_real_triton_passes_a_whole_batch_to_a_stand_in_at_once(fp8_llama, tmp_path):
    pytest.importorskip("pytriton", reason="needs the serve extra")
    limits = {"max_batch_size": 40, "max_seq_len": 64}
    bundle = build(fp8_llama, tmp_path / "b", "lower", target=TARGET, limits=limits)
    folder = bundle / "tensorrt_llm"
    flags = triton_command(Bundle.open(bundle).manifest.tensorrt_llm)[1:]
    config = folder / "triton/tensorrt_llm/config.pbtxt"
    config.write_text(config.read_text().replace('"tensorrtllm"', '"python"'))
    (folder / "triton/tensorrt_llm/1/model.py").write_text(STAND_IN_BATCH)
    starting, port = tritonserver(folder, *flags, "--exit-timeout-secs=1")

    def generate(_):
        with requests.Session() as session:
            session.trust_env = False
            url = f"http://127.0.0.1:{port}/v2/models/text/generate"
            reply = session.post(url, json={"text_input": "a", "max_tokens": 1}, timeout=120).json()
        return reply.get("error") or reply["finish_reason"]

    with starting, ThreadPoolExecutor(40) as pool:
        assert set(pool.map(generate, range(40))) == {"length"}


@pytest.mark.tensorrt_llm
@pytest.mark.skipif(
    not (shutil.which("trtllm-build") and gpus.local_gpu()), reason="needs TensorRT-LLM and a GPU"
)
def test_the_real_trtllm_build_makes_an_engine_that_agrees_with_the_reference(tmp_path):
    import torch

    from devtools import producers

    runtime = pytest.importorskip("tensorrt_llm.runtime", reason="needs it in this Python")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    model = producers.quantize(producers.random_model("llama", **sizes), tmp_path / "model")
    bundle = build(model, tmp_path / "b", target={"backend": "tensorrt-llm"})
    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode("A river rises").ids
    runner = runtime.ModelRunnerCpp.from_dir(
        str(bundle / "tensorrt_llm/engines"), max_tokens_in_paged_kv_cache=1024
    )
    output = runner.generate(
        [torch.tensor(ids, dtype=torch.int32)], max_new_tokens=1, end_id=2, pad_id=0
    )
    assert (
        int(output[0, 0, len(ids)]) in trtq.load(bundle, "reference").logits(ids)[-1].argsort()[-5:]
    )
