"""`trtq plan`."""

from pathlib import Path

from trtq.building import sources
from trtq.building.plan import plan_checkpoint
from trtq.checkpoint.folder import Checkpoint
from trtq.cli import plan_view
from trtq.cli.output import err, print_json, say
from trtq.cli.progress_view import showing_progress
from trtq.planning.plan import Plan


def plan_source(source: str, settings: list[str]) -> tuple[Plan, Checkpoint]:
    config = sources.config_for(source, settings)
    with showing_progress() as progress:
        checkpoint = sources.read_source(config, progress)
    return plan_checkpoint(checkpoint, config)[0], checkpoint


def plan(
    source: str,
    settings: list[str],
    html: Path | None,
    explain: str | None,
    fail_on: str,
    *,
    as_json: bool,
) -> bool:
    """Whether no finding is an error, or has the severity `fail_on`."""
    result, checkpoint = plan_source(source, settings)
    if html:
        from trtq.building.overview import overview
        from trtq.building.report.page import render

        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_bytes(render(overview(result)))
    if explain is not None:
        document = plan_view.explain(result, checkpoint.tensors, explain)
        (print_json if as_json else plan_view.show_explanation)(document)
    elif as_json:
        print_json(result.to_dict())
    else:
        plan_view.show_plan(result)
    if result.errors:
        return False
    codes = dict.fromkeys(f.code for f in result.findings if f.severity == fail_on)
    if codes:
        say(f"error: --fail-on {fail_on}, and the plan has {', '.join(codes)}.", console=err)
    return not codes
