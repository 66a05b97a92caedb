"""The JSON protocol: a `GenerateRequest` in, and a `CompletionDelta` for each step out."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from pydantic import ValidationError

from trtq.core.schema import describe_problem
from trtq.errors import TrtqError
from trtq.runtime.request import Event, Request
from trtq.runtime.session import Session
from trtq.serve import protocol
from trtq.serve.protocol import Chat, CompletionDelta, GenerateRequest, Start, Thinking
from trtq.serve.syntax import Syntax, syntax_of
from trtq.serve.triton.grammar import Constraint, Grammars, SchemaError, too_many_slow
from trtq.serve.triton.logprobs import Scores, count_echoed, require_few_logprobs
from trtq.serve.triton.request_state import Outputs, Reply
from trtq.serve.triton.schema_check import why_unfit
from trtq.util.confined import Busy


def read_ask(text: str) -> GenerateRequest:
    try:  # the front's JSON may spell a character in more bytes than the client's did
        return GenerateRequest.model_validate(
            protocol.parse_json(text, "The request", 2 * protocol.MAX_BYTES)
        )
    except ValidationError as error:
        raise TrtqError(describe_problem(error.errors()[0])) from None


def describe(session: Session) -> str:
    tokenizer = session.tokenizer
    return protocol.Description(
        chat_template=tokenizer.chat_template,
        tool_template=tokenizer.tool_template,
        generation_config=tokenizer.generation_config,
        longest=session.runner.allocator.longest,
    ).model_dump_json()


class AskReply(Reply):
    def __init__(self, session: Session, grammars: Grammars, ask: GenerateRequest) -> None:
        tokenizer, self._grammars, self._form = session.tokenizer, grammars, ask.form
        if len(ask.prompts) * ask.n > (most := min(protocol.MAX_CHOICES, session.capacity)):
            raise TrtqError(f"A request may have {most} choices: prompts times n. Ask for fewer.")
        settings = session.settings(ask.sampling)
        if ask.form and (settings.ignore_eos or settings.min_length):
            raise TrtqError(
                "A schema decides where the reply ends. Drop ignore_eos and min_tokens."
            )
        # Logprobs leave as they come, so that no single response takes long to write or to read.
        self.streams = ask.stream or settings.logprobs is not None
        self.has_schema = ask.form is not None
        self._choices: dict[Request, _Choice] = {}
        self._unchecked: dict[_Choice, CompletionDelta] = {}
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
            for number in range(ask.n):
                seed = None if settings.seed is None else settings.seed + number
                own = settings.model_copy(update={"seed": seed})
                request = session.request_for(ids, own, markers)
                request.scores_prompt = ask.echo and settings.logprobs is not None
                echo = prompt if isinstance(prompt, str) and ask.echo else ""
                if ask.echo and isinstance(prompt, list):  # only now are the ids known to be sound
                    echo = tokenizer.backend.decode(ids, skip_special_tokens=False)
                scores = None
                if settings.logprobs is not None:
                    scores = Scores(tokenizer, request, echo, markers, isinstance(prompt, Chat))
                self._choices[request] = _Choice(
                    request, len(self._choices), thinking, syntax, echo, ask.only_echo, scores
                )
        self.requests, self._end_ids = list(self._choices), tokenizer.end_ids
        require_few_logprobs(self.requests, session.runner.allocator.longest)
        self.echoed, self._unfinished = count_echoed(self.requests), len(self.requests)

    def compile(self, closing: ExitStack) -> None:
        assert self._form
        compiled: dict[tuple[Thinking, Syntax], Constraint] = {}
        for request, choice in self._choices.items():
            if (key := (choice.thinking, choice.syntax)) not in compiled:
                compiled[key] = self._grammars.constraint(self._form, *key, closing)
            request.constraint = compiled[key].copy()
            request.constrain()

    def outputs(self, events: list[Event]) -> Outputs:
        """Under a schema, a piece that says `stop` waits for the last response, and its check."""
        own: dict[Request, list[Event]] = {}
        for event in events:
            own.setdefault(event.request, []).append(event)
        pieces = []
        for request, each in own.items():
            choice = self._choices[request]
            piece = choice.piece(each)
            self._unfinished -= piece["finish"] is not None
            if self._form:
                choice.texts.append(piece["text"])
            if self._form and piece["finish"] == "stop":
                self._unchecked[choice] = piece
            else:
                pieces.append(piece)
        if not self._unfinished:
            pieces += [self._checked(*each) for each in self._unchecked.items()]
        return {"text_output": json.dumps(pieces)}

    def _checked(self, choice: "_Choice", piece: CompletionDelta) -> CompletionDelta:
        assert self._form
        try:
            why = why_unfit("".join(choice.texts), self._form, choice.thinking, choice.syntax)
        except Busy:
            raise too_many_slow() from None
        if why is None:
            return piece
        if choice.request.tokens[-1] not in self._end_ids:  # a stop string cut it short
            return piece | {"finish": "length"}
        raise SchemaError(f"The schema could not be enforced: {why}. Simplify it.")


@dataclass(eq=False)
class _Choice:
    request: Request
    index: int
    thinking: Thinking
    syntax: Syntax
    echo: str
    only_echo: bool
    scores: Scores | None
    texts: list[str] = field(default_factory=list)  # kept only for a schema's check
    sent: int = 0  # tokens

    def piece(self, events: list[Event]) -> CompletionDelta:
        request, is_first, finish = self.request, not self.sent, events[-1].finish
        if self.only_echo:
            events, finish = [], "length"
        tokens = request.tokens[self.sent : self.sent + len(events)]
        self.sent += len(events)
        generated = zip(tokens, [event.logprobs for event in events], strict=True)
        piece = CompletionDelta(
            index=self.index,
            text="".join([event.text for event in events]),
            tokens=len(events),
            scores=self.scores.written(generated) if self.scores else {},
            finish=finish,
        )
        if is_first:
            piece["start"] = Start(
                prompt_tokens=len(request.prompt),
                cached_tokens=request.num_cached_tokens or 0,
                thinking=self.thinking,
                echo=self.echo,
            )
        return piece
