"""Runs a small BERT model from the Hugging Face hub on NumPy, so that the examples need no PyTorch."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer


class Bert:
    def __init__(self, repository):
        self._config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
        weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self._weights = {name.removeprefix("bert."): array for name, array in weights.items()}
        self._tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._config["max_position_embeddings"])

    def embed(self, text):
        """The mean of the tokens' states, at unit length."""
        vector = self._encode(text).mean(axis=0)
        return vector / np.linalg.norm(vector)

    def score(self, query, passage):
        """How well a passage answers a query, by a cross-encoder."""
        pooled = np.tanh(self._linear("pooler.dense", self._encode(query, passage)[0]))
        return self._linear("classifier", pooled).item()

    def _encode(self, *texts):
        tokens = self._tokenizer.encode(*texts)
        ids = {"word": tokens.ids, "position": range(len(tokens.ids)), "token_type": tokens.type_ids}
        x = sum(self._weights[f"embeddings.{kind}_embeddings.weight"][ids[kind]] for kind in ids)
        x = self._norm("embeddings", x)
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            x = self._add(f"{layer}.attention.output", x, self._attend(f"{layer}.attention.self", x))
            x = self._add(f"{layer}.output", x, _gelu(self._linear(f"{layer}.intermediate.dense", x)))
        return x

    def _attend(self, name, x):
        by_head = len(x), self._config["num_attention_heads"], -1
        query, key, value = (
            self._linear(f"{name}.{part}", x).reshape(by_head).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5
        attention = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (attention / attention.sum(axis=-1, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)

    def _add(self, name, residual, x):
        return self._norm(name, residual + self._linear(f"{name}.dense", x))

    def _linear(self, name, x):
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _norm(self, name, x):
        deviation = np.sqrt(x.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        x = (x - x.mean(axis=-1, keepdims=True)) / deviation
        return x * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]


def _gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
