"""Rendering a chat template, which comes with the checkpoint.

Jinja's sandbox keeps it from Python, but only a process can be held to limits of time and memory.
"""

import functools
from typing import Any

from trtq.errors import TrtqError
from trtq.util.confined import Confined, Refused, answer

_MOST_CHARACTERS = 2**24
_in_child = Confined(__name__)


def render(
    template: str, messages: list[dict[str, Any]], given: dict[str, Any], *, to_reply: bool = True
) -> str:
    """Any thread may call this. `given` is what the template gets besides the messages."""
    try:
        return _in_child(template, messages, given, to_reply)
    except (TypeError, ValueError, RecursionError):
        raise TrtqError("Messages may hold only strings, numbers, lists and mappings.") from None
    except Refused as refusal:
        raise TrtqError(
            f"The chat template refused the prompt: {refusal}. "
            "Check the messages' roles and keys, or give the prompt as a string."
        ) from None


def _render(
    jinja: Any, template: str, messages: object, given: dict[str, Any], to_reply: bool
) -> str:
    try:
        (text,), _ = jinja(
            [messages], chat_template=template, add_generation_prompt=to_reply, **given
        )
    except MemoryError:
        raise
    except Exception as error:
        kind = "" if type(error).__module__.startswith("jinja2") else f"{type(error).__name__}: "
        raise Refused(f"{kind}{str(error)[:500].rstrip('.')}") from None
    if len(text) > _MOST_CHARACTERS:
        raise Refused(f"it gave more than {_MOST_CHARACTERS:,} characters")
    return text


if __name__ == "__main__":
    from transformers.utils.chat_template_utils import render_jinja_template

    answer(functools.partial(_render, render_jinja_template))
