import functools

import pytest

from devtools import families, producers
from devtools.helpers import build
from trtq.bundle.store import Bundle

LIMITS = {"max_batch_size": 4, "max_seq_len": 128}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Each family's checkpoint in FP8, made when a test first asks for it."""

    @functools.cache
    def checkpoint(name):
        kv_cache = families.has_kv_scales(name)
        folder = tmp_path_factory.mktemp(name) / "model"
        return producers.quantize(families.model(name), folder, kv_cache=kv_cache)

    return checkpoint


@pytest.fixture
def lowered(tmp_path_factory):
    def lower(checkpoint, limits=LIMITS, **sections):
        output = tmp_path_factory.mktemp("bundle")
        return Bundle.open(build(checkpoint, output, "lower", limits=limits, **sections))

    return lower
