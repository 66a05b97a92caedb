"""`trtq verify`."""

from pathlib import Path

from trtq.building.fetch import fetch_named
from trtq.bundle.store import Bundle
from trtq.cli.output import err, print_json, say, table
from trtq.cli.progress_view import showing_progress
from trtq.verify import checks


def verify(folder: Path, against: str | None, *, as_json: bool) -> bool:
    """Print the checks, and return whether none failed, and all that are needed ran."""
    bundle = Bundle.open(folder)
    with showing_progress() as progress:
        other = None if against is None else checks.Against(fetch_named(against, progress), against)
        results = checks.verify(bundle, other, progress)
    unchecked = checks.left_unchecked(bundle, results)
    passed = not unchecked and all(check.status != "failed" for check in results)
    if as_json:
        print_json({"checks": [check.model_dump() for check in results], "passed": passed})
    else:
        table((check.name, check.status, check.detail) for check in results)
    for check in unchecked:
        say(f"Not verified: `{check.name}` did not run, because {check.detail}.", "bold red", err)
    return passed
