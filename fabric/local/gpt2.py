"""Converts GPT-2 safetensors to GGUF. Ollama can run the architecture, but cannot import it."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from fabric.errors import InvalidRequest
from fabric.local import templates

_Q8_0 = gguf.GGMLQuantizationType.Q8_0


def convert(weights: Path, target: Path) -> None:
    """Writes the model in the folder `weights` to the file `target`, at 8 bits."""
    writer = gguf.GGUFWriter(target, "gpt2")
    try:
        config = json.loads((weights / "config.json").read_bytes())
        _add_architecture(writer, config)
        _add_tokenizer(writer, weights, config)
        _add_tensors(writer, weights, config)
    except (OSError, KeyError, TypeError, ValueError, SafetensorError, gguf.QuantError) as error:
        raise InvalidRequest(f"Cannot read {weights} as GPT-2: {type(error).__name__}: {error}") from None
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _add_tokenizer(writer: gguf.GGUFWriter, weights: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((weights / "tokenizer.json").read_bytes())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in added else gguf.TokenType.NORMAL for t in tokens])
    # Older tokenizer files hold a merge as "a b", and newer ones as ["a", "b"].
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(templates.PLAIN_JINJA)


def _add_tensors(writer: gguf.GGUFWriter, weights: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for key, stored in load_file(weights / "model.safetensors").items():
        if key.endswith((".attn.bias", ".attn.masked_bias")):
            continue  # the causal mask, which the engine builds itself
        layer, _, kind = key.rpartition(".")
        name = f"{names[layer]}.{kind}"
        tensor = stored.astype(np.float32)
        if name.startswith("blk.") and tensor.ndim == 2:
            tensor = np.ascontiguousarray(tensor.T)  # GPT-2's Conv1D layers are transposed Linear ones
        if tensor.ndim == 2 and not name.startswith("position_embd"):
            writer.add_tensor(name, gguf.quantize(tensor, _Q8_0), raw_dtype=_Q8_0)
        else:
            writer.add_tensor(name, tensor)
