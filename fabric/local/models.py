"""Turns the name of a model into a folder from which Ollama can serve it."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from fabric.errors import InvalidRequest
from fabric.local import cache, downloads, ollama
from fabric.local.console import say
from fabric.local.server import Server, free_port

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The template that Ollama detects closes a final assistant message, so the model answers anew.
# This one leaves it open, so the model goes on from it.
_OPEN_CHATML = """\
TEMPLATE \"""{{- range $i, $m := .Messages }}<|im_start|>{{ $m.Role }}
{{ $m.Content }}
{{- if ne (len (slice $.Messages $i)) 1 }}<|im_end|>
{{ else if ne $m.Role "assistant" }}<|im_end|>
<|im_start|>assistant
{{ end }}
{{- end }}\"""
PARAMETER stop <|im_start|>
PARAMETER stop <|im_end|>
"""
_HUB_REPOSITORY = re.compile(r"[\w-]+/[\w.-]+")
_OLLAMA_NAME = re.compile(r"\w[\w./:-]*")


def store(model: str) -> Path:
    """An Ollama store that holds this one model, built on first use.

    `model` is a GGUF file or a folder of safetensors, a Hugging Face repository (`owner/name`), or
    else a name for `ollama pull`.
    """
    path = Path(os.path.expanduser(model))
    build: Callable[[str, Path], None]
    if model.startswith(("/", ".", "~")) or model.lower().endswith(".gguf"):
        if not path.exists():
            raise InvalidRequest(f"There is no model at {model}.")
        path = path.resolve()
        identity, build = f"{path} {path.stat().st_mtime_ns}", _import
        model = str(path)
    elif _HUB_REPOSITORY.fullmatch(model):
        identity, build = model, _download
    elif _OLLAMA_NAME.fullmatch(model):
        identity, build = model, _pull
    else:
        raise InvalidRequest(f"{model!r} is no model's name. Give a path, owner/name, or an Ollama name.")
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:8]
    return cache.entry(f"models/{_name(model)}-{digest}", lambda folder: build(model, folder))


def _name(model: str) -> str:
    """What callers call it: the last part of the model's name, in the letters that Ollama allows."""
    last = Path(model).name.lower().removesuffix(".gguf")
    return "-".join(re.findall(r"[a-z0-9_][a-z0-9_.]*", last))[:80] or "model"


def _download(repository: str, folder: Path) -> None:
    weights = folder / "weights"
    downloads.weights(repository, weights)
    # More threads only wait for each other on so small a model, and on a busy machine they crawl.
    settings = "PARAMETER num_thread 1\n" if repository == SMALL else ""
    _create(_name(repository), weights, folder, settings)
    shutil.rmtree(weights)


def _import(path: str, folder: Path) -> None:
    _create(_name(path), Path(path), folder)


def _pull(name: str, folder: Path) -> None:
    say(f"Fetching {name} into {cache.root()}")
    _run_ollama(folder, "pull", name)


def _create(name: str, weights: Path, folder: Path, settings: str = "") -> None:
    say(f"Preparing {name} for Ollama")
    template = _OPEN_CHATML if _speaks_chatml(weights) else ""
    modelfile = folder / "Modelfile"
    modelfile.write_text(f'FROM "{weights}"\n{template}{settings}')
    quantize = ["--quantize", "q8_0"] if weights.is_dir() else []
    _run_ollama(folder, "create", name, "--file", str(modelfile), *quantize)


def _speaks_chatml(weights: Path) -> bool:
    files = (weights / "tokenizer_config.json", weights / "chat_template.jinja")
    return any(file.is_file() and b"<|im_start|>assistant" in file.read_bytes() for file in files)


def _run_ollama(folder: Path, *arguments: str) -> None:
    port = free_port()
    argv, env = [ollama.program(), *arguments], ollama.environment(folder, port)
    with ollama.serve(folder, port):
        Server(f"`ollama {arguments[0]}`", argv, env=env, quiet=not sys.stderr.isatty()).finish()
