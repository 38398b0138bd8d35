#!/usr/bin/env python3
"""Write the model that the engine tests run: a small Llama with made-up weights.

Usage: make_test_model.py FOLDER
Needs: pip install numpy safetensors huggingface_hub

Only its tokenizer is downloaded, which is GPT-2's. It talks nonsense, at a real engine's pace. Each
token is a whole word, and it never ends an answer by itself, so `max_tokens` sets the length.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

TOKENIZER = "distilbert/distilgpt2"
VOCABULARY, END_OF_TEXT = 50257, 50256
# Large enough that a token takes milliseconds, and a prompt that misses the cache is clearly slow.
LAYERS, WIDTH, MLP_WIDTH = 8, 512, 1536
HEADS, KV_HEADS = 8, 2
LAYER_SCALE = 0.02
LOGIT_SCALE = 8  # the best words then outweigh all the tokens whose logit is zero
WORD = re.compile("Ġ[a-z]{3,}")  # this tokenizer writes a leading space as Ġ

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TEXT,
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}
TOKENIZER_CONFIG = {
    "tokenizer_class": "GPT2Tokenizer",
    "chat_template": "{% for m in messages %}{{ m.role + ': ' + m.content + '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
}


def weights(vocabulary):
    random = np.random.default_rng(0)

    def matrix(rows, columns, scale=LAYER_SCALE):
        return random.standard_normal((rows, columns), np.float32) * np.float32(scale)

    ones = np.ones(WIDTH, np.float32)
    head = matrix(VOCABULARY, WIDTH, LOGIT_SCALE / WIDTH**0.5)
    head[[number for token, number in vocabulary.items() if not WORD.fullmatch(token)]] = 0
    yield "lm_head", head
    yield "model.embed_tokens", matrix(VOCABULARY, WIDTH, 1)
    yield "model.norm", ones
    for number in range(LAYERS):
        layer = f"model.layers.{number}"
        yield f"{layer}.input_layernorm", ones
        yield f"{layer}.self_attn.q_proj", matrix(WIDTH, WIDTH)
        yield f"{layer}.self_attn.k_proj", matrix(WIDTH // HEADS * KV_HEADS, WIDTH)
        yield f"{layer}.self_attn.v_proj", matrix(WIDTH // HEADS * KV_HEADS, WIDTH)
        yield f"{layer}.self_attn.o_proj", matrix(WIDTH, WIDTH)
        yield f"{layer}.post_attention_layernorm", ones
        yield f"{layer}.mlp.gate_proj", matrix(MLP_WIDTH, WIDTH)
        yield f"{layer}.mlp.up_proj", matrix(MLP_WIDTH, WIDTH)
        yield f"{layer}.mlp.down_proj", matrix(WIDTH, MLP_WIDTH)


def write(folder):
    tokenizer = Path(hf_hub_download(TOKENIZER, "tokenizer.json", local_dir=folder))
    vocabulary = json.loads(tokenizer.read_text("utf-8"))["model"]["vocab"]
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    tensors = {f"{name}.weight": values.astype(np.float16) for name, values in weights(vocabulary)}
    save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write(Path(sys.argv[1]))
