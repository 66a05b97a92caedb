"""/v1/completions."""

from trtq.serve.openai.bodies import CompletionBody
from trtq.serve.openai.choices import Answer, Choice
from trtq.serve.openai.sampling import sampling
from trtq.serve.protocol import (
    CompletionDelta,
    Description,
    GenerateRequest,
    Json,
    StatusError,
    StructuredOutput,
)


def complete(body: CompletionBody, model: str, of: Description) -> Answer:
    if body.best_of not in (None, body.n):
        raise StatusError(400, "`best_of` is not supported. Ask for `n` choices.", "best_of")
    if not (body.max_tokens or body.echo):
        raise StatusError(400, "`max_tokens` may be 0 only with `echo`.", "max_tokens")
    ask = GenerateRequest(
        prompts=[*body.prompt],
        n=body.n,
        sampling=sampling(body, of.generation_config, max(1, body.max_tokens), body.logprobs),
        form=None if body.answer_schema is None else StructuredOutput(answer=body.answer_schema),
        stream=body.stream,
        echo=body.echo,
        only_echo=not body.max_tokens,
    )
    return Answer(body, ask, model, "text_completion", _Completion)


class _Completion(Choice):
    def convert(self, piece: CompletionDelta) -> Json:
        echo = piece["start"]["echo"] if "start" in piece else ""
        text = echo + piece["text"]
        return {"index": piece["index"], "text": text, "finish_reason": piece["finish"]}
