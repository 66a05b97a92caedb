"""What the terminal, the JSON and the page all say of a plan or a bundle, worked out once."""

import itertools
import json
from typing import NamedTuple

from trtq.backends.registry import backend_of
from trtq.bundle.manifest import Provenance
from trtq.bundle.store import Bundle
from trtq.core.findings import Finding
from trtq.core.gpus import gpu_named
from trtq.planning.fit import describe_limited, shortfall, why_no_caches
from trtq.planning.memory import card_for
from trtq.planning.plan import Memory, Rank
from trtq.util.messages import human_bytes, spans

Facts = list[tuple[str, str]]  # labelled lines
_MAX_CHARACTERS = 160  # of one quantization setting; an exclusion list can have thousands of names


class BuiltMemory(NamedTuple):
    """A bundle's fullest GPU holds this."""

    title: str
    parts: list[tuple[str, int | None]]  # None: unknown
    total_bytes: int
    card: str
    cache_tokens: int | None
    max_batch_size: int
    max_seq_len: int
    caveat: str | None  # if the caches must shrink, or nothing fits


def built_memory(bundle: Bundle) -> BuiltMemory:
    manifest, backend = bundle.manifest, backend_of(bundle)
    memory, gpu = manifest.memory, gpu_named(manifest.target.gpu)
    capacity = backend.capacity_of(bundle)
    caveat = None
    if capacity is None:
        caveat = shortfall(memory.total, gpu, "With whole caches, it")
    elif not capacity.tokens:
        caveat = why_no_caches(memory.total - memory.cache_bytes, gpu, "it")
    elif not capacity.is_whole:
        caveat = describe_limited(capacity, gpu)
    is_by_rank = backend.has_own_runtime or manifest.contract.parallel.gpus > 1
    return BuiltMemory(
        title="fullest rank" if is_by_rank else "GPU memory",
        parts=[
            ("weights and engines" if manifest.engines else "weights", memory.weights_bytes),
            ("caches", memory.cache_bytes),
            ("scratch", memory.scratch_bytes),
        ],
        total_bytes=memory.total,
        card=card_for(gpu).name,
        cache_tokens=capacity.tokens if capacity else None,
        max_batch_size=manifest.contract.max_batch_size,
        max_seq_len=manifest.contract.max_seq_len,
        caveat=caveat,
    )


def capacity_facts(memory: Memory | BuiltMemory) -> Facts:
    if memory.cache_tokens is None:
        return []
    wanted = memory.max_batch_size * memory.max_seq_len
    share = "all" if memory.cache_tokens == wanted else f"of {wanted:,}"
    text = f"{memory.cache_tokens:,} tokens on {memory.card}, {share} that the limits ask for"
    return [("cache", text)]


def fit_facts(memory: Memory, findings: list[Finding]) -> Facts:
    """The cards that take a plan, and what each of its ranks holds."""
    if memory.fits:
        cards = ", ".join(memory.fits)
    elif any(finding.severity == "error" for finding in findings):
        cards = "no card, with these errors"
    else:
        cards = "no card, with the caches whole"
    facts = [("fits", cards)]
    for text, alike in itertools.groupby(memory.ranks, _held_by):
        facts.append((f"rank {spans(rank.rank for rank in alike)}", text))
    return facts


def _held_by(rank: Rank) -> str:
    weights, caches = human_bytes(rank.weights_bytes), human_bytes(rank.cache_bytes)
    if rank.scratch_bytes is None:
        return f"{weights} of weights and {caches} of caches each"
    scratch = human_bytes(rank.scratch_bytes)
    return f"{weights} of weights, {caches} of caches and an estimated {scratch} of scratch each"


def provenance_facts(provenance: Provenance | None) -> Facts:
    if provenance is None:
        return [("source", "not recorded: an older trtq built this bundle")]
    settings = ", ".join(f"{k}: {_setting(v)}" for k, v in provenance.quantization.items())
    facts = {
        "source": provenance.hub_id or "a local folder",
        "revision": provenance.revision,
        "commit": provenance.commit,
        "quantization": settings or "none",
        "tools": ", ".join(f"{name} {version}" for name, version in provenance.tools.items()),
    }
    return [(label, text) for label, text in facts.items() if text]


def _setting(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 3]}..."
