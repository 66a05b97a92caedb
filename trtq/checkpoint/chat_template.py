"""Checking a chat template's syntax. Planning does that without transformers, which renders it."""

from typing import Any

import jinja2
import jinja2.ext
import jinja2.nodes


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks text for training, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def parse(template: str) -> set[str]:
    """Return the template's variables. Compiling would also compute its constant expressions."""
    tree = jinja2.Environment(extensions=[jinja2.ext.loopcontrols, _GenerationTag]).parse(template)
    return {node.name for node in tree.find_all(jinja2.nodes.Name)}
