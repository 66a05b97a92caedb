"""Print the modelled cost of bundles at the loads that users have, as a Markdown table.

    python scripts/cost_grid.py BUNDLE... [--tokens 4096] [--batches 1 8 64 256]

Nothing is run or timed. For the whole grid, build each bundle with limits.max_batch_size of 256
and limits.max_seq_len above 4096. Unless it is portable, a bundle needs only `--until lower`.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtq.backends.registry import backend_of
from trtq.bundle.store import Bundle
from trtq.errors import TrtqError
from trtq.util.messages import human_bytes

BEYOND_LIMITS = "beyond its limits"


def cells(bundle: Bundle, tokens: int, batches: Sequence[int]) -> Iterator[str]:
    manifest, backend = bundle.manifest, backend_of(bundle)
    if obstacle := backend.why_no_costs(bundle):
        raise TrtqError(f"{bundle.folder} cannot be modelled, because {obstacle}.")
    costs, fits = backend.costs(bundle), tokens < manifest.contract.max_seq_len
    yield from (manifest.model, f"`{backend.name}`, sm_{manifest.target.sm}")
    if fits:
        prompt = costs.prefill(tokens)
        yield str(prompt.steps)
        yield f"{human_bytes(prompt.bytes)} ({prompt.ratio:.1f})"
        yield f"{prompt.flops_ratio:.2f}"
    else:
        yield from [BEYOND_LIMITS] * 3
    for batch in batches:
        if fits and batch <= manifest.contract.max_batch_size:
            step = costs.decode_step(batch, tokens)
            yield f"{human_bytes(step.bytes)} ({step.ratio:.2f})"
        else:
            yield BEYOND_LIMITS


def grid(folders: Sequence[Path], tokens: int, batches: Sequence[int]) -> Iterator[str]:
    rows = [list(cells(Bundle.open(folder), tokens, batches)) for folder in folders]
    headers = ["Model", "Backend", "Prompt: steps", "Prompt: bytes", "Prompt: FLOPs / floor"]
    headers += [f"Decode, batch {batch}" for batch in batches]
    yield (
        f"Modelled, not measured: a prompt of {tokens:,} tokens, and a decode step after as many. "
        "In brackets are the bytes over their floor.\n"
    )
    yield f"| {' | '.join(headers)} |"
    yield "|---" * len(headers) + "|"
    yield from (f"| {' | '.join(row)} |" for row in rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 64, 256])
    arguments = parser.parse_args(argv)
    if min(arguments.tokens, *arguments.batches) < 1:
        parser.error("--tokens and --batches must be at least 1")
    try:
        print("\n".join(grid(arguments.bundles, arguments.tokens, arguments.batches)))
    except TrtqError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
