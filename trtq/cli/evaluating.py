"""`trtq eval`."""

import os
import tempfile
from pathlib import Path

from trtq.backends.registry import backend_of
from trtq.building.fetch import fetch_named
from trtq.building.quantizing.samples import EVALUATION_TEXT, read_prose
from trtq.bundle.accuracy import Accuracy
from trtq.bundle.store import Bundle, is_bundle
from trtq.cli.output import err, print_json, say, table
from trtq.cli.progress_view import showing_progress
from trtq.cli.running import open_session
from trtq.errors import TrtqError
from trtq.util.extras import require
from trtq.util.files import digest


def evaluate(
    folder: Path,
    against: str,
    text: Path | None,
    tokens: int,
    max_kl: float | None,
    executor: str,
    *,
    as_json: bool,
) -> bool:
    """Print the figures, and return whether the KL is within `max_kl`."""
    bundle = Bundle.open(folder)
    samples = read_prose(text or EVALUATION_TEXT)
    require("`trtq eval`", "run", "torch", "transformers")
    provenance = bundle.manifest.provenance
    if text and provenance and provenance.quantization.get("calibration_sha256") == digest(text):
        say(f"{text} is the calibration text, so these figures flatter the bundle.", "yellow", err)
    place = Path(os.path.expanduser(against))  # noqa: PTH111  # Path's raises on an unknown user
    is_checkpoint = not (against and is_bundle(place))
    bundles = [bundle] if is_checkpoint else [bundle, Bundle.open(place)]
    exports = [each for each in bundles if backend_of(each).has_own_runtime]
    if max_kl is not None:
        _require_a_gate(bundles, exports)
    for each in exports:
        left_out = "so these figures leave out where that computes differently"
        say(f"{each.folder} is for {each.manifest.target.backend}, {left_out}.", "yellow", err)
    with showing_progress() as progress:
        original = fetch_named(against, progress) if is_checkpoint else None
    from trtq.verify import accuracy

    session = open_session(folder, executor, prefix_cache=False)
    ours = accuracy.EvalModel(str(folder), session.runner, session.tokenizer)
    with tempfile.TemporaryDirectory(prefix="trtq-") as scratch:
        if original:
            longest, other = min(session.runner.allocator.longest, tokens), "reference"
            theirs = accuracy.exact_side(
                original, against, longest, Path(scratch), bundle.manifest.config
            )
        else:
            second = open_session(place, executor, prefix_cache=False)
            theirs, other = (
                accuracy.EvalModel(against, second.runner, second.tokenizer),
                second.executor,
            )
        with showing_progress() as progress, progress.task("eval") as update:
            result = accuracy.compare(ours, theirs, samples, tokens, update)

    passed = max_kl is None or result.kl <= max_kl
    if as_json:
        labels: dict[str, object] = {"executor": session.executor, "reference_executor": other}
        labels |= {"unmeasured_exports": [str(each.folder) for each in exports]}
        print_json(result.model_dump() | labels | {"max_kl": max_kl, "passed": passed})
    else:
        whole = "all " if result.tokens < tokens else "the first "
        say(f"{folder} against {against}", "bold")
        say(f"On {whole}{result.tokens:,} tokens of {text or 'the built-in text'}.", "dim")
        say(f"On {session.hardware}. ± is one standard error.", "dim")
        _show(result)
    if not passed:
        say(f"The KL is {result.kl:.4g}, and --max-kl is {max_kl:g}.", "bold red", err)
    return passed


def _require_a_gate(bundles: list[Bundle], exports: list[Bundle]) -> None:
    if exports:
        raise TrtqError(
            f"--max-kl cannot judge {exports[0].folder}: {exports[0].manifest.target.backend} "
            "serves it, and trtq cannot run that. Measure the served model. To judge its "
            "checkpoint alone, build that for another backend."
        )
    if len(bundles) > 1 and bundles[0].folder.samefile(bundles[1].folder):
        raise TrtqError(
            f"--max-kl cannot judge {bundles[0].folder} against itself. "
            "Give --against the model that it was made from."
        )


def _show(result: Accuracy) -> None:
    table(
        [
            ("KL divergence", f"{result.kl:.4g} ± {result.kl_error:.2g} nats a token"),
            ("same top token", f"{result.top1_agreement:.1%} ± {result.top1_agreement_error:.1%}"),
            ("perplexity", f"{result.perplexity:,.2f} ± {result.perplexity_error:,.2f}"),
            (
                "the reference's",
                f"{result.reference_perplexity:,.2f} ± {result.reference_perplexity_error:,.2f}",
            ),
        ]
    )
