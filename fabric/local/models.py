"""Turns the name of a model into a folder from which Ollama can serve it."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from fabric.errors import FabricError, InvalidRequest
from fabric.local import cache, downloads, ollama, templates
from fabric.local.console import say
from fabric.local.downloads import DownloadError
from fabric.local.server import Server, free_port

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK = "distilbert/distilgpt2"
"""Stands in when SMALL cannot be downloaded. It is a base model: fluent, but not tuned to answer."""

_FELL_BACK = "models/use-fallback"
"""An empty cache entry. It records that SMALL failed, so that later runs do not wait for the hub again."""
_HUB_REPOSITORY = re.compile(r"[\w-]+/[\w.-]+")
_OLLAMA_NAME = re.compile(r"\w[\w./:-]*")


def default() -> str:
    """The model to run when the user names none. It is in the cache when this returns."""
    if cache.has(_entry(SMALL)):
        return SMALL
    if cache.has(_FELL_BACK) and cache.has(_entry(FALLBACK)):
        say(f"Using {FALLBACK}, as {SMALL} could not be fetched. `fabric demo --model {SMALL}` tries again.")
        return FALLBACK
    try:
        store(SMALL)
    except DownloadError as error:
        say(f"{error} Using {FALLBACK} instead, which is not tuned for chat.")
    else:
        return SMALL
    try:
        store(FALLBACK)
    except DownloadError as error:
        advice = "Name another model, or a file on disk, with --model or FABRIC_LOCAL_MODEL."
        raise FabricError(f"{error} {advice}") from None
    cache.entry(_FELL_BACK, lambda _: None)
    return FALLBACK


def store(model: str) -> Path:
    """An Ollama store that holds this one model, built on first use.

    `model` is a GGUF file or a folder of safetensors, a Hugging Face repository (`owner/name`), or
    else a name for `ollama pull`.
    """
    path = Path(os.path.expanduser(model))
    build: Callable[[str, Path], None]
    version = ""
    if model.startswith(("/", ".", "~")) or model.lower().endswith(".gguf"):
        if not path.exists():
            raise InvalidRequest(f"There is no model at {model}.")
        path = path.resolve()
        model, version, build = str(path), f" {path.stat().st_mtime_ns}", _import
    elif _HUB_REPOSITORY.fullmatch(model):
        build = _download
    elif _OLLAMA_NAME.fullmatch(model):
        build = _pull
    else:
        raise InvalidRequest(f"{model!r} is not a model name. Give a path, owner/name, or an Ollama name.")
    return cache.entry(_entry(model, version), lambda folder: build(model, folder))


def _entry(model: str, version: str = "") -> str:
    digest = hashlib.sha256(f"{model}{version}".encode(errors="surrogateescape")).hexdigest()[:8]
    return f"models/{served_name(model)}-{digest}"


def served_name(model: str) -> str:
    """The name in requests: the last part of the model's name, in the characters that Ollama allows."""
    last = Path(model).name.lower().removesuffix(".gguf")
    return "-".join(re.findall(r"[a-z0-9_][a-z0-9_.]*", last))[:80] or "model"


def _download(repository: str, folder: Path) -> None:
    weights = folder / "weights"
    downloads.weights(repository, weights)
    # These models are too small to gain from more threads, which are much slower on a busy machine.
    settings = "PARAMETER num_thread 1\n" if repository in (SMALL, FALLBACK) else ""
    _create(served_name(repository), weights, folder, settings)
    shutil.rmtree(weights)


def _import(path: str, folder: Path) -> None:
    _create(served_name(path), Path(path), folder)


def _pull(name: str, folder: Path) -> None:
    say(f"Fetching {name} into {cache.root()}")
    _run_ollama(folder, "pull", name)


def _create(name: str, weights: Path, folder: Path, settings: str = "") -> None:
    say(f"Preparing {name} for Ollama")
    converted, modelfile = folder / "converted.gguf", folder / "Modelfile"
    template = templates.CHATML if _mentions(weights, b"<|im_start|>assistant") else ""
    if _mentions(weights, b'"GPT2LMHeadModel"'):
        template = template or templates.PLAIN
        _convert_gpt2(weights, converted)
        weights = converted
    modelfile.write_text(f'FROM "{weights}"\n{template}{settings}')
    quantize = ["--quantize", "q8_0"] if weights.is_dir() else []
    _run_ollama(folder, "create", name, "--file", str(modelfile), *quantize)
    converted.unlink(missing_ok=True)  # Ollama has copied it


def _mentions(weights: Path, text: bytes) -> bool:
    """Whether the model's configuration or chat template has this text."""
    files = (weights / name for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"))
    return any(file.is_file() and text in file.read_bytes() for file in files)


def _convert_gpt2(weights: Path, target: Path) -> None:
    for library in ("gguf", "safetensors"):
        downloads.require(library, "A GPT-2 model")
    from fabric.local import gpt2

    gpt2.convert(weights, target)


def _run_ollama(folder: Path, *arguments: str) -> None:
    port = free_port()
    argv, env = [ollama.program(), *arguments], ollama.environment(folder, port)
    with ollama.serve(folder, port):
        Server(f"`ollama {arguments[0]}`", argv, env=env, quiet=not sys.stderr.isatty()).finish()
