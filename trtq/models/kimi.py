"""Kimi-K2.5 and K2.6, text only: DeepSeek-V3 beside a vision tower."""

from typing import Any

from trtq.models import deepseek
from trtq.models.keys import words
from trtq.models.layers.decoder import Decoder
from trtq.models.layers.scope import Scope
from trtq.models.wrappers import TiedWrapper, text_config, text_type


class KimiWrapper(TiedWrapper):
    harmless = words("""
        ignore_index media_placeholder_token_id video_placeholder use_unified_vision_chunk
        projection_hidden_size projection_layer_norm_eps
    """)


def kimi_k25(document: dict[str, Any], top: Scope) -> Decoder:
    text_type(document, "deepseek_v3", "kimi_k2")
    config = text_config(deepseek.DeepseekConfig, document, top, KimiWrapper)
    return deepseek.decoder(config, top.decoder("language_model.model"))
