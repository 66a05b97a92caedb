"""Published checkpoints and configs, where a folder of them lies beside the project."""

import pytest

from devtools.helpers import ROOT

SHARED = ROOT.parent / "shared"


def shared(pattern):
    """Published checkpoints and configs, as test parameters, where that folder is at hand."""
    found = [
        pytest.param(path, id=path.name) for path in sorted(SHARED.glob(pattern)) if path.is_dir()
    ]
    return found or [pytest.param(None, marks=pytest.mark.skip(reason=f"no {SHARED.name} folder"))]
