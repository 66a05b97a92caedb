"""A request that has the model's documented inputs, and its responses."""

import difflib
import re
from typing import Any

from trtq.bundle.triton_config import INPUTS, RUNTIME_INPUTS
from trtq.errors import TrtqError
from trtq.runtime.request import Event
from trtq.runtime.session import Session
from trtq.runtime.text.tokenizer import Prompt
from trtq.serve.protocol import END_USER_KEYS, parse_json, salt_of
from trtq.serve.triton.request_state import Outputs, Reply
from trtq.util.messages import brief

_COUNTS = ("num_input_tokens", "num_output_tokens")
_OTHER_NAMES = {  # that other servers have for an input
    **dict.fromkeys(("min_tokens", "min_new_tokens"), "min_length"),
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens"), "max_tokens"),
    **dict.fromkeys(("stop", "stop_sequences"), "stop_words"),
    **{"do_sample": "temperature", "echo": "exclude_input_in_output", "streaming": "stream"},
}
_ON_V1 = (
    *("tools", "tool_choice", "functions", "function_call", "n", "num_return_sequences"),
    *("enable_thinking", "chat_template_kwargs", "reasoning_effort"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "return_log_probs", "cum_log_probs"),
    *("response_format", "json_schema", "guided_json", "guided_decoding_guide"),
    "structured_outputs",
)
_NEUTRAL = {  # the value of another server's option that changes nothing
    **dict.fromkeys(("n", "num_return_sequences", "best_of", "beam_width", "num_beams"), 1),
    **dict.fromkeys(("length_penalty", "typical_p"), 1),
    **dict.fromkeys(("add_generation_prompt", "add_special_tokens", "skip_special_tokens"), True),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "no_repeat_ngram_size", "top_logprobs"), 0),
    **dict.fromkeys(("logprobs", "prompt_logprobs", "return_log_probs", "cum_log_probs"), False),
    **dict.fromkeys(("echo", "streaming", "use_beam_search", "continue_final_message"), False),
    **dict.fromkeys(("include_stop_str_in_output", "return_full_text", "details"), False),
    "tool_choice": "none",
}
# The names of parameters that only label a request. The `text` model of TensorRT-LLM has them too.
LABEL = re.compile(
    r"(x|triton)[-_].*|trace(parent|state)?|model|metadata|tags?|labels?|priority|timeout"
    r"|((request|trace|span|session|client|correlation)[-_])?id",
    re.I,
)


def _check_parameter(name: str, value: object) -> None:
    """No list could have every option of every other server, so what is not known is refused."""
    if LABEL.fullmatch(name) or value in ("", "[]", "{}", _NEUTRAL.get(name)):
        return
    unread = f"The parameter {brief(name)} is not read."
    if name == "random_seed":
        raise TrtqError(f"{unread} Only seed and stop_words are.")
    if name in _ON_V1:
        raise TrtqError(f"{unread} Use /v1/chat/completions or /v1/completions for that.")
    guesses = difflib.get_close_matches(name[:64].lower(), INPUTS, 1, 0.8)
    if known := _OTHER_NAMES.get(name) or next(iter(guesses), None):
        raise TrtqError(f"{unread} Send the input {known}.")
    raise TrtqError(
        f"{unread} trtq has no such option, so leave it out. "
        "If it is only a label of your own, begin its name with x_."
    )


def _prompt(text: str | None, messages: str | None) -> Prompt:
    if text is not None and messages is None:
        return text
    if text is not None or messages is None:
        raise TrtqError("Give either text_input or messages.")
    parsed = parse_json(messages, "messages")
    if not (isinstance(parsed, list) and parsed and all(isinstance(m, dict) for m in parsed)):
        raise TrtqError('messages must be JSON text such as [{"role": "user", "content": "Hi"}].')
    return parsed


class TensorReply(Reply):
    def __init__(self, session: Session, given: dict[str, Any], parameters: dict[str, Any]) -> None:
        # Triton passes on whatever is no input as a parameter.
        given = {n: parameters.pop(n) for n in RUNTIME_INPUTS if n in parameters} | given
        if len(parameters) > 64:
            raise TrtqError(f"There are {len(parameters):,} parameters, and the limit is 64.")
        given["cache_salt"] = salt_of(given.get("cache_salt", ""), parameters)
        is_sampled = bool(given.get("temperature", given.keys() & {"top_k", "top_p", "min_p"}))
        for name, value in parameters.items():
            if name not in END_USER_KEYS and (name, value) != ("do_sample", is_sampled):
                _check_parameter(name, value)
        prompt = _prompt(given.pop("text_input", None), given.pop("messages", None))
        echoes = not given.pop("exclude_input_in_output", True)
        self._echo = prompt if echoes and isinstance(prompt, str) else ""
        self._counts = [name for name in _COUNTS if given.pop(f"return_{name}", True)]
        self.streams = given.pop("stream", False)
        if "logit_bias" in given:
            given["logit_bias"] = parse_json(str(given["logit_bias"]), "logit_bias", 2**16)
        self.requests = [session.request(prompt, **given)]

    def outputs(self, events: list[Event]) -> Outputs:
        text, self._echo = self._echo + "".join([event.text for event in events]), ""
        counts = dict(zip(_COUNTS, (len(self.requests[0].prompt), len(events)), strict=True))
        texts: Outputs = {"text_output": text, "finish_reason": events[-1].finish or ""}
        return texts | {name: counts[name] for name in self._counts}
