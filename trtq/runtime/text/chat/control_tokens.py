"""Tokenizing a rendered chat, in which only the template's own control tokens count as such."""

import functools
import re
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import tokenizers

from trtq.runtime.text.chat.quoting import QUOTE, any_of, is_written_by


class _Renamed(NamedTuple):
    """A tokenizer with the same vocabulary, whose control tokens have names that nobody knows."""

    backend: Any
    names: dict[str, str]  # by a control token's real one
    ids: dict[int, list[int]]  # the real ones, where they differ


class ControlTokens:
    """The special tokens, and the other added tokens that a template writes as tags."""

    def __init__(self, backend: Any, templates: Iterable[str]) -> None:
        self._backend, written = backend, "\n".join(templates)
        self._added = backend.get_added_tokens_decoder()
        self._control = {
            index: token
            for index, token in self._added.items()
            if token.content and (token.special or is_written_by(written, token.content))
        }
        self.texts = sorted(token.content for token in self._control.values())
        self._unknown = getattr(backend.model, "unk_token", None)  # any text may give this one
        self._normalized = {
            index
            for index, token in self._control.items()
            if token.normalized and token.content != self._unknown
        }
        self._pattern = re.compile(f"{QUOTE}?(?:{any_of(self.texts)})")

    def unquoted(self, text: str) -> str:
        return self._pattern.sub(lambda found: found[0].lstrip(QUOTE), text)

    def are_forged(self, text: str, ids: list[int]) -> bool:
        """The normalizer may make a control token, as NFKC does from full-width brackets."""
        found = self._normalized.intersection(ids) if self._normalized else ()
        return any(ids.count(index) > text.count(self._control[index].content) for index in found)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Encode the text in one piece, since a token may depend on what stands beside it."""
        backend, names, real = self._renamed
        text = self._pattern.sub(lambda found: names.get(found[0]) or found[0][1:], text)
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = []
        for token, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            ids += [token] if is_added else real.get(token, [token])
        return ids

    @functools.cached_property
    def _renamed(self) -> _Renamed:
        model, secret = self._backend.model, secrets.token_hex(16)
        backend: Any = tokenizers.Tokenizer(model)  # it shares the vocabulary
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if (step := getattr(self._backend, part)) is not None:
                setattr(backend, part, step)
        names = {token.content: f"<{secret}{index}>" for index, token in self._control.items()}
        added = dict(self._added)
        for index, token in self._control.items():
            spacing = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            added[index] = tokenizers.AddedToken(names[token.content], normalized=False, **spacing)
        backend.add_tokens(list(added.values()))
        ids = {backend.token_to_id(token.content): [index] for index, token in added.items()}
        # A vocabulary may also reach a control token by its merges. Then that is spelled out.
        for index, token in self._control.items():
            if model.token_to_id(token.content) == index and token.content != self._unknown:
                ids[index] = [
                    each.id for letter in token.content for each in model.tokenize(letter)
                ]
        return _Renamed(backend, names, ids)
