"""The keys of each command's JSON, as the table in docs/commands.md shows them."""

import re

from devtools.helpers import ROOT

# The table's other words in backticks: values, and the names of commands.
_NO_KEYS = {
    *("fp8", "nvfp4", "mixed", "native", "plugin", "portable", "bundle", "unknown"),
    *("passed", "failed", "step", "weight", "kv_cache", "state", "logits", "eval", "inspect"),
    *("decode_step", "prefill"),  # which `build` is said to lack
}


def documented(document):
    """Each key at the top, with the words that its row has for the keys below it."""
    table = (ROOT / "docs" / "commands.md").read_text().partition("## JSON keys")[2]
    found, current = {}, None
    for first, keys, holds in re.findall(r"^\| ?(`\w+`|) \| (`.*?) \| (.*) \|$", table, re.M):
        current = first.strip("`") or current
        if current == document:
            below = set(re.findall(r"`([a-z]\w*)`", holds))
            found |= dict.fromkeys(re.findall(r"\w+", keys), below)
    assert found
    return found


def _keys(value):
    if isinstance(value, dict):
        return set(value).union(*map(_keys, value.values()))
    return set().union(*map(_keys, value)) if isinstance(value, list) else set()


def missing(document, examples):
    """List the documented keys that some example lacks at its top, or that none has below."""
    rows, lost = documented(document), []
    for key, below in rows.items():
        if not all(key in example for example in examples):
            lost.append(key)
            continue
        row = [other for other in rows if rows[other] is below]
        held = _keys([example.get(other) for example in examples for other in row])
        # A row may also mention another key at the top.
        lost += [f"{key}.{name}" for name in sorted(below - held - _NO_KEYS - examples[0].keys())]
    return lost
