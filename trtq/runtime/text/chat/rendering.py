"""Rendering a chat template, which comes with the checkpoint.

Jinja's sandbox keeps it from Python, but only a process can be held to limits of time and memory.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

from trtq.errors import TrtqError
from trtq.runtime.text.chat.quoting import Messages, quoter
from trtq.util.confined import Confined, Refused, answer

_MAX_CHARACTERS = 2**24
_in_child = Confined(__name__)


def render(
    template: str,
    messages: Messages,
    given: dict[str, Any],
    named: dict[str, str],
    control: Sequence[str],
    *,
    to_reply: bool = True,
) -> str:
    """Any thread may call this.

    The template gets the tokenizer's `named` tokens, and what the client has `given` besides the
    messages. Each of the `control` tokens that came from the client follows a `QUOTE`.
    """
    try:
        return _in_child(template, messages, given, named, control, to_reply)
    except (TypeError, ValueError, RecursionError):
        raise TrtqError("Messages may hold only strings, numbers, lists and mappings.") from None
    except Refused as refusal:
        raise TrtqError(
            f"The chat template refused the prompt: {refusal}. "
            "Check the messages' roles and keys, or give the prompt as a string."
        ) from None


def _render(
    jinja: Any,
    template: str,
    messages: Messages,
    given: dict[str, Any],
    named: dict[str, str],
    control: list[str],
    to_reply: bool,
) -> str:
    def once(messages: Messages, given: dict[str, Any]) -> str:
        options = {"chat_template": template, "add_generation_prompt": to_reply}
        (text,), _ = jinja([messages], **options, **named | given)
        return text

    try:
        json.dumps([messages, given], ensure_ascii=False).encode()  # so it holds no QUOTE
        text = quoter(template, tuple(control)).render(once, messages, given)
    except MemoryError:
        raise
    except UnicodeEncodeError:
        raise Refused("it is not valid Unicode") from None
    except Exception as error:
        kind = "" if type(error).__module__.startswith("jinja2") else f"{type(error).__name__}: "
        raise Refused(f"{kind}{str(error)[:500].rstrip('.')}") from None
    if len(text) > _MAX_CHARACTERS:
        raise Refused(f"it gave more than {_MAX_CHARACTERS:,} characters")
    return text


if __name__ == "__main__":
    from transformers.utils.chat_template_utils import render_jinja_template

    answer(functools.partial(_render, render_jinja_template))
