"""A small Llama that chats with Qwen3's markers.

Its weights are random, except that a chain of added tokens makes it recite one reply, with
reasoning and a tool call, whenever its prompt ends with the cue.
"""

import json

import torch
import transformers

from devtools import producers

CUE = "<cue>"
RECITED = [
    *("<think>", "\nIt rains?\n", "</think>", "\n\nLet me look.\n", "<tool_call>"),
    *('\n{"name": "weather", ', '"arguments": {"city": "Köln"}}\n', "</tool_call>"),
]
TEMPLATE = """{{ bos_token }}{% if tools %}Use <tool_call>. {{ tools | tojson }}{% endif %}
{% for m in messages %}
{% if m.content == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}
{% endfor %}{% endif %}
[{{ m.role }}] {{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}
{% endfor %}
[assistant]{% if recite %}<cue>{% elif enable_thinking %}<think> {% else %}</think> {% endif %}"""
GENERATION = {"do_sample": True, "temperature": 0.7, "top_k": 5}


def write_checkpoint(folder):
    model = producers.random_model("llama", num_hidden_layers=1, max_position_embeddings=4096)
    producers.write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([CUE, "<think>", "</think>"], special_tokens=True)
    # Spelled in the byte-level alphabet, through which the decoder puts every token.
    spell = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    names = [t if t[0] == "<" else "".join(part for part, _ in spell(t)) for t in RECITED]
    tokenizer.add_tokens([name for name in names if "think" not in name])
    tokenizer.chat_template = TEMPLATE
    chain = torch.tensor(tokenizer.convert_tokens_to_ids([CUE, *names, "</s>"]))
    links = torch.arange(len(chain) - 1)  # a hidden dimension for each, which nothing else writes
    with torch.no_grad():
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[links] = layer.mlp.down_proj.weight[links] = 0
        embedding[:, links] = head[:, links] = head[chain[:-1]] = 0
        embedding[chain[:-1], links], head[chain[1:], links] = 1000.0, 10.0
        model.model.norm.weight[links] = 1.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    return folder
