import re
import subprocess
import sys

import pytest
from helpers import ROOT

from trtq.gpus import local_gpu


def gpu_check(*arguments):
    command = [sys.executable, ROOT / "scripts" / "gpu_check.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(local_gpu() is not None, reason="needs a machine without a GPU")
def test_gpu_check_does_not_pass_without_a_gpu():
    result = gpu_check()
    assert (result.returncode, "not run" in result.stdout, "passed" in result.stdout) == (
        3,
        True,
        False,
    )


def test_gpu_check_can_be_rehearsed_on_the_cpu():
    result = gpu_check("--executor", "reference", "--only", "rtx nemotron_h FP8 weight-only")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "A rehearsal on the CPU" in result.stdout
    assert result.stdout.count("passed") == 2


def test_gpu_check_times_both_forms_of_attention_and_transformers(fp8_bundle):
    result = gpu_check("--executor", "reference", "--only", "rtx attention", fp8_bundle)
    assert result.returncode == 0, result.stdout + result.stderr
    for row in ("attention, summed", "attention, fused", "in transformers"):
        assert re.search(rf"{row} +passed +[\d,]+ tokens/s", result.stdout)
