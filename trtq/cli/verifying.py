"""`trtq verify`."""

from pathlib import Path

from trtq.building.fetch import fetch_named
from trtq.bundle.store import Bundle
from trtq.cli.bundle_view import show_checks
from trtq.cli.output import print_json
from trtq.cli.progress_view import showing_progress
from trtq.verify import checks


def verify(folder: Path, against: str | None, *, as_json: bool) -> bool:
    """Print the checks, and return whether none failed and any comparison was made."""
    bundle = Bundle.open(folder)
    with showing_progress() as progress:
        other = None if against is None else checks.Against(fetch_named(against, progress), against)
        results = checks.verify(bundle, other, progress)
    if as_json:
        print_json({"checks": [check.model_dump() for check in results]})
    else:
        show_checks(results)
    compared = any(check.name == "against" and check.status == "passed" for check in results)
    return (compared or other is None) and all(check.status != "failed" for check in results)
