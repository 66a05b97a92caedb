"""The config of a multimodal model, of which trtq builds the text model inside."""

from typing import Any, TypeVar

from trtq.models.config import TOWERS, ModelConfig, TransformersConfig, check, one_of
from trtq.models.layers.scope import Scope

C = TypeVar("C", bound=ModelConfig)
_TIED = "tie_word_embeddings"


class Wrapper(TransformersConfig):
    """A multimodal config has these keys around its `text_config`."""

    harmless = TOWERS | {"text_config"}  # which has a class of its own


class TiedWrapper(Wrapper):
    tie_word_embeddings: bool = True


def text_type(document: dict[str, Any], *supported: str) -> str:
    """The `model_type` inside, where it may be one of several. The first is the default."""
    text = document.get("text_config")
    check(isinstance(text, dict), "`text_config` is missing")
    assert isinstance(text, dict)
    return one_of("`text_config.model_type`", text.get("model_type", supported[0]), supported)


def text_config(
    kind: type[C], document: dict[str, Any], top: Scope, wrapper: type[Wrapper] = Wrapper
) -> C:
    """The text model's config, whether or not it has a wrapper."""
    text = document.get("text_config")
    if not isinstance(text, dict):
        check("hidden_size" in document, "`text_config` or `hidden_size` is missing")
        return kind.checked(document, top)
    # Training tools copy keys of the text model to the top, where nothing reads them.
    outer = {k: value for k, value in document.items() if k == _TIED or text.get(k, ...) != value}
    tied = wrapper.checked(outer, top).tie_word_embeddings or text.get(_TIED, False)
    if not top.stored and _TIED not in document:  # a stored head would overrule the default
        tied = text.get(_TIED, tied)
    return kind.checked(text | {_TIED: tied}, top, "text_config.")


def decoder_root(document: dict[str, Any], top: Scope, wrapped: str) -> Scope:
    """`wrapped` is where the multimodal model's checkpoints keep the decoder."""
    return top.decoder(wrapped if "text_config" in document else "model")
