"""The HTML report: one file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

import jinja2

from trtq.bundle import Bundle
from trtq.dtypes import UNQUANTIZED
from trtq.text import human_bytes


def render(overview: dict[str, Any], bundle: Bundle | None = None) -> bytes:
    """`overview` is a plan's. With a bundle, the page also shows what was built."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"bytes": human_bytes, "count": "{:,}".format, "swatch": _swatch}
    folds = [fold for fold in overview["folds"] if fold["kind"] != "norm"]
    rows: dict[str, dict[int, dict[str, Any]]] = {}
    for fold in sorted(folds, key=lambda fold: fold["role"]):
        for layer, reason in fold["layers"]:
            rows.setdefault(fold["role"], {})[layer] = fold | {"reason": reason}
    page = environment.get_template("page.html").render(
        plan=overview,
        rows=rows,
        layers=sorted({layer for cells in rows.values() for layer in cells}),
        outside=[fold for fold in folds if not fold["layers"]],
        legend={_swatch(fold): fold for fold in folds},
        manifest=bundle and bundle.manifest,
        audit=bundle.audit_by_role() if bundle and bundle.manifest.engines else [],
        audit_status=bundle and bundle.audit_status,
    )
    return page.encode(errors="replace")


def _swatch(fold: dict[str, Any]) -> str:
    """The CSS classes of a precision. They never hold a checkpoint's text."""
    weights = fold["weights"]
    if weights in UNQUANTIZED:
        return "wide" if weights == "float32" else "half"
    if weights not in ("fp8", "nvfp4"):
        return "other"
    return f"{weights} packed" if fold["activations"] in UNQUANTIZED else str(weights)
