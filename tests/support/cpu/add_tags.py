"""add_tags.py FOLDER: gives the model in FOLDER reasoning and tool tags, and think.jinja as its template.

The engines' parsers need each tag to be one token. The model is not trained to use them.
This runs in an engine's virtualenv, which has PyTorch and transformers.
"""

import json
import sys
from pathlib import Path

TEMPLATE = Path(__file__).with_name("think.jinja").read_text()
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTEXT = 2048


def rename_spare_tokens(folder):
    """SmolLM2 has tokens for source code that a chat never uses."""
    renamed = dict(zip(["<repo_name>", "<reponame>", "<file_sep>", "<filename>"], TAGS, strict=True))
    files = folder / "tokenizer.json", folder / "tokenizer_config.json"
    tokenizer, config = (json.loads(file.read_bytes()) for file in files)
    for token in *tokenizer["added_tokens"], *config["added_tokens_decoder"].values():
        if token["content"] in renamed:
            token.update(content=renamed[token["content"]], special=False)
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {renamed.get(word, word): index for word, index in vocabulary.items()}
    config |= {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    for file, value in zip(files, (tokenizer, config), strict=True):
        file.write_text(json.dumps(value))
    (folder / "special_tokens_map.json").unlink(missing_ok=True)


def add_tokens(folder):
    """distilgpt2 gets new tokens, ChatML's too. Its 1,024 position embeddings are repeated up to CONTEXT."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template, tokenizer.model_max_length = TEMPLATE, CONTEXT
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer))
    positions = model.transformer.wpe.weight.detach().repeat(CONTEXT // model.config.n_positions, 1)
    model.transformer.wpe = torch.nn.Embedding.from_pretrained(positions)
    model.config.n_positions = CONTEXT
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    (folder / "model.safetensors").unlink()  # the loaded weights may map it, so it must not be overwritten
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    is_gpt2 = json.loads((folder / "config.json").read_bytes())["model_type"] == "gpt2"
    (add_tokens if is_gpt2 else rename_spare_tokens)(folder)
