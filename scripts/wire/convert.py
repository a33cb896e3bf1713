"""`convert.py FOLDER FILE` writes SmolLM2, as Hugging Face has it in FOLDER, to FILE in llama.cpp's format."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  It teaches NumPy the weights' type, bfloat16.
import numpy
from safetensors.numpy import load_file


def describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokens(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    numbers, special = tokenizer["model"]["vocab"], {it["content"] for it in tokenizer["added_tokens"]}
    tokens = sorted(numbers, key=numbers.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if it in special else gguf.TokenType.NORMAL for it in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)


def add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], file: Path) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_a_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, weights in load_file(file).items():
        if "q_proj" in name or "k_proj" in name:
            # Rows are rotated in pairs. Hugging Face keeps a pair half a head apart, and llama.cpp side by side.
            weights = weights.reshape(-1, 2, half_a_head, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.astype(numpy.float32))


folder, target = map(Path, sys.argv[1:])
config = json.loads((folder / "config.json").read_text())
writer = gguf.GGUFWriter(draft := target.with_suffix(".draft"), "llama")
describe(writer, config)
add_tokens(writer, json.loads((folder / "tokenizer.json").read_text()))
add_weights(writer, config, folder / "model.safetensors")
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
draft.replace(target)
