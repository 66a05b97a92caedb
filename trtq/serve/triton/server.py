"""Finding a Triton server, and running it on one bundle."""

import hashlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from trtq.errors import TrtqError
from trtq.serve.sockets import bound, bracketed, reachable
from trtq.serve.triton import draining
from trtq.util.child import die_with_parent
from trtq.util.extras import install_command

STOPPING = "trtq stops the server: "  # the model logs it, with the cause
_STUB = "triton_python_backend_stub"
# The wheel's server needs numpy 1, and from Python 3.13 on ml-dtypes needs numpy 2.
_WHEEL_PYTHONS = ((3, 11), (3, 12))
_OTHER_WAYS = "put `tritonserver` on PATH, or use the Dockerfile's `serve` target."
_KEY_HEADER = "triton-grpc-protocol-key"
_GUARDED = "metadata,inference,shared-memory,model-config,model-repository,statistics,trace,logging"
# The model's tensors are all in host memory, and it opens its GPUs itself. By default Triton takes
# a pool and a CUDA context on every GPU that it sees. It ignores the sizes of GPUs that it lacks.
_WITHOUT_GPU_MEMORY = (
    "--pinned-memory-pool-byte-size=0",
    *(f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(16)),
    "--enable-peer-access=false",
)
_LOOPBACK = "127.0.0.1"
_REAP_SECONDS = 10  # even on a busy machine, a Triton that is well collects a child sooner
_STARTED = ("Started HTTPService", "Started GRPCInferenceService", "Started Metrics Service")


def find_server() -> Path:
    """A full installation if there is one, else the one in NVIDIA's nvidia-pytriton wheel."""
    if installed := shutil.which("tritonserver") or shutil.which(
        "/opt/tritonserver/bin/tritonserver"
    ):
        return Path(installed)
    if sys.version_info[:2] not in _WHEEL_PYTHONS:
        raise TrtqError(
            "The Triton server of the `serve` extra cannot run on Python "
            f"{sys.version_info[0]}.{sys.version_info[1]}. Use Python 3.11 or 3.12, {_OTHER_WAYS}"
        )
    wheel = importlib.util.find_spec("pytriton")
    if wheel is None or wheel.origin is None:
        raise TrtqError(
            f"Triton Inference Server is not installed. With Python 3.11 or 3.12, run "
            f"{install_command('serve')}; or {_OTHER_WAYS}"
        )
    if not np.__version__.startswith("1."):
        raise TrtqError(
            f"The Triton server in nvidia-pytriton garbles tensors under numpy {np.__version__}. "
            "Run pip install 'numpy<2', with Python 3.11 or 3.12."
        )
    return Path(wheel.origin).parent / "tritonserver" / "bin" / "tritonserver"


def server_command(scratch: Path) -> tuple[list[str], dict[str, str]]:
    """The server and its environment, to start in `scratch` and run models in this Python."""
    server, environment = find_server(), dict(os.environ)

    def prepend(name: str, *folders: object) -> None:
        entries = [*map(str, folders), environment.get(name, "")]
        environment[name] = os.pathsep.join(filter(None, entries))

    prepend("PATH", Path(sys.executable).parent)  # it is PATH that selects a model's Python
    home = server.parents[1]
    if not (home / "python_backend_stubs").is_dir():
        return [str(server)], environment
    version = "{}.{}".format(*sys.version_info)
    stub = home / "python_backend_stubs" / version / _STUB
    if not stub.is_file():
        raise TrtqError(f"nvidia-pytriton has no server for Python {version}. Use 3.11 or 3.12.")
    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    for path in (*(home / "backends" / "python").glob("*.*"), stub):
        (backend / path.name).symlink_to(path)
    libraries = home.parents[1] / "nvidia_pytriton.libs"
    prepend("LD_LIBRARY_PATH", sysconfig.get_config_var("LIBDIR"), libraries)
    return [str(server), "--backend-directory=backends"], environment


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[str]"
    model: str
    address: str  # of gRPC
    headers: dict[str, str]  # that its gRPC and HTTP ports require
    http_port: int  # on loopback, as is the next
    metrics_port: int
    _pythons: list[psutil.Process]
    _drain_file: Path

    def failure(self) -> str | None:
        """Triton itself lives on when the model's Python dies, and calls the model ready."""
        if (status := self.process.poll()) is not None:
            return f"Triton stopped with status {status}."
        if any(map(_has_ended, self._pythons)):
            return "The model's Python process has died, most often for lack of memory."
        return None

    def drain(self, seconds: float) -> None:
        draining.begin(self._drain_file, seconds)

    @property
    def is_drained(self) -> bool:
        return not self._drain_file.exists()


