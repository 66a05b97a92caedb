"""Serve a split bundle from two network namespaces, as from two hosts, and then cut their link.

    python scripts/two_hosts.py

It needs the `dev` and `serve` extras, `ip`, `nsenter`, and a system that lets users make
namespaces. It needs no GPU or root, and nothing that it starts can be reached from outside.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

INSIDE = "--inside"
FIRST, SECOND = "192.0.2.1", "192.0.2.2"  # addresses that are reserved for examples
TIMEOUT = 10
URL = "http://127.0.0.1:8000/v2"
LIMITS = {"max_batch_size": 4, "max_seq_len": 2048}


def join_namespaces(stack: ExitStack) -> list[str]:
    """Make the second one, and link it to this one. Returns the prefix of a command in it."""
    from devtools.helpers import wait_until

    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    stack.callback(holder.kill)
    own = Path("/proc/self/ns/net").readlink()
    wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
    there = ["nsenter", "--target", str(holder.pid), "--net"]
    pair = f"ip link add link0 type veth peer name link1 netns {holder.pid}"
    subprocess.run(pair.split(), check=True)
    for prefix, link, address in (([], "link0", FIRST), (there, "link1", SECOND)):
        for command in (
            "link set lo up",
            f"addr add {address}/24 dev {link}",
            f"link set {link} up",
        ):
            subprocess.run([*prefix, "ip", *command.split()], check=True)
    return there


def check(stack: ExitStack, folder: Path) -> None:
    import psutil
    import requests
    import torch

    from devtools import producers, split
    from devtools.helpers import PATIENCE, has_ended, on_cpu, wait_until
    from devtools.serving import http

    model = split.model("nemotron", torch.float32, max_position_embeddings=2048)
    checkpoint = producers.save(model, folder / "model")
    whole = on_cpu(checkpoint, folder / "whole", limits=LIMITS)
    bundle = split.lowered(checkpoint, folder / "tiny", 2, 2, limits=LIMITS).folder

    nodes = []
    settings = {"TRTQ_RANK_TIMEOUT": str(TIMEOUT), "TRTQ_RANK_SECRET": secrets.token_hex()}
    for node, prefix in enumerate(([], join_namespaces(stack))):
        flags = f"--executor reference --nodes 2 --node-rank {node} --master {FIRST}:29500"
        command = [*prefix, sys.executable, "-m", "trtq", "serve", str(bundle), *flags.split()]
        nodes.append(subprocess.Popen(command, env=os.environ | settings))
        stack.callback(nodes[-1].kill)

    def is_ready() -> bool:
        with suppress(requests.ConnectionError):
            return http.get(f"{URL}/health/ready", timeout=PATIENCE).ok
        return False

    def generate(prompt: str) -> str:
        body: dict[str, Any] = {"text_input": prompt, "max_tokens": 12}
        reply = http.post(f"{URL}/models/tiny/generate", json=body, timeout=PATIENCE)
        return reply.json()["text_output"]

    def endless() -> requests.Response:
        body: dict[str, Any] = {
            "text_input": "Hi",
            "max_tokens": 2000,
            "ignore_eos": True,
            "stream": True,
        }
        return http.post(f"{URL}/models/tiny/generate_stream", json=body, stream=True)

    wait_until(lambda: is_ready() or nodes[0].poll() is not None)
    prompts = ["A long prefix that all of them share. " * 3 + "x" * n for n in range(1, 13)]
    with ThreadPoolExecutor(12) as pool, endless():  # which is cancelled as the block ends
        answers = pool.map(generate, prompts)
    assert list(answers) == [whole.generate(prompt, max_tokens=12) for prompt in prompts]
    metrics = http.get("http://127.0.0.1:8002/metrics").text.splitlines()
    hits = next(line.split()[-1] for line in metrics if line.startswith("trtq_prefix_hit_tokens"))
    assert float(hits) > 0
    print(f"12 requests at once gave the whole model's text, with {hits} tokens from the cache.")

    processes = [p for node in nodes for p in psutil.Process(node.pid).children(recursive=True)]
    events = (json.loads(x[5:]) for x in endless().iter_lines(1) if x.startswith(b"data:"))
    next(events)
    subprocess.run(["ip", "link", "set", "link0", "down"], check=True)
    start = time.monotonic()
    error = next(event["error"] for event in events if "error" in event)
    print(f"{time.monotonic() - start:.1f} s after the link was cut, a request failed: {error}")
    wait_until(lambda: not is_ready())
    http.close()
    assert [node.wait(PATIENCE) for node in nodes] == [1, 1]
    wait_until(lambda: all(map(has_ended, processes)))
    print(
        f"After {time.monotonic() - start:.1f} s, with a timeout of {TIMEOUT} s, nothing is left."
    )


if __name__ == "__main__":
    if sys.argv[1:] == [INSIDE]:
        with tempfile.TemporaryDirectory(prefix="trtq-") as scratch, ExitStack() as cleanup:
            check(cleanup, Path(scratch))
    elif sys.argv[1:]:
        sys.exit(__doc__)
    else:
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--net", sys.executable, __file__, INSIDE]
        )
