"""A choice's logprobs, written as the JSON that its client gets."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence

from trtq.errors import TrtqError
from trtq.runtime.request import Request
from trtq.runtime.sampling import Logprobs
from trtq.runtime.text.detokenizer import Detokenizer
from trtq.runtime.text.tokenizer import Tokenizer
from trtq.serve.protocol import MAX_LOGPROBS

_MIN_LOGPROB = -9999.0  # OpenAI's, for a logprob that JSON cannot hold
_OF_COMPLETIONS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def count_echoed(requests: list[Request]) -> int:
    return sum(len(r.prompt) * (1 + (r.sampler.logprobs or 0)) for r in requests if r.scores_prompt)


def require_few_logprobs(requests: list[Request], max_model_len: int) -> None:
    count = count_echoed(requests)
    for request in requests:
        if (alternatives := request.sampler.logprobs) is not None:
            count += min(request.max_tokens, max_model_len - len(request.prompt)) * (
                1 + alternatives
            )
    if count > MAX_LOGPROBS:
        raise TrtqError(
            f"The reply could have {count:,} logprobs, and the limit is {MAX_LOGPROBS:,}. "
            "Ask for fewer choices, tokens or alternatives at once."
        )


class LogprobsWriter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        echo: str,
        markers: Sequence[str],
        is_chat: bool,
    ) -> None:
        self._spellings, self._request, self._echo = tokenizer.spellings, request, echo
        self._is_chat, self._has_begun, self._offset = is_chat, False, 0
        # Without stop words, which would hold text back and shift the tokens' offsets.
        self._text = tokenizer.stream(request.prompt, (), markers)

    def write(self, generated: Iterable[tuple[int, Logprobs | None]]) -> dict[str, str]:
        """Write a `CompletionDelta`'s logprobs. The first has those of any echo."""
        if self._is_chat:
            return {"content": ",".join([self._of_chat(*each) for each in generated])}
        rows = [] if self._has_begun else list(self._echoed())
        rows += [self._of_completion(*each, self._text) for each in generated]
        return {name: ",".join([row[n] for row in rows]) for n, name in enumerate(_OF_COMPLETIONS)}

    def _echoed(self) -> Iterator[tuple[str, ...]]:
        request, spellings = self._request, self._spellings
        if request.scores_prompt:
            shown = {token for text, token in spellings.special.items() if text in self._echo}
            text, first = Detokenizer(spellings, [], (), shown), spellings[request.prompt[0]]
            has_added_bos = first.is_special and not self._echo.encode().startswith(first.data)
            for position, token in enumerate(request.prompt):
                own = Detokenizer(spellings, []) if has_added_bos and not position else text
                yield self._of_completion(token, request.prompt_scores.pop(position, None), own)
        self._has_begun, self._offset = True, len(self._echo)

    def _of_chat(self, token: int, logprobs: Logprobs | None) -> str:
        assert logprobs
        spellings = self._spellings
        top = [
            f"{_opened(spellings[other].data)}{_number(value)}}}"
            for other, value in logprobs.likeliest.items()
        ]
        own = _opened(spellings[token].data) + _number(logprobs.chosen)
        return f'{own},"top_logprobs":[{",".join(top)}]}}'

    def _of_completion(
        self, token: int, logprobs: Logprobs | None, text: Detokenizer
    ) -> tuple[str, ...]:
        """The alternatives have the chosen token. Of those that read alike, the likeliest stays."""
        spellings, offset = self._spellings, str(self._offset)
        self._offset += len(text.add(token, is_last=False))
        own = _string(spellings[token].data)
        if logprobs is None:  # a prompt's first token
            return own, "null", "null", offset
        likeliest: dict[str, float] = {}
        for other, value in (*logprobs.likeliest.items(), (token, logprobs.chosen)):
            likeliest.setdefault(_string(spellings[other].data), value)
        top = ",".join([f"{name}:{_number(value)}" for name, value in likeliest.items()])
        return own, _number(logprobs.chosen), f"{{{top}}}", offset


def _number(logprob: float) -> str:
    return repr(max(_MIN_LOGPROB, logprob))


@functools.lru_cache(2**16)
def _string(data: bytes) -> str:
    return json.dumps(data.decode(errors="replace"))


@functools.lru_cache(2**16)
def _opened(data: bytes) -> str:
    return f'{{"token":{_string(data)},"bytes":[{",".join(map(str, data))}],"logprob":'