def model_name(name: str) -> str:
    """Triton writes a model's path into a shell command, unquoted, so its name must be plain."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip(".-") or "model"


@contextmanager
def serving(
    bundle: Path,
    name: str,
    grpc: tuple[str, int],
    key: str | None,
    settings: dict[str, str],
    log: Callable[[str], None],
) -> Iterator[Server]:
    """Triton, with its HTTP and metrics on loopback for the front. Yields once it listens."""
    host, port = grpc
    with ExitStack() as stack:
        bound(host, port).close()
        # Held, so that the system does not give them out again while the model loads.
        http, metrics = (stack.enter_context(bound(_LOOPBACK, 0)).getsockname()[1] for _ in "12")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trtq-")))
        stack.callback(_remove_shared_memory, folder.name)
        command, environment = server_command(folder)
        (folder / "models").mkdir()
        (folder / "models" / name).symlink_to(bundle.resolve())
        command += [
            *("--model-repository=models", "--exit-timeout-secs=5"),
            *_WITHOUT_GPU_MEMORY,
            f"--backend-config=python,shm-region-prefix-name={folder.name}-",
            *(f"--grpc-address={bracketed(host)}", f"--grpc-port={port}"),
            *(f"--http-address={_LOOPBACK}", f"--http-port={http}"),
            *(f"--metrics-address={_LOOPBACK}", f"--metrics-port={metrics}"),
        ]
        headers = {}
        if key is not None:  # a digest, because anyone on this host can read a command line
            digest = headers[_KEY_HEADER] = hashlib.sha256(key.encode()).hexdigest()
            command.append(f"--grpc-restricted-protocol={_GUARDED}:key={digest}")
            command.append(f"--http-restricted-api={_GUARDED}:{_KEY_HEADER}={digest}")
        environment |= settings | {draining.VARIABLE: str(folder / "drain")}
        process = stack.enter_context(running(command, environment, folder, log))
        pythons = psutil.Process(process.pid).children()
        address = f"{reachable(host)}:{port}"
        server = Server(process, name, address, headers, http, metrics, pythons, folder / "drain")
        try:
            yield server
        finally:
            if server.failure():  # it would wait for an answer from the dead
                process.kill()


def _remove_shared_memory(prefix: str) -> None:
    """A Triton that is killed leaves it behind."""
    for path in Path("/dev/shm").glob(f"{prefix}-*"):
        path.unlink(missing_ok=True)


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def running(
    command: list[str], environment: dict[str, str], folder: Path, log: Callable[[str], None]
) -> Iterator["subprocess.Popen[str]"]:
    process = subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,  # Ctrl-C reaches it once, from here
        preexec_fn=die_with_parent(signal.SIGTERM),
    )
    lines: deque[str] = deque(maxlen=200)
    awaited, settled = set(_STARTED), threading.Event()

    def follow() -> None:
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                lines.append(line)
                log(line.rstrip())
                awaited.difference_update(text for text in _STARTED if text in line)
                if not awaited:
                    settled.set()
        settled.set()

    threading.Thread(target=follow, daemon=True).start()
    try:
        while not settled.wait(1):
            if _has_lost_its_python(process.pid):  # Triton would wait for it for ever
                os.killpg(process.pid, signal.SIGKILL)
        if awaited:
            raise TrtqError(f"Triton did not start: {_reason(list(lines))}")
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):  # a Triton that stops waiting leaves its Python
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _has_lost_its_python(pid: int) -> bool:
    try:
        dead = [c for c in psutil.Process(pid).children() if c.status() == psutil.STATUS_ZOMBIE]
        return bool(dead) and bool(psutil.wait_procs(dead, timeout=_REAP_SECONDS)[1])
    except psutil.NoSuchProcess:
        return False


def _reason(lines: list[str]) -> str:
    causes = (
        re.search(r"failed to load .*?: Internal: (?:\w+: )?(.*?)(?:\\n|\"$|$)", line)
        for line in lines
    )
    return next((found[1] for found in causes if found), "".join(lines[-5:]).strip())
