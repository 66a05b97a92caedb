"""The pytest plugin of `make test-fast`, which runs only what is quick and needs no other process.

TensorRT's builder, the kernels' compiler, Triton and the ranks are all child processes. So a test
that would start any child is skipped at that moment.
"""

import sys
from fnmatch import fnmatch

import pytest

# Under tests/. These take long, or start children on threads from which no skip comes back.
SLOW = (
    "backends/tensorrt/test_*engines.py",
    "backends/tensorrt/test_plugin_graphs.py",
    "backends/tensorrt_llm/*",
    "building/test_[!b]*",
    "checkpoint/test_dialect_parity.py",
    "checkpoint/test_p*",
    "compat/*",
    "models/test_key_sweep.py",
    "models/test_mimo_layouts.py",
    "models/test_split_parity.py",
    "planning/test_published_configs.py",
    "plugins/test_kernels.py",
    "runtime/test_first_use*",
    "runtime/test_ranks.py",
    "scripts/*",
    "serve/test_schemas.py",
    "verify/test_against.py",
    "verify/test_blocks.py",
    "verify/test_memory.py",
)
_STARTS_A_CHILD = {"subprocess.Popen", "os.fork", "os.posix_spawn"}
_is_testing = False


def pytest_ignore_collect(collection_path):
    return any(fnmatch(collection_path, f"*/tests/{pattern}") for pattern in SLOW) or None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    global _is_testing
    _is_testing = True
    try:
        return (yield)
    finally:
        _is_testing = False


def _skip_on_a_child(event, _):
    if _is_testing and event in _STARTS_A_CHILD:
        pytest.skip("it starts a child process")


sys.addaudithook(_skip_on_a_child)
