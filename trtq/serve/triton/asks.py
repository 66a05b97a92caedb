"""A request from the OpenAI routes, as an `Ask`, and its responses, as lists of `Piece`."""

import json
from collections.abc import Sequence

from pydantic import ValidationError

from trtq.core.schema import describe_problem
from trtq.errors import TrtqError
from trtq.runtime.batcher import Event, Request
from trtq.runtime.sampling import Logprobs
from trtq.runtime.session import Session
from trtq.runtime.text_stream import TextStream
from trtq.serve import protocol
from trtq.serve.protocol import Ask, Candidate, Chat, Piece, Scored, Start, Thinking
from trtq.serve.syntax import Syntax, syntax_of
from trtq.serve.triton.grammar import Grammars
from trtq.serve.triton.replies import Outputs, Reply

_LEAST = -9999.0  # OpenAI's, for a logprob that JSON cannot hold
_MOST_ECHOED = 2**20  # logprobs of a request's prompts, which are held until they are sent


def read_ask(text: str) -> Ask:
    try:  # the front's JSON may spell a character in more bytes than the client's did
        return Ask.model_validate(protocol.parse_json(text, "The request", 2 * protocol.MOST_BYTES))
    except ValidationError as error:
        raise TrtqError(describe_problem(error.errors()[0])) from None


def describe(session: Session) -> str:
    tokenizer = session.tokenizer
    return protocol.Description(
        chat_template=tokenizer.chat_template,
        tool_template=tokenizer.tool_template,
        generation_config=tokenizer.generation_config,
        longest=session.runner.pools.longest,
    ).model_dump_json()


class AskReply(Reply):
    def __init__(self, session: Session, grammars: Grammars, ask: Ask) -> None:
        tokenizer, self.streams = session.tokenizer, ask.stream
        if len(ask.prompts) * ask.n > (most := min(protocol.MOST_CHOICES, session.capacity)):
            raise TrtqError(f"A request may have {most} choices: prompts times n. Ask for fewer.")
        settings = session.settings(ask.sampling)
        if ask.form and (settings.ignore_eos or settings.min_length):
            raise TrtqError(
                "A schema decides where the reply ends. Drop ignore_eos and min_tokens."
            )
        self._choices: dict[Request, _Choice] = {}
        for prompt in ask.prompts:
            thinking: Thinking = "closed"
            markers: Sequence[str] = ()
            syntax = Syntax()
            if isinstance(prompt, Chat):
                text = tokenizer.render(prompt.messages, prompt.tools, prompt.variables)
                template = tokenizer.tool_template if prompt.tools else tokenizer.chat_template
                syntax = syntax_of(template or "")
                ids, markers = session.encode(text, is_rendered=True), syntax.tokens
                thinking = syntax.thinking_after(text)
            else:
                ids = session.encode(prompt) if isinstance(prompt, str) else prompt
            constraint = grammars.constraint(ask.form, thinking, syntax) if ask.form else None
            for number in range(ask.n):
                seed = None if settings.seed is None else settings.seed + number
                request = session.request_for(
                    ids,
                    settings.model_copy(update={"seed": seed}),
                    markers,
                    constraint.copy() if constraint else None,
                )
                request.scores_prompt = ask.echo and settings.logprobs is not None
                echo = prompt if isinstance(prompt, str) and ask.echo else ""
                if ask.echo and isinstance(prompt, list):  # only now are the ids known to be sound
                    echo = tokenizer.backend.decode(ids, skip_special_tokens=False)
                choice = _Choice(session, request, len(self._choices), thinking, echo, markers)
                self._choices[request] = choice
        self.requests = list(self._choices)
        scored = sum(len(request.prompt) for request in self.requests if request.scores_prompt)
        if (count := scored * (1 + (settings.logprobs or 0))) > _MOST_ECHOED:
            raise TrtqError(
                f"The echo would have {count:,} logprobs, and the limit is {_MOST_ECHOED:,}. "
                "Send fewer prompts at once, or lower `logprobs`."
            )

    def outputs(self, events: list[Event]) -> Outputs:
        own: dict[Request, list[Event]] = {}
        for event in events:
            own.setdefault(event.request, []).append(event)
        pieces = [self._choices[request].piece(each) for request, each in own.items()]
        return {"text_output": json.dumps(pieces)}


class _Choice:
    def __init__(
        self,
        session: Session,
        request: Request,
        index: int,
        thinking: Thinking,
        echo: str,
        markers: Sequence[str],
    ) -> None:
        self._request, self._index, self._thinking, self._echo = request, index, thinking, echo
        self._spellings = session.tokenizer.spellings
        self._sent = self._offset = 0
        # Without stop words, which would hold text back and shift the tokens' offsets.
        self._text = session.tokenizer.stream(request.prompt, (), markers)

    def piece(self, events: list[Event]) -> Piece:
        start = None if self._sent else self._start()
        tokens = self._request.tokens[self._sent : self._sent + len(events)]
        self._sent += len(events)
        piece = Piece(
            index=self._index,
            text="".join([event.text for event in events]),
            tokens=len(events),
            scores=[
                self._scored(token, event.logprobs, self._text)
                for token, event in zip(tokens, events, strict=True)
                if event.logprobs
            ],
            finish=events[-1].finish,
        )
        if start:
            piece["start"] = start
        return piece

    def _start(self) -> Start:
        request, scores = self._request, []
        if request.scores_prompt:
            shown = {t for text, t in self._spellings.special.items() if text in self._echo}
            text = TextStream(self._spellings, [], (), shown)
            first = self._spellings[request.prompt[0]]
            has_added_bos = first.is_special and not self._echo.encode().startswith(first.data)
            for position, token in enumerate(request.prompt):
                own = TextStream(self._spellings, []) if has_added_bos and not position else text
                scores.append(self._scored(token, request.prompt_scores.get(position), own))
        self._offset = len(self._echo)
        return Start(
            prompt_tokens=len(request.prompt),
            cached_tokens=request.cached_tokens or 0,
            thinking=self._thinking,
            echo=self._echo,
            scores=scores,
        )

    def _scored(self, token: int, logprobs: Logprobs | None, text: TextStream) -> Scored:
        chosen, others = logprobs or (None, {})
        offset = self._offset
        self._offset += len(text.add(token, is_last=False))
        top = [self._candidate(*other) for other in others.items()]
        return {**self._candidate(token, chosen), "top_logprobs": top, "offset": offset}

    def _candidate(self, token: int, logprob: float | None) -> Candidate:
        data = self._spellings[token].data
        logprob = None if logprob is None else max(_LEAST, logprob)
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}
